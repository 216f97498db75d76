"""Builds graphs from their protos: constants apart, nodes in order, captures explicit."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import zip_longest

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from mortise.compiler.dtypes import Array
from mortise.compiler.errors import InvalidGraph, Unsupported
from mortise.providers import Graph, Node, ValueType, Weight
from mortise.runtime.loading.limits import MOST_NESTING, MOST_NODES
from mortise.runtime.loading.tensors import TensorReader

_CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": object}
_NEWEST = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}


def plain_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


class GraphBuilder:
    def __init__(self, opsets: dict[str, int], reader: TensorReader) -> None:
        """As in onnxruntime, a domain that is used but not imported is added to the opsets."""
        self._opsets = opsets
        self._reader = reader

    def take_initializers(
        self, proto: onnx.GraphProto, payloads: Sequence[bytes | None]
    ) -> dict[str, Weight]:
        """Read the graph's initializers, and remove them from it."""
        weights = self._initializers(proto, payloads)
        del proto.initializer[:]
        del proto.sparse_initializer[:]
        return weights

    def _initializers(
        self, proto: onnx.GraphProto, payloads: Sequence[bytes | None] = ()
    ) -> dict[str, Weight]:
        pairs = zip_longest(proto.initializer, payloads)
        arrays = {tensor.name: self._reader.read(tensor, payload) for tensor, payload in pairs}
        arrays |= {t.values.name: self._reader.read_sparse(t) for t in proto.sparse_initializer}
        return {name: Weight(array) for name, array in arrays.items()}

    def build(self, proto: onnx.GraphProto, constants: dict[str, Weight], depth: int = 0) -> Graph:
        """Its types are only the declared ones. Undefined values are added to its inputs."""
        if depth > MOST_NESTING:
            raise Unsupported(f"the model's subgraphs are nested more than {MOST_NESTING} deep")
        if len(proto.node) > MOST_NODES:
            raise Unsupported(f"a graph has {len(proto.node):,} nodes; the limit is {MOST_NODES:,}")
        inputs = [value.name for value in proto.input if value.name not in constants]
        names = [value.name for value in proto.input]
        if len(set(names)) < len(names) or not all(v.name for v in (*proto.input, *proto.output)):
            raise InvalidGraph(f"the graph {proto.name!r} repeats an input, or leaves out a name")
        nodes = []
        for node in proto.node:
            node.domain = plain_domain(node.domain)
            if (node.domain, node.op_type, len(node.output)) != ("", "Constant", 1):
                nodes.append(self._node(node, depth))
            elif node.output[0] in constants or node.output[0] in inputs:
                raise InvalidGraph(
                    f"a Constant defines {node.output[0]!r}, which is defined already"
                )
            else:
                constants[node.output[0]] = Weight(self._constant(node))
        outputs = [value.name for value in proto.output]
        nodes = needed_nodes(_in_order(nodes, [*inputs, *constants]), outputs)
        defined = {*inputs, *constants, *(name for node in nodes for name in node.outputs)}
        used = dict.fromkeys([*(name for node in nodes for name in node.needs), *outputs])
        infos = *proto.value_info, *proto.output, *proto.input
        declared = {info.name: declared_type(info) for info in infos}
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
        value = _value(node.attribute[0], node)
        if isinstance(value, onnx.TensorProto):
            return self._reader.read(value)
        if isinstance(value, onnx.SparseTensorProto):
            return self._reader.read_sparse(value)
        kind = node.attribute[0].name.removeprefix("value_").removesuffix("s")
        try:
            array: Array = np.array(value, _CONSTANT_TYPES[kind])
            return self._reader.read(numpy_helper.from_array(array))
        except (KeyError, ValueError, TypeError, NotImplementedError):
            raise InvalidGraph(f"the Constant {node.output[0]!r} has no valid value") from None

    def _node(self, proto: onnx.NodeProto, depth: int) -> Node:
        opset = self._opsets.setdefault(proto.domain, _NEWEST.get(proto.domain, 1))
        subgraphs, captures = {}, []
        for attribute in proto.attribute:
            if isinstance(value := _value(attribute, proto), onnx.GraphProto):
                constants = self._initializers(value)
                formal = sum(given.name not in constants for given in value.input)
                subgraphs[attribute.name] = subgraph = self.build(value, constants, depth + 1)
                captures += subgraph.inputs[formal:]
            elif isinstance(value, onnx.TensorProto):
                self._reader.read(value)  # So that it fails now if it is damaged.
            self._embed_external_data(attribute)
        own = onnx.NodeProto()
        own.CopyFrom(proto)  # A part of a message would keep all of the model's bytes alive.
        return Node(own, opset, subgraphs, tuple(dict.fromkeys(captures)))

    def _embed_external_data(self, attribute: AttributeProto) -> None:
        """A provider that takes a node whole has no way to find the model's files."""
        tensors = [attribute.t, *attribute.g.initializer]
        tensors += [a.t for node in attribute.g.node for a in node.attribute]
        for tensor in tensors:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.CopyFrom(numpy_helper.from_array(self._reader.read(tensor), tensor.name))


def _value(attribute: AttributeProto, node: onnx.NodeProto) -> object:
    try:
        return helper.get_attribute_value(attribute)
    except ValueError:
        raise InvalidGraph(
            f"the attribute {attribute.name!r} of {node.op_type} {node.name!r} has no value"
        ) from None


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


def needed_nodes(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.needs)
            kept.append(node)
    return kept[::-1]
