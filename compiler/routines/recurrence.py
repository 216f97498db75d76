"""A recurrent cell's whole sequence in one item, so that its matrices stay in one cache.

for each step, and each of its phases
    sums = state @ matrices, a tile of columns at a time, for the item's few sequences
    states = formulas of the sums, the terms and the states, a vector of units at a time
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.recurrence import Phase, Recurrence
from mortise.compiler.ir.scalar import Expr, Result, at_least, walk, when
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.kernel.builder import Int, Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.kernel.summation import Totals
from mortise.compiler.routines.planner import Routine, RoutinePlanner, temporary
from mortise.compiler.routines.work_group import Access, Span, WorkGroup, unravel
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.indexing import Shape, unflatten
from mortise.compiler.sizes.symbolic import Size, ceil_div, minimum, total

_VECTORS = 4
"""Across a tile: so many independent sums hide the latency of a multiply-add."""
_WIDE_LANES = 16
"""Machines with vectors this wide have 32 registers, which hold four rows' sums; others two."""


def plan_recurrence(planner: RoutinePlanner, step: Step, form: Recurrence) -> None:
    cells, batch, length, units = step.output.shape
    alone = planner.group_size == 1
    vectors = _VECTORS if alone else 1
    rows = 1 if batch == 1 or not alone else 4 if planner.lanes >= _WIDE_LANES else 2
    count = len(form.states)
    firsts, terms = step.operands[:count], step.operands[count : count + len(form.terms)]
    width = vectors * planner.lanes
    tiles = [_tiles(planner, x, width) for x in step.operands[count + len(form.terms) :]]
    sums = [temporary((cells, batch, x.output.shape[1] * width), step.output.dtype) for x in tiles]

    loads = total(matrix.output.shape[1] for matrix in tiles) * units * vectors
    each_step = loads + (loads + 100 * ceil_div(units, planner.lanes)) * minimum(batch, rows)

    def describe(of: Callable[[Step | Tensor], Access]) -> CellSequence:
        return CellSequence(
            firsts=tuple(zip(form.states, map(of, firsts), strict=True)),
            terms=tuple(zip(form.terms, map(of, terms), strict=True)),
            phases=tuple(map(PhaseMemory, form.phases, map(of, tiles), map(of, sums))),
            target=of(step.output),
            rows=rows,
            vectors=vectors,
            items=cells * ceil_div(batch, rows),
            item_cost=(length - count) * each_step,
        )

    planner.launch(step, describe)


def _tiles(planner: RoutinePlanner, matrices: Step, width: int) -> Step:
    """The matrices side by side, as `[cells, tiles, depth, width]`, padded with zeros."""
    cells, count, units, depth = matrices.output.shape
    shape = (cells, ceil_div(count * units, width), depth, width)

    def element(at: Shape) -> Expr:
        column = at[1] * width + at[3]
        value = matrices.at((at[0], *unflatten(column, (count, units)), at[2]))
        return when(at_least(count * units - 1, column), value, 0)

    return packed_tiles(planner, matrices.rearranged(shape, element))


def packed_tiles(planner: RoutinePlanner, tiles: Step) -> Step:
    """A thread reads one tile after another, and a group's work-items read theirs together."""
    order, shape = (0, 1, 2, 3) if planner.group_size == 1 else (0, 2, 1, 3), tiles.output.shape

    def ordered(values: Shape) -> Shape:
        return tuple(values[axis] for axis in order)

    packed = planner.packed(tiles.rearranged(ordered(shape), lambda at: tiles.at(ordered(at))))
    return tiles.rearranged(shape, lambda at: packed[ordered(at)])


_Named = tuple[Result, Access]


class PhaseMemory(NamedTuple):
    phase: Phase
    tiles: Access
    sums: Access


class Place(NamedTuple):
    cell: Int
    first_row: Int
    rows: Int


@dataclass(frozen=True)
class CellSequence(Routine):
    firsts: tuple[_Named, ...]
    terms: tuple[_Named, ...]
    phases: tuple[PhaseMemory, ...]
    target: Access
    """Its last rows are also where the states live between steps."""
    rows: int
    vectors: int

    @property
    def _steps(self) -> Size:
        return self.target.shape[2] - len(self.firsts)

    def emit(self, group: WorkGroup, item: Value) -> None:
        k = group.k
        cells, batch, _, units = (k.size(length) for length in self.target.shape)
        cell, block = unravel(item, (cells, k.size(ceil_div(self.target.shape[1], self.rows))))
        rows = 1 if self.rows == 1 else k.min(batch - block * self.rows, self.rows)
        place, steps = Place(cell, block * self.rows, rows), k.size(self._steps)
        with group.distribute_spans(rows, units) as (row, span):
            for number, (_, first) in enumerate(self.firsts):
                at = (cell, place.first_row + row)
                self.target.store(k, (*at, steps + number, span), first.load(k, *at, span))
        group.barrier()
        with k.loop(0, steps) as step:
            for part in self.phases:
                self.multiply(group, part, place, step)
                group.barrier()
                with group.distribute_spans(rows, units) as (row, span):
                    self._update(group, part, (cell, place.first_row + row), step, span)
                group.barrier()

    def multiply(self, group: WorkGroup, part: PhaseMemory, place: Place, step: Value) -> None:
        """Fill the phase's sums."""
        k = group.k
        tiles = k.size(part.tiles.shape[1])
        with group.distribute(tiles) as number:
            # Back and forth: where the matrices outgrow a cache, the part read last is still there.
            tile = where((step & 1).equals(0), number, tiles - 1 - number)
            if self.rows == 1:
                self._multiply_tile(group, part, place, tile, 1)
                return
            with k.when(k.value(place.rows).equals(1)):
                self._multiply_tile(group, part, place, tile, 1)
            with k.otherwise():
                self._multiply_tile(group, part, place, tile, self.rows)

    def _multiply_tile(
        self, group: WorkGroup, part: PhaseMemory, place: Place, tile: Value, height: int
    ) -> None:
        k, lanes = group.k, group.lanes
        # Past the batch's end the last row is repeated, which stores the same sums again.
        rows = [place.first_row + k.min(row, place.rows - 1) for row in range(height)]
        spans = [Span(vector * lanes, lanes) for vector in range(self.vectors)]
        zero = k.value(0, self.target.element.dtype, lanes)
        sums = [[k.variable(zero) for _ in spans] for _ in rows]
        source = k.size(self._steps + part.phase.source)
        units = self.target.shape[3]
        totals = Totals(k, [running for row_sums in sums for running in row_sums], units)
        with totals.loop(k.size(units)) as depth:
            columns = [part.tiles.load(k, place.cell, tile, depth, span) for span in spans]
            for row, row_sums in zip(rows, sums, strict=True):
                state = self.target.load(k, place.cell, row, source, depth)
                for column, running in zip(columns, row_sums, strict=True):
                    running.value = column.multiply_add(state, running.value)
        for row, row_sums in zip(rows, sums, strict=True):
            for span, running in zip(spans, row_sums, strict=True):
                at = (place.cell, row, span.moved(tile * (self.vectors * lanes)))
                part.sums.store(k, at, running.value)

    def _update(
        self, group: WorkGroup, part: PhaseMemory, line: tuple[Int, Int], step: Value, span: Span
    ) -> None:
        k, phase = group.k, part.phase
        steps, units = k.size(self._steps), k.size(self.target.shape[3])
        used = set(walk(*(formula for _, formula in phase.updates)))
        at = line[0], step, line[1], span
        known = {name.number: term.load(k, *at) for name, term in self.terms if name in used}
        for number, (name, _) in enumerate(self.firsts):
            known[name.number] = self.target.load(k, *line, steps + number, span)
        for number, name in enumerate(phase.products):
            known[name.number] = part.sums.load(k, *line, span.moved(units * number))
        emitter = Emitter(k, results=known)
        for number, formula in phase.updates:
            self.target.store(k, (*line, steps + number, span), emitter.value(formula))
            if number == 0:
                self.target.store(k, (*line, step, span), emitter.value(formula))
