"""The graphs by which ONNX defines some of its operators in terms of others."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import helper

from mortise.compiler.dtypes import DType
from mortise.compiler.weights import Weight
from mortise.providers.graph import Graph, Node
from mortise.providers.value_type import ValueType

_OWN_DOMAIN = "mortise.body"
_UNKNOWN = ValueType(onnx.TypeProto())


def function_body(node: Node, dtypes: Sequence[DType | None]) -> Graph | None:
    """The node as a graph, from the inputs that it is given to the outputs that it names.

    The query knows no ranks, so a body is chosen by element types alone.
    """
    schema: Any = node.schema  # onnx's stubs lack most of what concerns function bodies.
    if schema is None or not (schema.has_function or schema.has_context_dependent_function):
        return None
    call = helper.make_node(
        node.op_type,
        [name and f"input {number}" for number, name in enumerate(node.inputs)],
        [name and f"output {number}" for number, name in enumerate(node.outputs)],
        domain=node.domain,
    )
    call.attribute.extend(node.proto.attribute)
    defaults = (x.default_value for n, x in schema.attributes.items() if n not in node.attributes)
    call.attribute.extend(value for value in defaults if value.type)
    types = tuple(_UNKNOWN if dtype is None else ValueType.tensor(dtype) for dtype in dtypes)
    return _expand(call.SerializeToString(), node.opset, types)


@lru_cache(maxsize=256)
def _expand(serialised: bytes, opset: int, types: tuple[ValueType, ...]) -> Graph | None:
    import onnx.inliner

    call = Node(onnx.NodeProto.FromString(serialised), opset)
    function = _function(call, types)
    if not function.node:
        return None
    function.domain = call.proto.domain = _OWN_DOMAIN
    pairs = zip(call.inputs, types, strict=True)
    inputs = [onnx.ValueInfoProto(name=name, type=known.proto) for name, known in pairs if name]
    outputs = [onnx.ValueInfoProto(name=name) for name in call.outputs if name]
    model = helper.make_model(
        helper.make_graph([call.proto], call.op_type, inputs, outputs),
        opset_imports=[*function.opset_import, helper.make_opsetid(_OWN_DOMAIN, 1)],
        functions=[function],
    )
    return _as_graph(onnx.shape_inference.infer_shapes(onnx.inliner.inline_local_functions(model)))


def _function(call: Node, types: Sequence[ValueType]) -> onnx.FunctionProto:
    """Empty if ONNX has none for this call. All versions of a body mean the same."""
    schema: Any = call.schema
    if schema.has_function:
        body: onnx.FunctionProto = schema.function_body
        return body
    versions = schema.context_dependent_function_opset_versions
    try:
        given = call.proto.SerializeToString(), [known.proto.SerializeToString() for known in types]
        body = schema.get_context_dependent_function_with_opset_version(max(versions), *given)
        return onnx.FunctionProto.FromString(body)
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError):
        return onnx.FunctionProto()


def _as_graph(model: onnx.ModelProto) -> Graph:
    proto, opsets = model.graph, {opset.domain: opset.version for opset in model.opset_import}
    outputs = [value.name for value in proto.output]
    wanted, nodes, constants = set(outputs), [], {}
    for node in (Node(part, opsets[part.domain]) for part in reversed(proto.node)):
        if wanted.isdisjoint(node.outputs):
            continue
        if node.op_type == "Constant":
            ((kind, value),) = node.attributes.items()
            dtype = None if kind == "value" else np.float32 if "float" in kind else np.int64
            constants[node.outputs[0]] = Weight(np.array(value, dtype))
        else:
            wanted.update(node.needs)
            nodes.append(node)
    types = dict.fromkeys((name for node in proto.node for name in node.output), _UNKNOWN)
    types |= {v.name: ValueType(v.type) for v in (*proto.input, *proto.value_info, *proto.output)}
    return Graph(nodes[::-1], [value.name for value in proto.input], outputs, constants, types)
