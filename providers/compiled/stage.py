"""Runs a partition through the compiled variant whose guards its inputs pass.

If a size depends on computed data, the partition is split into stages. Each stage runs every node
that it can, and passes the others to the next stage, for which that data is an ordinary input.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import TYPE_CHECKING, Any

import numpy as np

from mortise.compiler.arrays import Array
from mortise.compiler.deferred import deferring, state_of
from mortise.compiler.errors import Declined, IncompleteProgram, MortiseError, OutOfRoom
from mortise.compiler.lazy import LazyModule
from mortise.compiler.process import compiling
from mortise.compiler.pseudo_inputs import LOOP_ROOM, RANDOM_KEY, RUN_NUMBER
from mortise.providers.compiled.variant import ParentShapes, RunInputs, Seen, Variant
from mortise.providers.contract import Executable
from mortise.providers.graph import Graph, Node
from mortise.providers.run_state import record_copy
from mortise.providers.tensors import HOST, Tensor
from mortise.providers.tensors.bound import copy_into, parent_shape_of, temporary_like
from mortise.providers.tensors.steady import SteadyTargets

if TYPE_CHECKING:
    from mortise.providers.compiled import compiling as compiler
    from mortise.providers.compiled.program import Builder
    from mortise.providers.compiled.recompiling import GuardHistory
else:
    compiler = LazyModule("mortise.providers.compiled.compiling")

MOST_VARIANTS = 32
"""Each stage keeps this many, and drops the least recently used one."""

_FIRST_ROOM, _ROOM_GROWTH = 16, 4
"""A run whose loop outgrows its memory starts again, so this wastes at most about one run."""

_KEY_BITS = 30
"""A larger key would make OpenCL use 64-bit indices."""

_TRANSIENT = ("_run_numbers", "_room", "_key", "_counts", "_last", "_declined", "_no_targets")


@deferring("graph", "nodes", "history")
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
        self.variants: list[Variant] = []
        self.history: GuardHistory | None = None
        self._specialised: dict[object, Stage] = {}
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._run_numbers, self._room, self._counts = count(1), _FIRST_ROOM, self.builder.counts
        self._key = int.from_bytes(os.urandom(4)) % (1 << _KEY_BITS) + 1
        self._last: tuple[object, Variant, tuple[int, ...], _Read] | None = None
        self._no_targets = [None] * len(self.outputs)
        self._declined: list[tuple[Seen, Declined]] = []

    def __getstate__(self) -> dict[str, Any]:
        return state_of(self, without=_TRANSIENT)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self._run(inputs, self._no_targets)

    def run_bound(self, inputs: Sequence[Any], targets: Sequence[Tensor | None]) -> Sequence[Any]:
        return self._bound_like(inputs, targets)(inputs, targets)

    def _bound_like(
        self, inputs: Sequence[Any], targets: Sequence[Tensor | None]
    ) -> Callable[[Sequence[Any], Sequence[Tensor | None]], Sequence[Any]]:
        named = zip(chain(self.inputs, self.outputs), chain(inputs, targets), strict=True)
        parents = {n: p for n, x in named if isinstance(x, Tensor) and (p := parent_shape_of(x))}
        given = dict(zip(map(id, inputs), self.inputs, strict=True))
        bound = zip(self.outputs, targets, strict=True)
        aliases = {name: given[id(x)] for name, x in bound if x is not None and id(x) in given}
        if not parents and not aliases:
            return self._run
        key = (*((name, shape[1:]) for name, shape in parents.items()), *aliases.items())
        if (stage := self._specialised.get(key)) is None:
            stage = replace(self, parent_shapes=parents, aliases=aliases)
            newest = list(self._specialised.items())[1 - MOST_VARIANTS :]
            self._specialised = dict([*newest, (key, stage)])
        return stage._run

    def _run(
        self, inputs: Sequence[Any], targets: Sequence[Tensor | None], *, needs_room: bool = False
    ) -> Sequence[Any]:
        values, steady = list(inputs), targets if type(targets) is SteadyTargets else None
        for number in range(len(values)) if steady is None else steady.changing:
            x = values[number]
            if type(x) is not Tensor and not ((flags := x.flags).c_contiguous and flags.aligned):
                values[number] = np.array(x, order="C")
                record_copy(self.inputs[number], x.nbytes, "kernels need row-major, aligned memory")
        shapes = [x.shape for x in values] if steady is None else steady.shapes_of(values)
        last = self._last
        if last is not None and last[0] == shapes and (not last[3] or _repeats(values, last[3])):
            _, variant, symbols, _ = last
        else:
            pseudo = {
                RUN_NUMBER: next(self._run_numbers),
                LOOP_ROOM: self._room,
                RANDOM_KEY: self._key,
            }
            given = RunInputs(self.inputs, values, pseudo)
            variant, symbols = self._find(given, shapes) or self._compile(given, shapes)
            if (RUN_NUMBER, ()) not in variant.elements:
                read = [(*at, given.read[at]) for at in variant.elements if at[0] >= 0]
                self._last = shapes, variant, symbols, read
        self._counts.runs += 1
        try:
            if variant.rest is None and not variant.copied_outputs:
                return variant.program.run(symbols, values, targets)
            if variant.rest and targets is self._no_targets and self.builder.context is HOST:
                values += variant.program.run(symbols, values, variant.no_targets)
                values += variant.rest.run([values[number] for number in variant.handed_on])
                return [values[number] for number in variant.returned]
            return self._run_in_parts(variant, symbols, values, targets)
        except OutOfRoom:
            self._room, self._last = self._room * _ROOM_GROWTH, None
        except IncompleteProgram:
            self.variants, self._last = [x for x in self.variants if x is not variant], None
        except MemoryError:  # The room may date from a longer loop over smaller tensors.
            room, self._room, self._last = self._room, _FIRST_ROOM, None
            if room == _FIRST_ROOM or needs_room or self.aliases:
                raise
        return self._run(values[: len(inputs)], targets, needs_room=True)

    def _run_in_parts(
        self,
        variant: Variant,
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
        self, given: RunInputs, shapes: list[tuple[int, ...]]
    ) -> tuple[Variant, tuple[int, ...]] | None:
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
        self, given: RunInputs, shapes: list[tuple[int, ...]]
    ) -> tuple[Variant, tuple[int, ...]]:
        for seen, failure in self._declined:
            if given.match(seen):
                raise _without_traceback(failure)
        try:
            with compiling:
                found = self._find(given, shapes)  # Another thread may just have compiled it.
                if found is None:
                    older = self.variants[: MOST_VARIANTS - 1]
                    self.variants = [compiler.new_variant(self, given), *older]
                    self._counts.note_compilation()
                    compiler.warn_if_recompiling(self, given)
                    found = self._find(given, shapes)
                assert found is not None, "a variant failed its own guards"
                return found
        except Declined as failure:
            if isinstance(failure.error, MortiseError):
                entry = (shapes, given.read), _without_traceback(failure)
                self._declined = [entry, *self._declined[: MOST_VARIANTS - 1]]
            raise


_Read = list[tuple[int, tuple[int, ...], int]]
"""The input elements that decided a run's shapes: an input's number, a position and a value."""


def _repeats(values: Sequence[Any], read: _Read) -> bool:
    for number, position, value in read:
        if type(x := values[number]) is Tensor or x.item(position) != value:
            return False
    return True


def _without_traceback(failure: Declined) -> Declined:
    """The traceback would keep a run's tensors alive."""
    return Declined(copy.copy(failure.error), failure.value)
