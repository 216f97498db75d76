"""onnxruntime's `OrtValue`, over our tensor handles."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from mortise.compiler.arrays import Array, DType
from mortise.compiler.errors import InvalidArgument, Unsupported
from mortise.compiler.lazy import LazyModule
from mortise.providers import Tensor, ValueType, stock
from mortise.providers.tensors import HOST, NotShareable, dlpack
from mortise.providers.tensors.bound import extent_of
from mortise.providers.tensors.devices import DeviceLike
from mortise.runtime.feeds import Wrapped

if TYPE_CHECKING:
    import onnx
    from numpy.typing import DTypeLike
else:
    onnx = LazyModule("onnx")

ElementType: TypeAlias = "DTypeLike | int"

_NATIVE_MODULE = "onnxruntime.capi.onnxruntime_pybind11_state"
_STOCK_DEVICES = ("cann", "cuda", "dml", "gpu", "npu", "webgpu")

_lent: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
"""Device memory has no address, so `data_ptr` gives a number that stands for the tensor."""


def dtype_of(element_type: ElementType) -> DType:
    """From NumPy's type, or ONNX's code."""
    if not isinstance(element_type, int):
        return np.dtype(element_type)
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        raise InvalidArgument(f"ONNX has no element type {element_type}")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    if _is_packed(element_type):
        raise Unsupported(f"packed {dtype} cannot be bound; use an array of ml_dtypes.{dtype}")
    return dtype


def is_stock_device(device_type: DeviceLike) -> bool:
    return isinstance(device_type, str) and device_type in _STOCK_DEVICES


def _is_packed(element_type: ElementType) -> bool:
    if not isinstance(element_type, int) or element_type not in onnx.helper.get_all_tensor_dtypes():
        return False
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    return not dtype.hasobject and not stock.is_shareable(dtype)


def _made_by_stock(method: str, *arguments: Any) -> OrtValue:
    """onnxruntime's own value, for a device or a kind that Mortise lacks. Sessions take both."""
    import onnxruntime

    value: OrtValue = getattr(onnxruntime.OrtValue, method)(*arguments)
    return value


def device_of(device_type: DeviceLike, device_id: int) -> DeviceLike:
    return f"opencl:gpu:{device_id}" if device_type == "opencl" and device_id else device_type


def tensor_at(
    pointer: int, device_type: DeviceLike, element_type: ElementType, shape: Sequence[int]
) -> Tensor:
    dtype = dtype_of(element_type)
    if device_type == "cpu":
        return Tensor.from_address(pointer, dtype, shape)
    tensor = _lent.get(pointer)
    if tensor is None:
        raise InvalidArgument(
            f"{pointer:#x} is not the data_ptr() of a living OrtValue on {device_type}; wrap "
            "memory of your own with Tensor.from_opencl"
        )
    if not tensor.is_contiguous:
        raise NotShareable(f"{tensor} has gaps; bind it with bind_ortvalue_input or _output")
    memory = tensor.context.share(tensor._memory, tensor._offset, tensor.nbytes)
    return Tensor._over(memory, dtype, shape)


class OrtValue(Wrapped):
    """`OrtValue(tensor)` wraps a `Tensor`. Strings, sequences and maps stay Python's values."""

    # onnxruntime goes by the class's name and by these attributes, so it takes our values too.
    _session = None
    _is_webgpu_buffer = False

    _stock_value: Any = None

    def __init__(self, content: Any) -> None:
        if type(content).__module__ == _NATIVE_MODULE:
            content = import_module("onnxruntime").OrtValue(content)
        if stock.is_value(content):
            content = stock.from_value(content)
        if isinstance(content, np.ndarray) and content.dtype.kind not in "OUS":
            try:
                content = Tensor.from_numpy(content)
            except NotShareable:  # onnxruntime copies such an array too.
                content = Tensor.from_numpy(content, copy=True)
        self.content = content

    @classmethod
    def ortvalue_from_numpy(
        cls,
        numpy_obj: Array,
        /,
        device_type: DeviceLike = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """On the host it shares the array's memory; any other device gets a copy."""
        if not isinstance(numpy_obj, np.ndarray):
            raise InvalidArgument(f"a NumPy array is needed, not {type(numpy_obj).__name__}")
        if device_type == "cpu":
            return cls(numpy_obj)
        if is_stock_device(device_type):
            return _made_by_stock(
                "ortvalue_from_numpy", numpy_obj, device_type, device_id, vendor_id
            )
        return cls(Tensor.from_numpy(numpy_obj, device_of(device_type, device_id), copy=True))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        if _is_packed(onnx_element_type):
            return _made_by_stock("ortvalue_from_numpy_with_onnx_type", data, onnx_element_type)
        dtype = dtype_of(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise InvalidArgument(f"{dtype} and {data.dtype} are not equally wide")
        return cls(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: ElementType,
        device_type: DeviceLike = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: Any = None,
    ) -> OrtValue:
        if memory_info is not None or is_stock_device(device_type) or _is_packed(element_type):
            place = device_type, device_id, vendor_id, *filter(None, [memory_info])
            return _made_by_stock("ortvalue_from_shape_and_type", shape, element_type, *place)
        tensor = Tensor(dtype_of(element_type), shape, device_of(device_type, device_id))
        return cls(tensor.allocate())

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """From an object with `__dlpack__`, or from a capsule."""
        if dlpack.device_of(data) not in (dlpack.CPU, dlpack.OPENCL):
            return _made_by_stock("from_dlpack", data)
        return cls(Tensor.from_dlpack(data))

    @classmethod
    def ort_value_from_sparse_tensor(cls, sparse_tensor: Any) -> OrtValue:
        return _made_by_stock("ort_value_from_sparse_tensor", sparse_tensor)

    def as_sparse_tensor(self) -> Any:
        raise InvalidArgument("this OrtValue is no sparse tensor")

    def _get_c_value(self) -> Any:
        return self._as_stock()._ortvalue

    def _as_stock(self) -> Any:
        """onnxruntime's value: the same memory if it can be, and otherwise a fresh copy.

        It is kept, because onnxruntime's options point to a value without keeping it alive.
        """
        content, kept = self.content, self._stock_value
        if not isinstance(content, Tensor):
            self._stock_value = kept or stock.to_value(content)
            return self._stock_value
        is_on_host = content._memory.host is not None
        is_shared = is_on_host and content.is_contiguous and stock.is_shareable(content.dtype)
        value = stock.to_value(content.numpy(copy=not is_shared), copy=not is_shared)
        if kept is None or kept.shape() != value.shape():
            self._stock_value = value
        elif not is_shared:
            ctypes.memmove(kept.data_ptr(), value.data_ptr(), value.tensor_size_in_bytes())
        elif kept.data_ptr() != value.data_ptr():
            self._stock_value = value
        return self._stock_value

    @property
    def _ortvalue(self) -> Any:
        return self._get_c_value()

    @property
    def tensor(self) -> Tensor:
        if not isinstance(self.content, Tensor):
            raise InvalidArgument("this OrtValue is no tensor of numbers")
        return self.content

    def has_value(self) -> bool:
        return self.content is not None

    def is_tensor(self) -> bool:
        return isinstance(self.content, Tensor | np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.content, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def shape(self) -> list[int]:
        return list(self.content.shape if self._is_text else self.tensor._known_shape)

    def data_type(self) -> str:
        if self.is_tensor_sequence() and self.content:
            return f"seq({OrtValue(self.content[0]).data_type()})"
        return str(self._type)

    def element_type(self) -> int:
        if self.is_tensor_sequence() and self.content:
            return OrtValue(self.content[0]).element_type()
        return self._type.proto.tensor_type.elem_type

    def tensor_size_in_bytes(self) -> int:
        return self.tensor.nbytes

    def device_name(self) -> str:
        return (self.content.device if isinstance(self.content, Tensor) else "cpu").split(":")[0]

    def data_ptr(self) -> int:
        """An address on the host. Elsewhere it is only good for `bind_input` and `bind_output`."""
        space, start, _ = extent_of(self.tensor)
        if self.tensor.context is not HOST:
            _lent[space + start] = self.tensor
        return space + start

    def numpy(self) -> Array:
        """The same memory for a value on the host, and a copy of one on another device."""
        if self._is_text:
            return np.asarray(self.content, object)
        return self.tensor.numpy(copy=self.tensor.context is not HOST)

    def update_inplace(self, data: Array | OrtValue) -> None:
        self.tensor.write(stock.from_value(data) if stock.is_value(data) else np.asarray(data))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            return np.asarray(self.content, dtype, copy=False)
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **arguments: Any) -> Any:
        return self.tensor.__dlpack__(**arguments)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.tensor.__dlpack_device__()

    @property
    def _is_text(self) -> bool:
        return isinstance(self.content, np.ndarray)

    @property
    def _type(self) -> ValueType:
        return ValueType.tensor(np.dtype(object) if self._is_text else self.tensor.dtype)
