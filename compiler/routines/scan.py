"""Running sums and products. A group cuts a line into stretches, and first totals each."""

import math
from dataclasses import dataclass, replace
from functools import partial

from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import replaced
from mortise.compiler.ir.procedures import PrefixScan
from mortise.compiler.ir.tensor import identity_of
from mortise.compiler.kernel.builder import Int, Value, Variable
from mortise.compiler.kernel.emitter import operate
from mortise.compiler.routines.planner import Routine, RoutinePlanner, temporary
from mortise.compiler.routines.work_group import Access, Coordinate, WorkGroup, grid_of, locate
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.symbolic import ceil_div, product

_ENOUGH_LINES = 4096
"""So many lines keep a device busy without groups, which read everything twice."""


_VECTORS = 4
"""Side by side in a scan down a matrix. One alone would take a single cache line from each row."""


def plan_scan(planner: RoutinePlanner, step: Step, form: PrefixScan) -> None:
    shape, axis = step.output.shape, form.axis
    lines = product(replaced(shape, axis))
    later = [n for n in range(axis + 1, len(shape)) if shape[n] != 1]
    shared = 1 < planner.group_size <= estimate(shape[axis]) and estimate(lines) < _ENOUGH_LINES
    totals = temporary(replaced(shape, axis, planner.group_size), step.output.dtype)

    along = max(later, default=None)
    lanes = planner.lanes
    if along is not None and lanes > 1 and estimate(shape[along]) >= 2 * _VECTORS * lanes:
        lanes *= _VECTORS
    routine = partial(
        _RunningTotals,
        axis=axis,
        along=along,
        combine=form.combine,
        lanes=lanes,
        items=product(grid_of(replaced(shape, axis, 1), lanes, along)),
        item_cost=4 * shape[axis] * (lanes // planner.lanes),
        cooperative=shared,
    )
    source, target = step.operands[0], step.output
    planner.launch(step, lambda of: routine(of(source), of(target), of(totals) if shared else None))


@dataclass(frozen=True)
class _RunningTotals(Routine):
    source: Access
    target: Access
    totals: Access | None
    axis: int
    along: int | None
    combine: str
    lanes: int

    def emit(self, group: WorkGroup, item: Value) -> None:
        group = replace(group, lanes=self.lanes)
        k, shape, dtype = group.k, self.source.shape, self.target.element.dtype
        line = locate(group, item, replaced(shape, self.axis, 1), self.along)
        identity = identity_of("maximum" if self.combine == "log_add" else self.combine, dtype)
        start = k.value(identity, dtype, 1 if self.along is None else group.lanes)

        def at(index: Int) -> list[Coordinate]:
            return [*line[: self.axis], index, *line[self.axis + 1 :]]

        def run(total: Variable, source: Access, first: Int, end: Int, *, store: bool) -> None:
            with k.loop(first, end) as index:
                total.value = _combined(self.combine, total.value, source.load(k, *at(index)))
                if store:
                    self.target.store(k, at(index), total.value)

        stretch = k.size(ceil_div(shape[self.axis], group.size))
        first = group.local_id * stretch
        end = k.min(first + stretch, k.size(shape[self.axis]))
        total = k.variable(start)
        if self.totals is not None:
            own = k.variable(start)
            run(own, self.source, first, end, store=False)
            self.totals.store(k, at(group.local_id), own.value)
            group.barrier()
            run(total, self.totals, 0, group.local_id, store=False)
        run(total, self.source, first, end, store=True)


def _combined(combine: str, a: Value, b: Value) -> Value:
    if combine != "log_add":
        return a.call(combine, b)
    larger = a.maximum(b)
    rest = operate("log1p", operate("exp", -abs(a - b)))
    return where(abs(larger) < math.inf, larger + rest, larger)
