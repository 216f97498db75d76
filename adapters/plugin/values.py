"""onnxruntime's tensors as arrays. Only types of under 8 bits, which it packs, are copied."""

import math
from collections.abc import Container
from functools import cache
from typing import Self

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mortise.adapters.plugin.abi import Pointer, api, check, ffi, get
from mortise.compiler.dtypes import Array, DType
from mortise.providers import Tensor
from mortise.providers.stock import is_shareable
from mortise.providers.tensors import HOST

_POINTER, _ELEMENT_TYPE, _COUNT, _LENGTHS = map(
    ffi.typeof, ("void **", "int *", "size_t *", "int64_t **")
)


@cache
def _element_type(code: int) -> tuple[DType, bool]:
    dtype = helper.tensor_dtype_to_np_dtype(code)
    return dtype, is_shareable(dtype)


def view_of(value: Pointer) -> Array:
    """Valid only for as long as onnxruntime keeps the value."""
    return _view_and_address(value)[0]


def _view_and_address(value: Pointer) -> tuple[Array, Pointer]:
    code, lengths, rank, data = map(ffi.new, (_ELEMENT_TYPE, _LENGTHS, _COUNT, _POINTER))
    check(api["GetTensorElementTypeAndShapeDataReference"](value, code, lengths, rank))
    check(api["GetTensorData"](value, data))
    shape = ffi.unpack(lengths[0], rank[0]) if rank[0] else []
    dtype, is_plain = _element_type(code[0])
    if is_plain:
        return _over(data[0], shape, dtype), data[0]
    packed = ffi.buffer(data[0], get("GetTensorSizeInBytes", "size_t", value))[:]
    proto = onnx.TensorProto(dims=shape, data_type=code[0], raw_data=packed)
    return numpy_helper.to_array(proto), data[0]


def input_of(context: Pointer, number: int) -> tuple[Array, Pointer]:
    """Its values, and where onnxruntime keeps them."""
    value = ffi.new(_POINTER)
    check(api["KernelContext_GetInput"](context, number, value))
    return _view_and_address(value[0])


def copy_out(context: Pointer, number: int, array: Array) -> Pointer:
    """Gives the output's address."""
    data = _allocate_output(context, number, array.shape)
    if array.dtype.isbuiltin == 1 or is_shareable(array.dtype):
        _over(data, array.shape, array.dtype)[...] = array
    elif array.size:
        packed = numpy_helper.from_array(array).raw_data
        ffi.memmove(data, packed, len(packed))
    return data


def output_like(context: Pointer, number: int, like: Array) -> tuple[Tensor, Pointer]:
    """An output whose shape is known before the run, and its address."""
    data = _allocate_output(context, number, like.shape)
    return Tensor.from_numpy(_over(data, like.shape, like.dtype)), data


class Output(Tensor):
    """A target that takes its memory from onnxruntime, once a kernel knows the shape.

    If that memory is also one of the `inputs`, which kernels may still read, it takes its own.
    """

    def __init__(
        self, context: Pointer, number: int, dtype: DType, inputs: Container[Pointer]
    ) -> None:
        super().__init__(dtype)
        self._inputs = inputs
        self._place = context, number
        self.is_in_place = False

    def allocate(self, *, svm: bool = False) -> Self:
        shape = self._known_shape
        if (data := _allocate_output(*self._place, shape)) in self._inputs:
            return super().allocate(svm=svm)
        self._block = HOST.over(_over(data, shape, self.dtype))
        self.is_in_place = True
        return self


def _allocate_output(context: Pointer, number: int, shape: tuple[int, ...]) -> Pointer:
    found = ffi.new(_POINTER)
    check(api["KernelContext_GetOutput"](context, number, shape, len(shape), found))
    check(api["GetTensorMutableData"](found[0], found))
    return found[0]


def _over(data: Pointer, shape: list[int] | tuple[int, ...], dtype: DType) -> Array:
    nbytes = math.prod(shape) * dtype.itemsize
    return np.ndarray(shape, dtype, ffi.buffer(data, nbytes) if nbytes else None)
