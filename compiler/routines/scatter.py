"""Writes at places that come from data. Updates that may collide belong to one item, in order."""

from dataclasses import dataclass
from functools import partial

from mortise.compiler.ir.movement import replaced
from mortise.compiler.ir.procedures import Scatter
from mortise.compiler.kernel.builder import Value
from mortise.compiler.routines.planner import Routine, RoutinePlanner
from mortise.compiler.routines.work_group import Access, Coordinate, WorkGroup, grid_of, locate
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import product

_UPDATE_COST = 20
"""In cycles, with the divisions that find its place."""


def plan_scatter(planner: RoutinePlanner, step: Step, form: Scatter) -> None:
    base, places, updates, *shifts = step.operands
    if not form.in_place:
        planner.fill(step.output, base)
    elif shifts:
        *matrices, rows, columns = step.output.shape
        shift = partial(_Shift, items=product(matrices), item_cost=rows * columns // planner.lanes)
        planner.launch(step, lambda of: shift(of(shifts[0]), of(step.output)))
    last = places.output.position[-1]
    # Lanes need a common place.
    in_rows = form.axis < step.output.rank - 1 and last != 0 and last not in places.body.indices

    along, shape = step.output.rank - 1 if in_rows else None, updates.output.shape
    independent = shape if form.distinct else replaced(shape, form.axis, 1)
    routine = partial(
        _Updates,
        independent=independent,
        axis=form.axis,
        along=along,
        combine=form.combine,
        items=product(grid_of(independent, planner.lanes, along)),
        item_cost=_UPDATE_COST * (1 if form.distinct else shape[form.axis]),
        cooperative=False,
    )
    planner.launch(step, lambda of: routine(of(places), of(updates), of(step.output)))


@dataclass(frozen=True)
class _Shift(Routine):
    """Moves a matrix's rows up in place. Members keep to their own columns, so they cannot race."""

    shifts: Access
    target: Access

    def emit(self, group: WorkGroup, item: Value) -> None:
        k, target = group.k, self.target
        matrix = locate(group, item, target.shape[:-2], None)
        shift = self.shifts.load(k, *matrix).cast(k.index_type)
        rows, columns = map(k.size, target.shape[-2:])
        with k.when(shift > 0), k.loop(shift, rows) as row:
            with group.distribute_spans(1, columns) as (_, span):
                target.store(k, (*matrix, row - shift, span), target.load(k, *matrix, row, span))


@dataclass(frozen=True)
class _Updates(Routine):
    places: Access
    updates: Access
    target: Access
    axis: int
    along: int | None
    combine: str | None
    independent: Shape
    """The grid of updates that cannot collide."""

    def emit(self, group: WorkGroup, item: Value) -> None:
        at = locate(group, item, self.independent, self.along)
        if self.independent == self.updates.shape:
            self._update(group, at)
            return
        with group.k.loop(0, group.k.size(self.updates.shape[self.axis])) as at[self.axis]:
            self._update(group, at)

    def _update(self, group: WorkGroup, at: list[Coordinate]) -> None:
        k, axis = group.k, self.axis
        place = self.places.load(k, *at)
        length = k.value(k.size(self.target.shape[axis])).cast(place.dtype)
        with k.when((place >= 0) & (place < length)):
            goal = [*at[:axis], place.cast(k.index_type), *at[axis + 1 :]]
            value = self.updates.load(k, *at)
            if self.combine is not None:
                value = self.target.load(k, *goal).call(self.combine, value)
            self.target.store(k, goal, value)
