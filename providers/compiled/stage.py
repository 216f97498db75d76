"""Runs a partition through the compiled variant whose guards its inputs pass.

If a size depends on computed data, the partition is split into stages. Each stage runs every node
that it can, and passes the others to the next stage, for which that data is an ordinary input.
"""

from __future__ import annotations

import copy
import os
import threading
import warnings
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Any

import numpy as np

from mortise.compiler.compilation import LOOP_ROOM, NESTING_LIMIT, RUN_NUMBER
from mortise.compiler.dtypes import Array
from mortise.compiler.dump import DumpFolder
from mortise.compiler.errors import (
    Declined,
    InvalidArgument,
    MortiseError,
    OutOfRoom,
    ProviderWarning,
    Unsupported,
)
from mortise.compiler.memo import memo_scope
from mortise.compiler.sizes.bounds import IndexOverflow
from mortise.providers.compiled.exactness import exact_nodes
from mortise.providers.compiled.in_place import update_in_place
from mortise.providers.compiled.program import Builder, StageGraph
from mortise.providers.compiled.recompiling import GuardHistory
from mortise.providers.compiled.trace import ComputedShape, Element, ParentShapes, Trace, Tracer
from mortise.providers.contract import Executable
from mortise.providers.failures import decline, declining
from mortise.providers.graph import Graph, Node
from mortise.providers.run_state import record_copy
from mortise.providers.tensors import HOST, Tensor
from mortise.providers.tensors.bound import copy_into, on_host, parent_shape_of, temporary_like

MOST_VARIANTS = 32
"""Each stage keeps this many, and drops the least recently used one."""

_SUSPICIOUS_VARIANTS = 12
"""Ordinary models stay well below this many variants of one stage."""
_FIRST_ROOM, _ROOM_GROWTH = 16, 4
"""A run whose loop outgrows its memory starts again, so this wastes at most about one run."""

MOST_STAGES = 200
"""Each stage lowers all remaining nodes again, and calls the next one recursively."""

# Compiling holds the GIL anyway, so this lock costs no parallelism. It protects the shared caches.
compiling = threading.RLock()
os.register_at_fork(
    before=compiling.acquire,
    after_in_parent=compiling.release,
    after_in_child=compiling._at_fork_reinit,  # type: ignore[attr-defined]
)


@dataclass(eq=False)
class Stage(Executable):
    builder: Builder
    graph: Graph
    nodes: Sequence[Node]
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    parent_shapes: ParentShapes = field(default_factory=dict)
    aliases: Mapping[Hashable, Hashable] = field(default_factory=dict)
    """For each output that is bound to one of the inputs, that input."""
    depth: int = 0
    """How many stages come before this one."""

    def __post_init__(self) -> None:
        self.variants: list[_StageVariant] = []
        self._run_numbers, self._room = count(1), _FIRST_ROOM
        self._history, self._counts = GuardHistory(), self.builder.counts
        self._last: tuple[object, _StageVariant, tuple[int, ...]] | None = None
        self._no_targets = [None] * len(self.outputs)
        self._specialised: dict[object, Stage] = {}
        self._declined: list[tuple[_Seen, Declined]] = []

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self._run(inputs, self._no_targets)

    def run_bound(self, inputs: Sequence[Any], targets: Sequence[Tensor | None]) -> Sequence[Any]:
        named = zip(chain(self.inputs, self.outputs), chain(inputs, targets), strict=True)
        parents = {n: p for n, x in named if isinstance(x, Tensor) and (p := parent_shape_of(x))}
        given = dict(zip(map(id, inputs), self.inputs, strict=True))
        bound = zip(self.outputs, map(id, targets), strict=True)
        aliases = {name: given[target] for name, target in bound if target in given}
        if not parents and not aliases:
            return self._run(inputs, targets)
        key = (*((name, shape[1:]) for name, shape in parents.items()), *aliases.items())
        if (stage := self._specialised.get(key)) is None:
            stage = replace(self, parent_shapes=parents, aliases=aliases)
            newest = list(self._specialised.items())[1 - MOST_VARIANTS :]
            self._specialised = dict([*newest, (key, stage)])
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
            given = _RunInputs(self.inputs, values, next(self._run_numbers), self._room)
            variant, symbols = self._find(given, shapes) or self._compile(given, shapes)
            if variant.follows_shapes:
                self._last = shapes, variant, symbols
        self._counts.runs += 1
        try:
            if variant.rest is None and not variant.copied_outputs:
                return variant.program.run(symbols, values, targets)
            return self._run_in_parts(variant, symbols, values, targets)
        except OutOfRoom:
            self._room, self._last = self._room * _ROOM_GROWTH, None
        return self._run(values, targets)

    def _run_in_parts(
        self,
        variant: _StageVariant,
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
            if key in variant.copied_outputs and (target := places[number]) is not None:
                places[number] = temporary_like(target)
        results = variant.program.run(symbols, values, places)
        known.update(zip(variant.results, results, strict=True))
        if rest := variant.rest:
            later = rest._run([known[k] for k in rest.inputs], [bound[k] for k in rest.outputs])
            known.update(zip(rest.outputs, later, strict=True))
        for key in variant.copied_outputs:
            if (target := bound[key]) is not None:
                copy_into(target, known[key], str(key))
                alias = self.aliases[key]
                why = f"its memory is that of the input {alias!r}, which is still needed"
                record_copy(key, target.nbytes, why)
                known[key] = target
        return [known[key] for key in self.outputs]

    def _find(
        self, given: _RunInputs, shapes: list[tuple[int, ...]]
    ) -> tuple[_StageVariant, tuple[int, ...]] | None:
        ranks, lengths = list(map(len, shapes)), list(chain.from_iterable(shapes))
        variants = self.variants
        for variant in variants:
            if variant.ranks != ranks:
                continue
            try:
                elements = [given.element(*place) for place in variant.elements]
            except IndexError:
                continue
            symbols = variant.match(lengths + elements)
            if symbols is not None:
                if variant is not variants[0]:
                    self.variants = [variant, *(v for v in self.variants if v is not variant)]
                return variant, symbols
        return None

    def _compile(
        self, given: _RunInputs, shapes: list[tuple[int, ...]]
    ) -> tuple[_StageVariant, tuple[int, ...]]:
        for seen, failure in self._declined:
            if given.match(seen):
                raise _without_traceback(failure)
        try:
            with compiling, memo_scope(), declining():
                found = self._find(given, shapes)  # Another thread may just have compiled it.
                if found is None:
                    older = self.variants[: MOST_VARIANTS - 1]
                    self.variants = [self._new_variant(given), *older]
                    self._counts.compilations += 1
                    self._warn_if_recompiling(given, shapes)
                    found = self._find(given, shapes)
                assert found is not None, "a variant failed its own guards"
                return found
        except Declined as failure:
            if isinstance(failure.error, MortiseError):
                entry = (shapes, given.read), _without_traceback(failure)
                self._declined = [entry, *self._declined[: MOST_VARIANTS - 1]]
            raise

    def _warn_if_recompiling(self, given: _RunInputs, shapes: list[tuple[int, ...]]) -> None:
        if len(self.variants) < _SUSPICIOUS_VARIANTS or self._counts.has_warned:
            return
        self._counts.has_warned, previous = True, self.variants[1]
        guard = "other ranks of the inputs"
        with suppress(IndexError):
            hints = [*chain(*shapes), *(given.element(*place) for place in previous.elements)]
            is_alike = previous.ranks == list(map(len, shapes))
            guard = (is_alike and previous.guards.failed_guard(hints)) or guard
        warnings.warn(
            f"{self.nodes[0]} and the nodes after it have been compiled {len(self.variants)} "
            f"times; the last compilation did not serve this run, because it assumed {guard}",
            ProviderWarning,
            stacklevel=2,
        )

    def _new_variant(self, given: _RunInputs) -> _StageVariant:
        with suppress(IndexOverflow):
            return self._trace_and_build(given, NESTING_LIMIT)
        # If every view that divides is stored, indices stay within the sizes of the tensors.
        return self._trace_and_build(given, nesting_limit=0)

    def _trace_and_build(self, given: _RunInputs, nesting_limit: int) -> _StageVariant:
        tracer = Tracer(
            self.graph, self.nodes, self.inputs, given, self.parent_shapes, nesting_limit
        )
        traced = tracer.usual()
        if relaxation := self._history.relaxation_for(traced):
            traced = tracer.relaxed(relaxation) or traced
        with traced.compilation.active():
            return _StageVariant(self, traced)


def _without_traceback(failure: Declined) -> Declined:
    """The traceback would keep a run's tensors alive."""
    return Declined(copy.copy(failure.error), failure.value)


_Seen = tuple[list[tuple[int, ...]], dict[Element, int]]
"""All that lowering knew of a run's inputs: their shapes, and some of their elements."""


class _RunInputs:
    """A run's inputs, of which some elements may decide shapes."""

    def __init__(
        self, names: Sequence[Hashable], values: Sequence[Any], run_number: int, room: int
    ) -> None:
        self.values = values
        self.read: dict[Element, int] = {}
        self._names = names
        self._arrays: dict[int, Any] = {RUN_NUMBER: {(): run_number}, LOOP_ROOM: {(): room}}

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
        is_alike = shapes == [value.shape for value in self.values]
        return is_alike and all(self.element(*at) == element for at, element in elements.items())


class _StageVariant:
    """The stage's program for all inputs that pass one set of guards."""

    def __init__(self, stage: Stage, traced: Trace) -> None:
        values = traced.values
        self.rest = _next_stage(stage, traced) if traced.waiting else None
        results = list(stage.outputs)
        if self.rest:
            wanted = dict.fromkeys([*filter(values.__contains__, results), *self.rest.inputs])
            results = [key for key in wanted if key not in stage.inputs]
        outputs = [values[key] for key in results]
        for key, output in zip(results, outputs, strict=True):
            if key in stage.parent_shapes and len(stage.parent_shapes[key]) != output.rank:
                raise InvalidArgument(f"output {key!r} has {output.rank} axes, unlike its target")
        read_later = self.rest.inputs if self.rest else ()
        pairs = {o: (values[o], values[i]) for o, i in stage.aliases.items() if o in results}
        safe = {o: pair for o, pair in pairs.items() if stage.aliases[o] not in read_later}
        # If a later stage fails or a loop gives up, the whole partition runs again, and an update
        # in place must then hit the same elements. Random indices would not.
        may_repeat = bool(self.rest or traced.compilation.guards.loop_guards)
        if may_repeat and (RUN_NUMBER, ()) in traced.elements:
            safe = {}
        final_outputs, in_place = update_in_place(safe, outputs, repeatable=may_repeat)
        self.copied_outputs = set(pairs) - in_place
        """The outputs that would overwrite an input too early, and so are copied afterwards."""
        self.results = {key: values[key].dtype for key in results}
        graph = StageGraph(
            symbols=traced.compilation.guards.symbols,
            inputs=traced.inputs,
            outputs=final_outputs,
            input_names=list(map(str, stage.inputs)),
            output_names=list(map(str, results)),
            output_parent_shapes=[stage.parent_shapes.get(key) for key in results],
            exact_nodes=exact_nodes(stage.graph),
            dump=DumpFolder.from_environment().new_subfolder("stage"),
        )
        self.program = stage.builder.build(graph)
        self.ranks = [tensor.rank for tensor in traced.inputs]
        self.elements = list(traced.elements)
        self.follows_shapes = all(number == LOOP_ROOM for number, _ in self.elements)
        self.guards = traced.compilation.guards
        self.match = self.guards.matcher()


def _next_stage(stage: Stage, traced: Trace) -> Stage:
    """The stage for the nodes that had to wait for data."""
    if stage.depth >= MOST_STAGES:
        problem = (
            f"{traced.waiting[0]} follows more than {MOST_STAGES} sizes in a row that "
            "depend on data; put the repeated part in a Loop"
        )
        decline(Unsupported(problem), traced.waiting[0])
    values, waiting = traced.values, set(traced.waiting)
    needs: list[Hashable] = [name for node in traced.waiting for name in node.needs]
    needs += [key for key in values if isinstance(key, ComputedShape) and key.node in waiting]
    inputs = [k for k in dict.fromkeys(needs) if k in values and k not in stage.graph.constants]
    outputs = [name for name in stage.outputs if name not in values]
    return replace(
        stage,
        nodes=traced.waiting,
        inputs=inputs,
        outputs=outputs,
        aliases={o: i for o, i in stage.aliases.items() if o in outputs and i in inputs},
        depth=stage.depth + 1,
    )
