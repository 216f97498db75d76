"""One onnxruntime session over a partition, and the passing of values to and from it."""

import ctypes
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper

# Not `onnxruntime.InferenceSession`: a program may have replaced that name with ours.
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession, OrtValue

from mortise.compiler.dtypes import Array, DType
from mortise.compiler.errors import Fail, InvalidArgument
from mortise.providers.contract import Executable, Settings
from mortise.providers.graph import Graph, Node
from mortise.providers.value_type import ValueType

_INLINE_BYTES = 4096
"""Larger constants are handed over in memory: a serialised model cannot pass 2 GB."""


def probe(node: Node, graph: Graph, settings: Settings) -> list[ValueType] | str:
    """The types of the node's outputs, or why onnxruntime refuses it.

    Opening the node alone is the only sure way to learn whether there is a kernel.
    """
    alone = graph.part([node], list(filter(None, node.outputs)))
    large = [name for name, weight in alone.constants.items() if weight.nbytes > _INLINE_BYTES]
    small = {name: weight for name, weight in alone.constants.items() if name not in large}
    model = replace(alone, inputs=alone.inputs + large, constants=small).to_onnx()
    try:
        session = _open(model, _options(replace(settings, threads=1, optimize=False)))
        return [ValueType.parse(output.type) for output in session.get_outputs()]
    except Exception as error:  # onnxruntime's errors have no common base.
        return f"onnxruntime refuses it: {_gist(error)}"


def is_shareable(dtype: DType) -> bool:
    """NumPy gives each element of a type under 8 bits a whole byte; onnxruntime packs them."""
    return not dtype.hasobject and not re.search(r"(int|float)[246](_|$)", dtype.name)


def _options(settings: Settings) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings.threads
    options.log_severity_level = 4  # Its errors reach the caller as exceptions.
    if not settings.optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Otherwise each finished partition's threads keep spinning on the cores that the next needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for path in settings.custom_op_libraries:
        options.register_custom_ops_library(path)
    return options


def _open(model: onnx.ModelProto, options: Any) -> Any:
    return InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
    )


def _gist(error: Exception) -> str:
    return re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error)).strip()


def _to_ort(array: Array) -> Any:
    if array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1:
        return OrtValue.ortvalue_from_numpy(array)
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    if is_shareable(array.dtype):
        return OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), code)
    value = OrtValue.ortvalue_from_shape_and_type(list(array.shape), code)
    packed = onnx.numpy_helper.from_array(array).raw_data
    ctypes.memmove(value.data_ptr(), packed, len(packed))
    return value


def _from_ort(value: Any) -> Array:
    code, shape = value.element_type(), value.shape()
    dtype = helper.tensor_dtype_to_np_dtype(code)
    if dtype.isbuiltin == 1:
        array: Array = value.numpy()
        return array
    if 0 in shape:
        return np.empty(shape, dtype)
    memory = (ctypes.c_uint8 * value.tensor_size_in_bytes()).from_address(value.data_ptr())
    if is_shareable(dtype):
        memory.owner = value
        return np.frombuffer(memory, dtype).reshape(shape)
    proto = onnx.TensorProto(dims=shape, data_type=code, raw_data=bytes(memory))
    return onnx.numpy_helper.to_array(proto)


class InnerSession(Executable):
    def __init__(self, graph: Graph, settings: Settings) -> None:
        self._inputs, self._outputs = graph.inputs, graph.outputs
        dtypes = [graph.types[name].dtype for name in graph.inputs + graph.outputs]
        self._foreign = [dtype is not None and dtype.isbuiltin != 1 for dtype in dtypes]
        large = {
            name: weight.array()
            for name, weight in graph.constants.items()
            if weight.nbytes > _INLINE_BYTES and is_shareable(weight.dtype)
        }
        small = {name: weight for name, weight in graph.constants.items() if name not in large}
        model = replace(graph, constants=small).to_onnx()
        for name, array in large.items():
            tensor = model.graph.initializer.add(name=name, dims=array.shape)
            tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="in-memory")
        options = _options(settings)
        self._borrowed = large, [_to_ort(array) for array in large.values()]
        if large:
            options.add_external_initializers(list(large), self._borrowed[1])
        try:
            self._session = _open(model, options)
        except Exception as error:
            raise Fail(f"onnxruntime could not open its partition: {_gist(error)}") from error

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        count = len(inputs)
        by_value = any(self._foreign[count:])
        try:
            feeds = {
                name: _to_ort(np.require(value, requirements="C")) if foreign or by_value else value
                for name, value, foreign in zip(self._inputs, inputs, self._foreign, strict=False)
                if value is not None
            }
            if by_value:  # `run` cannot return the types that NumPy lacks.
                return list(map(_from_ort, self._session.run_with_ort_values(self._outputs, feeds)))
            outputs: list[Any] = self._session.run(self._outputs, feeds)
        except Exception as error:
            kind = InvalidArgument if type(error).__name__ == "InvalidArgument" else Fail
            raise kind(f"in onnxruntime's partition: {_gist(error)}") from error
        return outputs
