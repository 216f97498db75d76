"""Makes up for the capabilities that a provider lacks."""

import contextlib
import threading
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any
from weakref import WeakSet

from mortise.providers import Executable, Graph, Node, Provider, Tensor
from mortise.system import host

MOST_SHAPES = 16
"""Executables kept for a partition of a provider without dynamic shapes."""

_WEIGHTS = {
    **dict.fromkeys(("Conv", "ConvInteger", "ConvTranspose", "DeformConv"), slice(1, 2)),
    **dict.fromkeys(("Gemm", "MatMul", "MatMulInteger"), slice(1, 2)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), slice(3, 4)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), slice(1, 3)),
}
"""Which of an operator's inputs are its weights."""

Shapes = tuple[tuple[int, ...] | None, ...]


def ask(provider: Provider, node: Node, graph: Graph) -> str | None:
    """`provider.query`, for the nodes that its capabilities allow."""
    if not provider.capabilities.non_constant_weights:
        for name in node.inputs[_WEIGHTS.get(node.op_type, slice(0))]:
            if name not in graph.constants:
                return f"it needs constant weights, and {name!r} is computed or fed"
    return provider.query(node, graph)


def compile_for(provider: Provider, graph: Graph) -> Executable:
    """An executable for any shapes and any number of threads."""
    can = provider.capabilities
    if can.dynamic_shapes and can.async_execution and not can.constants_as_inputs:
        return provider.compile(graph)
    return _Accommodated(provider, graph)


class _Accommodated(Executable):
    def __init__(self, provider: Provider, graph: Graph) -> None:
        can, self._arguments = provider.capabilities, (provider, graph)
        self._constants = []
        if can.constants_as_inputs:
            self._constants = [weight.array() for weight in graph.constants.values()]
            graph = replace(graph, inputs=[*graph.inputs, *graph.constants], constants={})
        self._general = provider.compile(graph) if can.dynamic_shapes else None
        self._for_shapes = lru_cache(MOST_SHAPES)(partial(_compile_static, provider, graph))
        self.turn: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if not can.async_execution:
            self.turn = threading.Lock()
            _taking_turns.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Accommodated, self._arguments

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        inputs = [*inputs, *self._constants]
        with self.turn:
            return self._executable(inputs).run(inputs)

    def run_bound(self, inputs: Sequence[Any], targets: Sequence[Tensor | None]) -> Sequence[Any]:
        inputs = [*inputs, *self._constants]
        with self.turn:
            return self._executable(inputs).run_bound(inputs, targets)

    def _executable(self, inputs: Sequence[Any]) -> Executable:
        return self._general or self._for_shapes(tuple(getattr(x, "shape", None) for x in inputs))


def _compile_static(provider: Provider, graph: Graph, shapes: Shapes) -> Executable:
    pairs = zip(graph.inputs, shapes, strict=True)
    declared = {name: graph.types[name].with_shape(x) for name, x in pairs if x is not None}
    return provider.compile(replace(graph, types=ChainMap(declared, graph.types)))


_taking_turns: WeakSet[_Accommodated] = WeakSet()


def _forget_other_threads() -> None:
    for executable in _taking_turns:
        executable.turn = threading.Lock()


host.at_fork(after_in_child=_forget_other_threads)
