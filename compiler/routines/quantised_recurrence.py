"""A recurrent cell with int8 matrices, which take a quarter of the cache and of the instructions.

for each step, for the item's few sequences
    bytes = the state, quantised by its range
    sums = bytes @ matrices, a tile of columns at a time, scaled to floats
    states = formulas of the sums, the terms and the states

A word holds four units that lie a quarter of the state apart, so that a vector of words is made
from four vectors of the state without a shuffle.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple

from mortise.compiler.dtypes import F32, I32
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.quantisation import ROUNDER
from mortise.compiler.ir.recurrence import QuantisedRecurrence
from mortise.compiler.ir.scalar import Expr, in_bounds, when
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.kernel.builder import Int, Value
from mortise.compiler.routines.byte_dot import ByteDot
from mortise.compiler.routines.planner import RoutinePlanner, temporary
from mortise.compiler.routines.recurrence import CellSequence, PhaseMemory, Place, packed_tiles
from mortise.compiler.routines.work_group import Access, Span, WorkGroup
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.indexing import Shape, unflatten
from mortise.compiler.sizes.symbolic import Size, ceil_div, minimum

_SUMS = {1: 1, 4: 8, 8: 8, 16: 16}
"""By the lanes, how many vectors of sums fit the registers beside the operands."""
_VECTORS = 4
"""Across a tile."""
_HIGHEST = 255


def plan_quantised_recurrence(
    planner: RoutinePlanner, step: Step, form: QuantisedRecurrence
) -> None:
    cells, batch, length, units = step.output.shape
    *variables, matrices, zeros, totals, scales = step.operands
    vectors = min(_VECTORS, _SUMS[planner.lanes])
    rows = 1 if batch == 1 else _SUMS[planner.lanes] // vectors
    tiles = _tiles(planner, matrices, vectors * planner.lanes)
    _, count, depth, width = tiles.output.shape
    per_column = [_padded(planner, x, count * width) for x in (zeros, totals, scales)]
    words, sums = (
        temporary((cells, batch, depth), I32),
        temporary((cells, batch, count * width), F32),
    )
    each_row = count * depth * vectors + 100 * ceil_div(units, planner.lanes)

    def describe(of: Callable[[Step | Tensor], Access]) -> _QuantisedSequence:
        named = tuple(zip((*form.states, *form.terms), map(of, variables), strict=True))
        return _QuantisedSequence(
            firsts=named[: len(form.states)],
            terms=named[len(form.states) :],
            phases=(PhaseMemory(form.phases[0], of(tiles), of(sums)),),
            per_column=tuple(map(of, per_column)),
            words=of(words),
            target=of(step.output),
            dot=planner.byte_dot,
            rows=rows,
            vectors=vectors,
            items=cells * ceil_div(batch, rows),
            item_cost=length * each_row * minimum(batch, rows),
        )

    planner.launch(step, describe)


def _tiles(planner: RoutinePlanner, matrices: Step, width: int) -> Step:
    """The matrices side by side, as words `[cells, tiles, depth, width]`, padded with zeros."""
    cells, count, units, _ = matrices.output.shape
    shape = cells, ceil_div(count * units, width), ceil_div(units, 4), width

    def byte(at: Shape, number: int) -> Expr:
        cell, tile, word, lane = at
        column, unit = tile * width + lane, number * shape[2] + word
        value = matrices.at((cell, *unflatten(column, (count, units)), unit))
        inside = in_bounds((column, unit), (count * units, units))
        return (when(inside, value, 0).cast(I32) & 0xFF) << 8 * number

    words = matrices.rearranged(shape, lambda at: reduce(or_, (byte(at, n) for n in range(4))))
    return packed_tiles(planner, words)


def _padded(planner: RoutinePlanner, values: Step, length: Size) -> Tensor:
    cells, count = values.output.shape
    padded = values.rearranged(
        (cells, length), lambda at: values.at((at[0], minimum(at[1], count - 1)))
    )
    return planner.packed(padded)


class _Quantised(NamedTuple):
    """One sequence's state."""

    row: Int
    scale: Value
    zero: Value
    total: Value
    """Of its bytes, each less the zero point."""


@dataclass(frozen=True, kw_only=True)
class _QuantisedSequence(CellSequence):
    per_column: tuple[Access, ...]
    """The matrices' zero points, totals and scales."""
    words: Access
    dot: ByteDot

    def multiply(self, group: WorkGroup, part: PhaseMemory, place: Place, step: Value) -> None:
        k, (cell, first, count) = group.k, place
        if self.rows == 1:
            self._multiply_rows(group, cell, [first], step)
            return
        with k.when(k.value(count).equals(1)):
            self._multiply_rows(group, cell, [first], step)
        with k.otherwise():  # Past the batch's end, the last row is repeated.
            rows = [first + k.min(n, count - 1) for n in range(self.rows)]
            self._multiply_rows(group, cell, rows, step)

    def _quantise(self, group: WorkGroup, cell: Int, row: Int) -> _Quantised:
        """Every member of a group does all of this, so that they need not share the range."""
        k, lanes, alone = group.k, group.lanes, WorkGroup(group.k, group.lanes)
        line = cell, row, k.size(self._steps + self.phases[0].phase.source)
        units, depth = k.size(self.target.shape[3]), k.size(self.words.shape[2])
        least, most = (k.variable(k.value(0, F32, lanes)) for _ in range(2))
        with alone.distribute_spans(1, units) as (_, span):
            value = self.target.load(k, *line, span)
            least.value, most.value = least.value.minimum(value), most.value.maximum(value)
        low = least.value.reduce_lanes("minimum")
        extent = most.value.reduce_lanes("maximum") - low
        scale = where(extent.equals(0), 1, extent / _HIGHEST)
        zero, total = _nearest(-low / scale), k.variable(k.value(0, I32, lanes))
        with alone.distribute_spans(1, depth) as (_, span):
            word = k.value(0, I32, lanes)
            for number in range(4):
                part = span.moved(number * depth)
                unit = k.lane_numbers(lanes, k.index_type) + part.first
                is_real = unit < k.min(units, (number + 1) * depth)
                place = part if self.target.shape[3] % 4 == 0 else unit.minimum(units - 1)
                byte = _nearest(self.target.load(k, *line, place) / scale) + zero
                byte = byte.maximum(0).minimum(_HIGHEST)
                word |= byte << 8 * number
                total.value += where(is_real, byte - zero, 0)
            with group.distribute(1):
                self.words.store(k, (cell, row, span), word)
        return _Quantised(row, scale, zero, total.value.reduce_lanes("add"))

    def _multiply_rows(self, group: WorkGroup, cell: Int, rows: list[Int], step: Value) -> None:
        k, lanes, dot, (part,) = group.k, group.lanes, self.dot, self.phases
        states = [self._quantise(group, cell, row) for row in rows]
        group.barrier()
        tiles, depth = map(k.size, part.tiles.shape[1:3])
        spans = [Span(vector * lanes, lanes) for vector in range(self.vectors)]
        with group.distribute(tiles) as number:
            # Back and forth: where the matrices outgrow a cache, the part read last is still there.
            tile = where((step & 1).equals(0), number, tiles - 1 - number)
            sums = [[k.variable(k.value(0, I32, lanes)) for _ in spans] for _ in rows]
            with k.loop(0, depth) as word:
                bs = [dot.prepare_b(part.tiles.load(k, cell, tile, word, x)) for x in spans]
                for row, own in zip(rows, sums, strict=True):
                    a = dot.prepare_a(self.words.load(k, cell, row, word).splat(lanes))
                    for b, running in zip(bs, own, strict=True):
                        running.value = dot.accumulate(running.value, a, b)
            for span, column in zip(spans, zip(*sums, strict=True), strict=True):
                place = span.moved(tile * (self.vectors * lanes))
                zero, total, scale = (x.load(k, cell, place) for x in self.per_column)
                for state, running in zip(states, column, strict=True):
                    exact = running.value + (dot.a_bias - state.zero) * total - zero * state.total
                    real = exact.cast(F32) * (state.scale * scale)
                    part.sums.store(k, (cell, state.row, place), real)


def _nearest(steps: Value) -> Value:
    """For a small number. Unlike a cast, it is defined for NaN."""
    return (steps + ROUNDER).bitcast(I32) - steps.kernel.value(ROUNDER, F32).bitcast(I32)
