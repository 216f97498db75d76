"""Coordinate descent on a small quadratic form, with one row's problem in each lane."""

from dataclasses import dataclass
from functools import partial

from mortise.compiler.dtypes import F32
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.procedures import PairwiseCoupling
from mortise.compiler.kernel.builder import KernelBuilder, Value
from mortise.compiler.routines.planner import Routine, RoutinePlanner
from mortise.compiler.routines.work_group import Access, Span, WorkGroup
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.symbolic import ceil_div

_TOLERANCE, _MOST_ROUNDS = 0.005, 100
_USUAL_ROUNDS = 4


def plan_coupling(planner: RoutinePlanner, step: Step, form: PairwiseCoupling) -> None:
    matrices = planner.copy(step.operands[0])
    classes, rows = step.output.shape
    items, cost = ceil_div(rows, planner.lanes), 8 * classes * classes * _USUAL_ROUNDS
    routine = partial(_Descent, items=items, item_cost=cost, cooperative=False)
    planner.launch(step, lambda of: routine(of(matrices), of(step.output)))


@dataclass(frozen=True)
class _Descent(Routine):
    matrices: Access
    target: Access

    def emit(self, group: WorkGroup, item: Value) -> None:
        k, p = group.k, self.target
        classes, rows = k.size(p.shape[0]), group.span(item, k.size(p.shape[1]))
        share = 1 / k.value(classes).cast(F32)
        with k.loop(0, classes) as n:
            p.store(k, (n, rows), share)
        with k.loop(0, _MOST_ROUNDS):
            form, least, most, total = (
                k.variable(k.value(x, F32, rows.lanes)) for x in (0, float("inf"), -float("inf"), 1)
            )
            with k.loop(0, classes) as n:
                slope = self._slope(k, n, rows)
                form.value += slope * p.load(k, n, rows)
                least.value, most.value = least.value.minimum(slope), most.value.maximum(slope)
            error = (most.value - form.value).maximum(form.value - least.value)
            moves = error >= share * _TOLERANCE
            k.leave_if(~(moves if rows.mask is None else moves & rows.mask).reduce_lanes("or"))
            # Within a round, p adds up to `total`. One division at its end brings that back to 1.
            with k.loop(0, classes) as n:
                slope, curvature = self._slope(k, n, rows), self.matrices.load(k, n, n, rows)
                step = where(moves, (form.value / total.value - slope) / curvature, 0)
                p.store(k, (n, rows), p.load(k, n, rows) + step)
                form.value += step * (step * curvature + 2 * slope)
                total.value += step
            with k.loop(0, classes) as n:
                p.store(k, (n, rows), p.load(k, n, rows) / total.value)

    def _slope(self, k: KernelBuilder, n: Value, rows: Span) -> Value:
        """The n-th element of `Q @ p`."""
        total = k.variable(k.value(0, F32, rows.lanes))
        with k.loop(0, k.size(self.target.shape[0])) as other:
            total.value += self.matrices.load(k, n, other, rows) * self.target.load(k, other, rows)
        return total.value
