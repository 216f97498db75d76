"""Gaussian elimination with partial pivoting, in a copy. A work-group shares the rows."""

from dataclasses import dataclass
from functools import partial

from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.procedures import Determinant
from mortise.compiler.kernel.builder import KernelBuilder, Value
from mortise.compiler.routines.planner import Routine, RoutinePlanner
from mortise.compiler.routines.work_group import Access, WorkGroup
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.symbolic import ceil_div


def plan_determinant(planner: RoutinePlanner, step: Step, form: Determinant) -> None:
    matrices = planner.copy(step.operands[0])

    count, order, _ = matrices.shape
    cost = 3 * order * order * ceil_div(order, planner.lanes)
    routine = partial(_Elimination, items=count, item_cost=cost)
    planner.launch(step, lambda of: routine(of(matrices), of(step.output)))


@dataclass(frozen=True)
class _Elimination(Routine):
    matrices: Access
    target: Access

    def emit(self, group: WorkGroup, item: Value) -> None:
        k, matrix = group.k, self.matrices
        order = k.size(matrix.shape[1])
        determinant = k.variable(k.value(1, matrix.element.dtype))
        with k.loop(0, order) as done:
            row = self._pivot_row(k, item, done)
            pivot = matrix.load(k, item, row, done)
            determinant.value *= where(row.equals(done), pivot, -pivot)
            group.barrier()
            with group.distribute(order - done) as offset:
                upper, lower = (matrix.load(k, item, n, done + offset) for n in (done, row))
                matrix.store(k, (item, row, done + offset), upper)
                matrix.store(k, (item, done, done + offset), lower)
            group.barrier()
            rest = done + 1
            with group.distribute_spans(order - rest, order - rest) as (below, span):
                at = item, rest + below, span.moved(rest)
                factor = where(pivot.equals(0), 0, matrix.load(k, *at[:2], done) / pivot)
                above = matrix.load(k, item, done, at[2])
                matrix.store(k, at, matrix.load(k, *at) - above * factor)
            group.barrier()
        with group.distribute(1):
            self.target.store(k, (item,), determinant.value)

    def _pivot_row(self, k: KernelBuilder, item: Value, column: Value) -> Value:
        """Of the largest element on or below the diagonal. Every member finds it for itself."""
        best, largest = k.variable(column), k.variable(k.value(-1, self.matrices.element.dtype))
        with k.loop(column, k.size(self.matrices.shape[1])) as row:
            size = abs(self.matrices.load(k, item, row, column))
            better = (size > largest.value) | size.is_nan()
            best.value = where(better, row, best.value)
            largest.value = where(better, size, largest.value)
        return best.value
