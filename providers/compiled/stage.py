"""Runs a partition through the compiled variant whose guards its inputs pass.

Where a size depends on computed data, the partition falls into stages: each runs all that it
can, and hands the rest to the next, for which that data is an input like any other.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from itertools import chain, count
from typing import Protocol

import numpy as np

from mortise.compiler.dtypes import Array
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.sizes.formula import Symbol
from mortise.providers.compiled.trace import Answer, trace
from mortise.providers.contract import Executable
from mortise.providers.graph import Graph, Node

MOST_VARIANTS = 32
"""Per stage. Beyond that, the one unused for longest is dropped."""

# Compiling is Python, so a lock costs no parallelism, and it keeps the shared tables simple.
_compiling = threading.RLock()
os.register_at_fork(
    before=_compiling.acquire,
    after_in_parent=_compiling.release,
    after_in_child=_compiling._at_fork_reinit,  # type: ignore[attr-defined]
)


class Program(Protocol):
    def run(self, symbols: tuple[int, ...], inputs: Sequence[Array]) -> list[Array]: ...


Build = Callable[[Sequence[Symbol], Sequence[Tensor], Sequence[Tensor]], Program]


class Stage(Executable):
    def __init__(
        self,
        graph: Graph,
        nodes: Sequence[Node],
        inputs: Sequence[Hashable],
        outputs: Sequence[Hashable],
        build: Build,
    ) -> None:
        self.graph, self.nodes, self.build = graph, nodes, build
        self.inputs, self.outputs = inputs, outputs
        self.variants: list[_Variant] = []
        self._run_numbers = count(1)
        self._last: tuple[object, _Variant, tuple[int, ...]] | None = None

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        arrays = [
            x if (flags := x.flags).c_contiguous and flags.aligned else np.array(x, order="C")
            for x in inputs
        ]
        shapes = [array.shape for array in arrays]
        last = self._last
        if last is not None and last[0] == shapes:
            _, variant, symbols = last
        else:
            sources = [*arrays, np.array(next(self._run_numbers))]
            variant, symbols = self._find(sources, shapes) or self._compile(sources, shapes)
            if not variant.elements:
                self._last = shapes, variant, symbols
        results = variant.program.run(symbols, arrays)
        if variant.rest is None:
            return results
        known = [*arrays, *results]
        known += variant.rest.run([known[place] for place in variant.handed_on])
        return [known[place] for place in variant.returned]

    def _find(
        self, arrays: Sequence[Array], shapes: list[tuple[int, ...]]
    ) -> tuple[_Variant, tuple[int, ...]] | None:
        ranks, lengths = list(map(len, shapes)), list(chain.from_iterable(shapes))
        variants = self.variants
        for variant in variants:
            if variant.ranks != ranks:
                continue
            try:
                elements = [int(arrays[number][position]) for number, position in variant.elements]
            except IndexError:
                continue
            symbols = variant.match(lengths + elements)
            if symbols is not None:
                if variant is not variants[0]:
                    self.variants = [variant, *(v for v in self.variants if v is not variant)]
                return variant, symbols
        return None

    def _compile(
        self, arrays: Sequence[Array], shapes: list[tuple[int, ...]]
    ) -> tuple[_Variant, tuple[int, ...]]:
        with _compiling:
            found = self._find(arrays, shapes)  # Another thread may just have compiled it.
            if found is None:
                self.variants = [_Variant(self, arrays), *self.variants[: MOST_VARIANTS - 1]]
                found = self._find(arrays, shapes)
        assert found is not None, "a variant failed its own guards"
        return found


class _Variant:
    def __init__(self, stage: Stage, arrays: Sequence[Array]) -> None:
        traced = trace(stage.graph, stage.nodes, stage.inputs, arrays)
        values, waiting = traced.values, set(traced.waiting)
        self.rest: Stage | None = None
        results = list(stage.outputs)
        if waiting:
            needs: list[Hashable] = [name for node in traced.waiting for name in node.needs]
            needs += [key for key in values if isinstance(key, Answer) and key.node in waiting]
            handed_on = [
                key
                for key in dict.fromkeys(needs)
                if key in values and key not in stage.graph.constants
            ]
            later = [name for name in stage.outputs if name not in values]
            wanted = dict.fromkeys(
                [*(name for name in stage.outputs if name in values), *handed_on]
            )
            results = [key for key in wanted if key not in stage.inputs]
            places = {key: place for place, key in enumerate([*stage.inputs, *results, *later])}
            self.handed_on = [places[key] for key in handed_on]
            self.returned = [places[name] for name in stage.outputs]
            self.rest = Stage(stage.graph, traced.waiting, handed_on, later, stage.build)
        with traced.guards.active():
            outputs = [values[key] for key in results]
            self.program = stage.build(traced.guards.symbols, traced.inputs, outputs)
        self.ranks = [tensor.rank for tensor in traced.inputs]
        self.elements = list(traced.elements)
        self.match = traced.guards.matcher()
