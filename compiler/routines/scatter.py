"""Writes at places that come from data. Updates that may collide belong to one item, in order."""

from dataclasses import dataclass

from mortise.compiler.ir.movement import replaced
from mortise.compiler.ir.procedures import Scatter
from mortise.compiler.kernel.builder import Value
from mortise.compiler.routines.planner import RoutinePlanner, origins_of
from mortise.compiler.routines.work_group import Access, Coordinate, WorkGroup, grid_of, locate
from mortise.compiler.schedule.layout import Binding
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, product


def plan_scatter(planner: RoutinePlanner, step: Step, form: Scatter) -> None:
    base, places, updates = step.operands
    if not form.in_place:
        planner.fill(step.output, base)
    last = places.output.position[-1]
    # Lanes need a common place.
    in_rows = form.axis < step.output.rank - 1 and last != 0 and last not in places.body.indices

    def describe(bind: Binding) -> _Scatter:
        return _Scatter(
            Access.of(bind, places),
            Access.of(bind, updates),
            Access.of(bind, step.output),
            *(form.axis, step.output.rank - 1 if in_rows else None, planner.lanes),
            *(form.combine, form.distinct),
        )

    planner.launch(describe, origins_of(step))


@dataclass(frozen=True)
class _Scatter:
    places: Access
    updates: Access
    target: Access
    axis: int
    along: int | None
    lanes: int
    combine: str | None
    distinct: bool

    cooperative = False

    @property
    def _independent(self) -> Shape:
        return self.updates.shape if self.distinct else replaced(self.updates.shape, self.axis, 1)

    @property
    def items(self) -> Size:
        return product(grid_of(self._independent, self.lanes, self.along))

    @property
    def item_cost(self) -> Size:
        return 5 * (1 if self.distinct else self.updates.shape[self.axis])

    def emit(self, group: WorkGroup, item: Value) -> None:
        at = locate(group, item, self._independent, self.along)
        if self.distinct:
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
