"""Reads one of onnxruntime's graphs, node by node, into one of ours."""

from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from mortise.adapters.plugin.abi import Pointer, api, check, ffi, get, get_all, get_text, text
from mortise.adapters.plugin.values import view_of
from mortise.providers import Graph, Node, ValueType, Weight
from mortise.runtime.loading.graphs import plain_domain

_TENSOR = 1
_OPAQUE = ValueType(onnx.TypeProto())
_INT, _INTS, _FLOAT, _FLOATS, _STRING, _STRINGS, _GRAPH, _TENSOR_ATTRIBUTE = range(1, 9)
_ATTRIBUTE_TYPES = {
    _INT: AttributeProto.INT,
    _INTS: AttributeProto.INTS,
    _FLOAT: AttributeProto.FLOAT,
    _FLOATS: AttributeProto.FLOATS,
    _STRING: AttributeProto.STRING,
    _STRINGS: AttributeProto.STRINGS,
}


class GraphReader:
    """`graph` has no outputs yet, and its constants are views of onnxruntime's memory."""

    def __init__(self, source: Pointer) -> None:
        self._opsets = _opsets(source)
        self._types: dict[str, ValueType] = {}
        self._constants: dict[str, Weight] = {}
        self.withheld: dict[Node, str] = {}
        """Why no provider can be given these nodes through the plugin."""
        self.pointers = {self._node(node): node for node in get_all("Graph_GetNodes", source)}
        nodes = list(self.pointers)
        self.graph = Graph(nodes, [], [], self._constants, self._types).part(nodes, [])

    def _node(self, source: Pointer) -> Node:
        lists = (get_all(f"Node_Get{x}", source) for x in ("Inputs", "Outputs", "ImplicitInputs"))
        inputs, outputs, captures = (list(map(self._value, values)) for values in lists)
        domain = plain_domain(get_text("Node_GetDomain", source))
        proto = onnx.NodeProto(input=inputs, output=outputs, domain=domain)
        proto.name = get_text("Node_GetName", source)
        proto.op_type = get_text("Node_GetOperatorType", source)
        node = Node(proto, self._opsets.get(domain, 1), captures=tuple(captures))
        for name in filter(None, outputs):
            self._types[name] = self._types[name].without_shape()
        formal = node.schema.attributes if node.schema else {}
        for attribute in map(_attribute, get_all("Node_GetAttributes", source)):
            if attribute is None:
                self.withheld[node] = "onnxruntime keeps nodes with subgraphs"
            elif attribute.name not in formal or attribute != formal[attribute.name].default_value:
                proto.attribute.append(attribute)  # onnxruntime spells out every default.
        if any(self._types[name] is _OPAQUE for name in inputs + outputs if name):
            self.withheld[node] = "only tensors of numbers pass through the plugin"
        if owner := get_text("Node_GetEpName", source):
            self.withheld[node] = f"{owner} has it"
        return node

    def _value(self, source: Pointer) -> str:
        name = name_of(source)
        if name and name not in self._types:
            self._types[name] = known = _type_of(source)
            if known is not _OPAQUE and get("ValueInfo_IsConstantInitializer", "bool", source):
                value = get("ValueInfo_GetInitializerValue", "void *", source)
                self._constants[name] = Weight(view_of(value))
        return name


def name_of(value: Pointer) -> str:
    return get_text("GetValueInfoName", value) if value else ""


def _opsets(graph: Pointer) -> dict[str, int]:
    count = get("Graph_GetNumOperatorSets", "size_t", graph)
    domains, versions = ffi.new("char *[]", count), ffi.new("int64_t[]", count)
    check(api["Graph_GetOperatorSets"](graph, domains, versions, count))
    return dict(zip(map(plain_domain, map(text, domains)), versions, strict=True))


def _type_of(value: Pointer) -> ValueType:
    found = ffi.new("void **")
    if status := api["GetValueInfoTypeInfo"](value, found):  # It has not inferred one.
        api["ReleaseStatus"](status)
        return _OPAQUE
    if not found[0] or get("GetOnnxTypeFromTypeInfo", "int", found[0]) != _TENSOR:
        return _OPAQUE
    tensor = get("CastTypeInfoToTensorInfo", "void *", found[0])
    code = get("GetTensorElementType", "int", tensor)
    if code in (onnx.TensorProto.STRING, onnx.TensorProto.UNDEFINED):
        return _OPAQUE
    shape = None
    if api["TensorTypeAndShape_HasShape"](tensor):
        rank = get("GetDimensionsCount", "size_t", tensor)
        lengths, names = ffi.new("int64_t[]", rank), ffi.new("char *[]", rank)
        check(api["GetDimensions"](tensor, lengths, rank))
        check(api["GetSymbolicDimensions"](tensor, names, rank))
        pairs = zip(lengths, map(text, names), strict=True)
        shape = [length if length >= 0 else name or None for length, name in pairs]
    return ValueType(helper.make_tensor_type_proto(code, shape))


def _attribute(source: Pointer) -> AttributeProto | None:
    name, kind = get_text("OpAttr_GetName", source), get("OpAttr_GetType", "int", source)
    if kind == _TENSOR_ATTRIBUTE:
        tensor = get("OpAttr_GetTensorAttributeAsOrtValue", "void *", source)
        try:
            return helper.make_attribute(name, numpy_helper.from_array(view_of(tensor)))
        finally:
            api["ReleaseValue"](tensor)
    if kind not in _ATTRIBUTE_TYPES:
        return None
    data = _bytes_of(source, kind)
    value: Any
    if kind in (_STRING, _STRINGS):
        value = data if kind == _STRING else data.split(b"\0")[:-1]
    else:
        numbers = np.frombuffer(data, np.int64 if kind in (_INT, _INTS) else np.float32)
        value = numbers.item() if kind in (_INT, _FLOAT) else numbers.tolist()
    return helper.make_attribute(name, value, attr_type=_ATTRIBUTE_TYPES[kind])


def _bytes_of(attribute: Pointer, kind: int) -> bytes:
    size = ffi.new("size_t *")
    if status := api["ReadOpAttr"](attribute, kind, ffi.NULL, 0, size):  # It tells the size so.
        api["ReleaseStatus"](status)
    data = ffi.new("char[]", size[0])
    check(api["ReadOpAttr"](attribute, kind, data, size[0], size))
    return bytes(ffi.buffer(data))
