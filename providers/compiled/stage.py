"""Runs a partition through the compiled variant whose guards its inputs pass.

Where a size depends on computed data, the partition falls into stages: each runs all that it
can, and hands the rest to the next, for which that data is an input like any other.
"""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, count
from typing import Any

import numpy as np

from mortise.compiler.compilation import NESTING_LIMIT, RUN_NUMBER
from mortise.compiler.dtypes import Array
from mortise.compiler.dump import DumpFolder
from mortise.compiler.errors import Declined, InvalidArgument, MortiseError, Unsupported
from mortise.compiler.memo import memo_scope
from mortise.compiler.sizes.bounds import IndexOverflow
from mortise.providers.compiled.exactness import exact_nodes
from mortise.providers.compiled.in_place import update_in_place
from mortise.providers.compiled.program import Builder, StageGraph
from mortise.providers.compiled.trace import ComputedShape, Element, Pitches, Trace, trace
from mortise.providers.contract import Executable
from mortise.providers.failures import decline, declining
from mortise.providers.graph import Graph, Node
from mortise.providers.run_state import record_copy
from mortise.providers.tensors import HOST, Tensor
from mortise.providers.tensors.bound import copy_into, on_host, pitch_of, stand_in

MOST_VARIANTS = 32
"""Per stage. Beyond that, the one unused for longest is dropped."""

MOST_STAGES = 200
"""Each one lowers all that is still waiting, and runs the next from within Python's stack."""

# Compiling is Python, so a lock costs no parallelism, and it keeps the shared tables simple.
compiling = threading.RLock()
os.register_at_fork(
    before=compiling.acquire,
    after_in_parent=compiling.release,
    after_in_child=compiling._at_fork_reinit,  # type: ignore[attr-defined]
)


class Stage(Executable):
    def __init__(
        self,
        builder: Builder,
        graph: Graph,
        nodes: Sequence[Node],
        inputs: Sequence[Hashable],
        outputs: Sequence[Hashable],
        pitches: Pitches | None = None,
        aliases: Mapping[Hashable, Hashable] | None = None,
    ) -> None:
        """`aliases` has, for each output whose target is one of the inputs, that input."""
        self.aliases = aliases or {}
        self.builder, self.graph, self.nodes = builder, graph, nodes
        self.inputs, self.outputs, self.pitches = inputs, outputs, pitches or {}
        self.variants: list[_Variant] = []
        self._run_numbers = count(1)
        self._last: tuple[object, _Variant, tuple[int, ...]] | None = None
        self._no_targets = [None] * len(outputs)
        self._special: dict[object, Stage] = {}
        self._declined: list[tuple[_Seen, Declined]] = []
        self.depth = 0

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self._run(inputs, self._no_targets)

    def run_bound(self, inputs: Sequence[Any], targets: Sequence[Tensor | None]) -> Sequence[Any]:
        named = zip(chain(self.inputs, self.outputs), chain(inputs, targets), strict=True)
        pitches = {name: p for name, x in named if isinstance(x, Tensor) and (p := pitch_of(x))}
        given = dict(zip(map(id, inputs), self.inputs, strict=True))
        bound = zip(self.outputs, map(id, targets), strict=True)
        aliases = {name: given[target] for name, target in bound if target in given}
        if not pitches and not aliases:
            return self._run(inputs, targets)
        key = (*((name, pitch[1:]) for name, pitch in pitches.items()), *aliases.items())
        stage = self._special.get(key)
        if stage is None:
            parts = self.builder, self.graph, self.nodes, self.inputs, self.outputs
            stage = Stage(*parts, pitches, aliases)
            self._special = dict([*list(self._special.items())[1 - MOST_VARIANTS :], (key, stage)])
        return stage._run(inputs, targets)

    def _run(self, inputs: Sequence[Any], targets: Sequence[Tensor | None]) -> Sequence[Any]:
        values = list(inputs)
        for number, x in enumerate(values):
            if type(x) is not Tensor and not ((flags := x.flags).c_contiguous and flags.aligned):
                values[number] = np.array(x, order="C")
                record_copy(self.inputs[number], x.nbytes, "kernels need row-major, aligned memory")
        shapes = [value.shape for value in values]
        last = self._last
        if last is not None and last[0] == shapes:
            _, variant, symbols = last
        else:
            sources = _Sources(self.inputs, values, next(self._run_numbers))
            variant, symbols = self._find(sources, shapes) or self._compile(sources, shapes)
            if not variant.elements:
                self._last = shapes, variant, symbols
        if variant.rest is None and not variant.detours:
            return variant.program.run(symbols, values, targets)
        return self._run_in_parts(variant, symbols, values, targets)

    def _run_in_parts(
        self,
        variant: _Variant,
        symbols: tuple[int, ...],
        values: list[Any],
        targets: Sequence[Tensor | None],
    ) -> list[Any]:
        bound = dict(zip(self.outputs, targets, strict=True))
        context = self.builder.context
        known = dict(zip(self.inputs, values, strict=True))
        places = [  # What only the next stage needs stays on the device.
            bound.get(key) if key in bound or context is HOST else Tensor(dtype, None, context)
            for key, dtype in variant.results.items()
        ]
        for number, key in enumerate(variant.results):
            if key in variant.detours and (target := places[number]) is not None:
                places[number] = stand_in(target)
        known.update(
            zip(variant.results, variant.program.run(symbols, values, places), strict=True)
        )
        if rest := variant.rest:
            later = rest._run([known[k] for k in rest.inputs], [bound[k] for k in rest.outputs])
            known.update(zip(rest.outputs, later, strict=True))
        for key in variant.detours:
            if (target := bound[key]) is not None:
                copy_into(target, known[key], str(key))
                why = (
                    f"its memory is that of the input {self.aliases[key]!r}, which is still needed"
                )
                record_copy(key, target.nbytes, why)
                known[key] = target
        return [known[key] for key in self.outputs]

    def _find(
        self, sources: _Sources, shapes: list[tuple[int, ...]]
    ) -> tuple[_Variant, tuple[int, ...]] | None:
        ranks, lengths = list(map(len, shapes)), list(chain.from_iterable(shapes))
        variants = self.variants
        for variant in variants:
            if variant.ranks != ranks:
                continue
            try:
                elements = [sources.element(*place) for place in variant.elements]
            except IndexError:
                continue
            symbols = variant.match(lengths + elements)
            if symbols is not None:
                if variant is not variants[0]:
                    self.variants = [variant, *(v for v in self.variants if v is not variant)]
                return variant, symbols
        return None

    def _compile(
        self, sources: _Sources, shapes: list[tuple[int, ...]]
    ) -> tuple[_Variant, tuple[int, ...]]:
        for seen, failure in self._declined:
            if sources.match(seen):
                raise _afresh(failure)
        try:
            with compiling, memo_scope(), declining():
                found = self._find(sources, shapes)  # Another thread may just have compiled it.
                if found is None:
                    older = self.variants[: MOST_VARIANTS - 1]
                    self.variants = [self._new_variant(sources), *older]
                    found = self._find(sources, shapes)
                assert found is not None, "a variant failed its own guards"
                return found
        except Declined as failure:
            if isinstance(failure.error, MortiseError):
                entry = (shapes, sources.read), _afresh(failure)
                self._declined = [entry, *self._declined[: MOST_VARIANTS - 1]]
            raise

    def _new_variant(self, sources: _Sources) -> _Variant:
        with suppress(IndexOverflow):
            return self._trace_and_build(sources, NESTING_LIMIT)
        # If every view that divides is stored, indices stay within the sizes of the tensors.
        return self._trace_and_build(sources, nesting_limit=0)

    def _trace_and_build(self, sources: _Sources, nesting_limit: int) -> _Variant:
        traced = trace(
            self.graph,
            self.nodes,
            self.inputs,
            sources.values,
            sources.element,
            self.pitches,
            nesting_limit,
        )
        with traced.compilation.active():
            return _Variant(self, traced)


def _afresh(failure: Declined) -> Declined:
    """A copy without the traceback, which would keep a run's tensors alive."""
    return Declined(copy.copy(failure.error), failure.value)


_Seen = tuple[list[tuple[int, ...]], dict[Element, int]]
"""All that lowering knew of a run's inputs: their shapes, and some of their elements."""


class _Sources:
    """A run's inputs, of which some elements may decide shapes."""

    def __init__(self, names: Sequence[Hashable], values: Sequence[Any], run_number: int) -> None:
        self.values = values
        self.read: dict[Element, int] = {}
        self._names = names
        self._arrays: dict[int, Any] = {RUN_NUMBER: np.array(run_number)}

    def element(self, number: int, position: tuple[int, ...]) -> int:
        if number not in self._arrays:
            value = self.values[number]
            if isinstance(value, Tensor):
                value = on_host(value, self._names[number], "its values decide a shape")
            self._arrays[number] = value
        found = self.read[number, position] = int(self._arrays[number][position])
        return found

    def match(self, seen: _Seen) -> bool:
        shapes, elements = seen
        return shapes == [value.shape for value in self.values] and all(
            self.element(*place) == element for place, element in elements.items()
        )


class _Variant:
    def __init__(self, stage: Stage, traced: Trace) -> None:
        values, waiting = traced.values, set(traced.waiting)
        self.rest: Stage | None = None
        results = list(stage.outputs)
        if waiting:
            needs: list[Hashable] = [name for node in traced.waiting for name in node.needs]
            needs += [
                key for key in values if isinstance(key, ComputedShape) and key.node in waiting
            ]
            constants = stage.graph.constants
            handed_on = [k for k in dict.fromkeys(needs) if k in values and k not in constants]
            later = [name for name in stage.outputs if name not in values]
            wanted = dict.fromkeys(
                [*(name for name in stage.outputs if name in values), *handed_on]
            )
            results = [key for key in wanted if key not in stage.inputs]
            aliases = {o: i for o, i in stage.aliases.items() if o in later and i in handed_on}
            self.rest = Stage(
                stage.builder, stage.graph, traced.waiting, handed_on, later, stage.pitches, aliases
            )
            self.rest.depth = stage.depth + 1
            if self.rest.depth > MOST_STAGES:
                problem = (
                    f"{traced.waiting[0]} follows more than {MOST_STAGES} sizes in a row that "
                    "depend on data; put the repeated part in a Loop"
                )
                decline(Unsupported(problem), traced.waiting[0])
        outputs = [values[key] for key in results]
        for key, output in zip(results, outputs, strict=True):
            if key in stage.pitches and len(stage.pitches[key]) != output.rank:
                raise InvalidArgument(f"output {key!r} has {output.rank} axes, unlike its target")
        read_later = self.rest.inputs if self.rest else ()
        pairs = {o: (values[o], values[i]) for o, i in stage.aliases.items() if o in results}
        safe = {o: pair for o, pair in pairs.items() if stage.aliases[o] not in read_later}
        # If a later stage fails, other providers run the whole partition again.
        if self.rest and (RUN_NUMBER, ()) in traced.elements:  # Random places would differ then.
            safe = {}
        self.detours = set(pairs) - update_in_place(safe, outputs, repeatable=bool(self.rest))
        """The outputs that would overwrite an input too early, and so are copied afterwards."""
        self.results = {key: values[key].dtype for key in results}
        graph = StageGraph(
            symbols=traced.compilation.guards.symbols,
            inputs=traced.inputs,
            outputs=outputs,
            input_names=list(map(str, stage.inputs)),
            output_names=list(map(str, results)),
            output_pitches=[stage.pitches.get(key) for key in results],
            exact_nodes=exact_nodes(stage.graph),
            dump=DumpFolder.from_environment().new_subfolder("stage"),
        )
        self.program = stage.builder.build(graph)
        self.ranks = [tensor.rank for tensor in traced.inputs]
        self.elements = list(traced.elements)
        self.match = traced.compilation.guards.matcher()
