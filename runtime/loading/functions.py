"""Replaces calls of a model's own functions by their bodies.

`onnx.inliner` would drop the defaults of attributes, and has no bound on how far a model grows.
As in onnxruntime, a body's operators are those of the model's opset.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, helper

from mortise.compiler.errors import InvalidGraph, Unsupported
from mortise.runtime.loading.limits import MOST_CALL_DEPTH, MOST_NODES
from mortise.runtime.loading.names import Names, named_parts, subgraphs_of

_Key = tuple[str, str, str]


def inline_functions(model: onnx.ModelProto, reserved: Iterable[str]) -> None:
    """Change the model's graph. No new value is given one of the reserved names."""
    inliner = _Inliner(model.functions, Names(model.graph, reserved))
    if (count := inliner.count(model.graph.node, ())) > MOST_NODES:
        raise Unsupported(f"the model has {count:,} nodes; the limit is {MOST_NODES:,}")
    inliner.inline(model.graph)


class _Inliner:
    def __init__(self, functions: Iterable[FunctionProto], names: Names) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in functions}
        self._names = names
        self._counts: dict[_Key, int] = {}
        self._budget = MOST_NODES

    def count(self, nodes: Iterable[NodeProto], callers: tuple[_Key, ...]) -> int:
        """How many nodes these stand for, calls included."""
        count = 0
        for node in nodes:
            key = node.domain, node.op_type, node.overload
            if key in callers:
                raise InvalidGraph(f"the function {node.op_type!r} calls itself")
            if key in self._functions and key not in self._counts:
                _check_depth(len(callers))
                self._counts[key] = self.count(self._functions[key].node, (*callers, key))
            count += 1 + self._counts.get(key, 0)
            count += sum(self.count(subgraph.node, callers) for subgraph in subgraphs_of(node))
        return count

    def inline(self, graph: onnx.GraphProto, depth: int = 0) -> None:
        nodes = list(self._expanded(graph.node, depth))
        del graph.node[:]
        graph.node.extend(nodes)

    def _expanded(self, nodes: Iterable[NodeProto], depth: int) -> Iterator[NodeProto]:
        # Graphs that are passed as attributes can nest and multiply beyond what `count` sees.
        _check_depth(depth)
        for node in nodes:
            self._budget -= 1
            if self._budget < 0:
                raise Unsupported(f"the model has more than {MOST_NODES:,} nodes")
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                yield from self._expanded(self._body(function, node), depth + 1)
            else:
                for subgraph in subgraphs_of(node):
                    self.inline(subgraph, depth + 1)
                yield node

    def _body(self, function: FunctionProto, call: NodeProto) -> list[NodeProto]:
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise InvalidGraph(f"a call of {function.name!r} has too many inputs or outputs")
        prefix = call.name or next(filter(None, call.output), function.name)
        actual = dict.fromkeys(["", *function.input], "")
        actual.update(zip(function.input, call.input, strict=False))
        copies = []
        for formal, name in zip(function.output, call.output, strict=False):
            if name and actual.setdefault(formal, name) != name:
                copies.append(helper.make_node("Identity", [actual[formal]], [name]))

        @cache
        def rename(name: str) -> str:
            return actual[name] if name in actual else self._names.fresh(f"{prefix}/{name}")

        attributes = {a.name: a for a in (*function.attribute_proto, *call.attribute)}
        body = onnx.GraphProto(node=function.node)
        _substitute(body.node, rename, attributes)
        for node in body.node:
            node.name = node.name and f"{prefix}/{node.name}"
        return [*body.node, *copies]


def _check_depth(depth: int) -> None:
    if depth > MOST_CALL_DEPTH:
        raise Unsupported(f"the model's functions are nested more than {MOST_CALL_DEPTH} deep")


def _substitute(
    nodes: Sequence[NodeProto], rename: Callable[[str], str], given: Mapping[str, AttributeProto]
) -> None:
    for node in nodes:
        node.input[:] = list(map(rename, node.input))
        node.output[:] = list(map(rename, node.output))
        for subgraph in subgraphs_of(node):
            for value in named_parts(subgraph):
                value.name = rename(value.name)
            _substitute(subgraph.node, rename, given)
        for place, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[place]
