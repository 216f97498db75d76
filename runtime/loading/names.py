"""Keeps the names of values distinct, so that nodes can move from one graph into another."""

from collections import ChainMap
from collections.abc import Iterable, Iterator

import onnx


def subgraphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _given(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto | onnx.TensorProto]:
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    return [*graph.input, *graph.initializer, *sparse]


def named_parts(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto | onnx.TensorProto]:
    """All that names a value, but for the nodes."""
    return [*_given(graph), *graph.output, *graph.value_info]


def _defined(graph: onnx.GraphProto) -> list[str]:
    made = (name for node in graph.node for name in node.output)
    return list(filter(None, [*(value.name for value in _given(graph)), *made]))


def _mentioned(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (value.name for value in named_parts(graph))
    for node in graph.node:
        yield from (*node.input, *node.output)
        for subgraph in subgraphs_of(node):
            yield from _mentioned(subgraph)


class Names:
    """A source of names that neither the graph, at any depth, nor `reserved` has."""

    def __init__(self, graph: onnx.GraphProto, reserved: Iterable[str]) -> None:
        self._taken = {*reserved, *_mentioned(graph)}

    def fresh(self, name: str) -> str:
        while name in self._taken:
            name += f"_{len(self._taken)}"
        self._taken.add(name)
        return name


def separate_scopes(graph: onnx.GraphProto, initializers: Iterable[str]) -> None:
    """Rename each value of a subgraph whose name another graph defines too."""
    subgraphs = [subgraph for node in graph.node for subgraph in subgraphs_of(node)]
    if not subgraphs:
        return
    defined = {*initializers, *_defined(graph)}
    names = Names(graph, defined)

    def separate(subgraph: onnx.GraphProto, outer: ChainMap[str, str]) -> None:
        own = dict.fromkeys(_defined(subgraph))
        scope = outer.new_child({name: names.fresh(name) for name in own if name in defined})
        defined.update(own)
        for value in named_parts(subgraph):
            value.name = scope.get(value.name, value.name)
        for node in subgraph.node:
            for values in (node.input, node.output):
                values[:] = [scope.get(name, name) for name in values]
            for inner in subgraphs_of(node):
                separate(inner, scope)

    for subgraph in subgraphs:
        separate(subgraph, ChainMap())
