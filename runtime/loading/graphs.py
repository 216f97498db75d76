"""Builds graphs from their protos: constants apart, nodes in order, captures explicit."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mortise.compiler.dtypes import Array
from mortise.compiler.errors import InvalidGraph
from mortise.providers import Graph, Node, ValueType, Weight
from mortise.runtime.loading.tensors import TensorReader

_CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": object}


def plain_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


class GraphBuilder:
    def __init__(self, opsets: Mapping[str, int], reader: TensorReader) -> None:
        self._opsets = opsets
        self._reader = reader

    def take_initializers(self, proto: onnx.GraphProto) -> dict[str, Weight]:
        """Read the graph's initializers, and remove them from it."""
        weights = self._initializers(proto)
        del proto.initializer[:]
        del proto.sparse_initializer[:]
        return weights

    def _initializers(self, proto: onnx.GraphProto) -> dict[str, Weight]:
        arrays = {tensor.name: self._reader.read(tensor) for tensor in proto.initializer}
        arrays |= {t.values.name: self._reader.read_sparse(t) for t in proto.sparse_initializer}
        return {name: Weight(array) for name, array in arrays.items()}

    def build(self, proto: onnx.GraphProto, constants: dict[str, Weight]) -> Graph:
        """Its types are only the declared ones. Undefined values are added to its inputs."""
        inputs = [value.name for value in proto.input if value.name not in constants]
        nodes = []
        for node in proto.node:
            node.domain = plain_domain(node.domain)
            if (node.domain, node.op_type, len(node.output)) == ("", "Constant", 1):
                constants[node.output[0]] = Weight(self._constant(node))
            else:
                nodes.append(self._node(node))
        outputs = [value.name for value in proto.output]
        nodes = _needed(_in_order(nodes, [*inputs, *constants]), outputs)
        defined = {*inputs, *constants, *(name for node in nodes for name in node.outputs)}
        used = dict.fromkeys([*(name for node in nodes for name in node.needs), *outputs])
        declared = {
            v.name: declared_type(v) for v in (*proto.value_info, *proto.output, *proto.input)
        }
        return Graph(
            nodes,
            inputs + [name for name in used if name not in defined],
            outputs,
            {name: weight for name, weight in constants.items() if name in used},
            {name: known for name, known in declared.items() if known.is_known},
        )

    def _constant(self, node: onnx.NodeProto) -> Array:
        if len(node.attribute) != 1:
            raise InvalidGraph(f"the Constant {node.output[0]!r} needs exactly one attribute")
        value = helper.get_attribute_value(node.attribute[0])
        if isinstance(value, onnx.TensorProto):
            return self._reader.read(value)
        if isinstance(value, onnx.SparseTensorProto):
            return self._reader.read_sparse(value)
        kind = node.attribute[0].name.removeprefix("value_").removesuffix("s")
        if kind not in _CONSTANT_TYPES:
            raise InvalidGraph(f"the Constant {node.output[0]!r} has no value")
        array: Array = np.array(value, _CONSTANT_TYPES[kind])
        return numpy_helper.to_array(numpy_helper.from_array(array)) if kind == "string" else array

    def _node(self, proto: onnx.NodeProto) -> Node:
        if proto.domain not in self._opsets:
            raise InvalidGraph(
                f"{proto.op_type} {proto.name!r} is of the domain {proto.domain or 'ai.onnx'!r}, "
                "which the model does not import"
            )
        subgraphs, captures = {}, []
        for attribute in proto.attribute:
            if attribute.HasField("g"):
                constants = self._initializers(attribute.g)
                formal = sum(value.name not in constants for value in attribute.g.input)
                subgraphs[attribute.name] = subgraph = self.build(attribute.g, constants)
                captures += subgraph.inputs[formal:]
            self._embed_external_data(attribute)
        own = onnx.NodeProto()
        own.CopyFrom(proto)  # A part of a message would keep all of the model's bytes alive.
        return Node(own, self._opsets[proto.domain], subgraphs, tuple(dict.fromkeys(captures)))

    def _embed_external_data(self, attribute: onnx.AttributeProto) -> None:
        """A provider that takes a node whole has no way to find the model's files."""
        tensors = [attribute.t, *attribute.g.initializer]
        tensors += [a.t for node in attribute.g.node for a in node.attribute]
        for tensor in tensors:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.CopyFrom(numpy_helper.from_array(self._reader.read(tensor), tensor.name))


def declared_type(value: onnx.ValueInfoProto) -> ValueType:
    own = onnx.TypeProto()
    own.CopyFrom(value.type)
    return ValueType(own)


def _in_order(nodes: Sequence[Node], given: Iterable[str]) -> list[Node]:
    """Sorted so that values are made before they are used, else as the model had them."""
    taken = set(given)
    makers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in taken or name in makers:
                raise InvalidGraph(f"{node} defines {name!r}, which is defined already")
            makers[name] = number
    users = defaultdict(list)
    missing = [0] * len(nodes)
    for number, node in enumerate(nodes):
        for name in node.needs:
            if name in makers:
                users[makers[name]].append(number)
                missing[number] += 1
    ready = [number for number, count in enumerate(missing) if not count]
    ordered = []
    while ready:
        number = heapq.heappop(ready)
        ordered.append(nodes[number])
        for user in users[number]:
            missing[user] -= 1
            if not missing[user]:
                heapq.heappush(ready, user)
    if len(ordered) < len(nodes):
        stuck = next(node for node, count in zip(nodes, missing, strict=True) if count)
        raise InvalidGraph(f"the graph has a cycle, on which {stuck} depends")
    return ordered


def _needed(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.needs)
            kept.append(node)
    return kept[::-1]
