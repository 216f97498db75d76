"""Real (stock) onnxruntime sessions and values. Few programs need any, so it is imported late."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mortise.compiler.arrays import Array, DType
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.lazy import LazyModule
from mortise.providers.value_type import ValueType

if TYPE_CHECKING:
    import onnx
else:
    onnx = LazyModule("onnx")

CPU = "CPUExecutionProvider"

STAYS_STOCK = "_stays_stock"
"""The attribute that tells `mortise.install` to leave a session alone."""


def open_session(*arguments: Any, **keywords: Any) -> Any:
    """A real `onnxruntime.InferenceSession`, even after `mortise.install`."""
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    session = InferenceSession.__new__(InferenceSession)
    setattr(session, STAYS_STOCK, True)
    session.__init__(*arguments, **keywords)
    return session


def quiet_options(threads: int = 1) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Its errors reach the caller as exceptions.
    return options


def open_on_cpu(model: onnx.ModelProto | bytes, options: Any = None) -> Any:
    source = model if isinstance(model, bytes) else model.SerializeToString()
    options = options or quiet_options()
    try:
        return open_session(source, options, [CPU], enable_fallback=False)
    except Exception as error:
        # Only this refusal tells that the program has called `set_global_thread_pool_sizes`.
        if not re.search("per.session.thread", str(error)):
            raise
    options.use_per_session_threads = False
    return open_session(source, options, [CPU], enable_fallback=False)


def small_model(
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[str],
    constants: Sequence[onnx.TensorProto] = (),
) -> onnx.ModelProto:
    """A model for probing onnxruntime about things that its Python API does not expose."""
    declared = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = onnx.helper.make_graph(nodes, "probe", inputs, declared, constants)
    return onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("", 21)], ir_version=10
    )


def message_of(error: Exception) -> str:
    return re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error)).strip()


def is_shareable(dtype: DType) -> bool:
    """NumPy gives each element of a type under 8 bits a whole byte; onnxruntime packs them."""
    return not dtype.hasobject and not re.search(r"(int|float)[246](_|$)", dtype.name)


def is_value(value: object) -> bool:
    """Whether it is one of onnxruntime's own `OrtValue`s."""
    return "_ortvalue" in getattr(value, "__dict__", ())


def is_beyond_us(value: Any) -> bool:
    """Whether only onnxruntime can read the value, because it is sparse or on its devices."""
    if not is_value(value):
        return type(value).__name__ == "SparseTensor"
    return value.has_value() and bool(
        value.is_sparse_tensor() or (value.is_tensor() and value.device_name() != "cpu")
    )


def to_value(content: Array | list[Array], *, copy: bool = False) -> Any:
    """An `OrtValue`. Unless it is a `copy`, it borrows a row-major array of a shareable type."""
    from onnxruntime import OrtValue

    if isinstance(content, list) or content.dtype.kind in "OUS":
        return _computed(content)
    if not copy and content.dtype.kind in "biuf" and content.dtype.isbuiltin == 1:
        return OrtValue.ortvalue_from_numpy(content)
    code = onnx.helper.np_dtype_to_tensor_dtype(content.dtype)
    if not copy and is_shareable(content.dtype):
        bits = content.view(f"u{content.itemsize}")
        return OrtValue.ortvalue_from_numpy_with_onnx_type(bits, code)
    value = OrtValue.ortvalue_from_shape_and_type(list(content.shape), code)
    packed = onnx.numpy_helper.from_array(content).raw_data
    ctypes.memmove(value.data_ptr(), packed, len(packed))
    return value


def _computed(content: Array | list[Array]) -> Any:
    """onnxruntime makes values of strings and sequences only as the outputs of a run."""
    arrays = content if isinstance(content, list) else [content]
    constants = [onnx.numpy_helper.from_array(array, f"x{n}") for n, array in enumerate(arrays)]
    op_type = "SequenceConstruct" if isinstance(content, list) else "Identity"
    node = onnx.helper.make_node(op_type if arrays else "SequenceEmpty", [], ["y"])
    node.input.extend(tensor.name for tensor in constants)
    return open_on_cpu(small_model([node], [], ["y"], constants)).run_with_ort_values(None, {})[0]


def from_value(value: Any) -> Any:
    """What an `OrtValue` on the host holds, as the runtime takes it."""
    if not value.has_value():
        return None
    if value.is_sparse_tensor():
        raise InvalidArgument("the OrtValue is sparse, and Mortise's providers take dense tensors")
    if not value.is_tensor():
        # Only a run turns a sequence or a map into Python's values.
        declared = onnx.helper.make_value_info("x", ValueType.parse(value.data_type()).proto)
        return open_on_cpu(small_model([], [declared], ["x"])).run(None, {"x": value})[0]
    if value.device_name() != "cpu":
        raise InvalidArgument(f"the OrtValue lies on onnxruntime's device {value.device_name()!r}")
    code, shape = value.element_type(), value.shape()
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
    if dtype.hasobject:
        return value.numpy()
    if 0 in shape:
        return np.empty(shape, dtype)
    memory = (ctypes.c_uint8 * value.tensor_size_in_bytes()).from_address(value.data_ptr())
    if is_shareable(dtype):
        memory.owner = value  # Unlike `value.numpy()`, this also keeps a borrowed array alive.
        return np.frombuffer(memory, dtype).reshape(shape)
    proto = onnx.TensorProto(dims=shape, data_type=code, raw_data=bytes(memory))
    return onnx.numpy_helper.to_array(proto)
