"""Runs the compiler's portable routines: each thread is a team of one, with vector lanes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mortise.compiler.routines import Routine, RoutinePlanner, WorkGroup
from mortise.compiler.schedule.layout import Binding
from mortise.compiler.sizes.symbolic import Size
from mortise.providers.simd.kernels.task import TaskBuilder
from mortise.providers.simd.planning.plan import SimdPlan


@dataclass(frozen=True)
class RoutineTasks:
    routine: Routine

    @property
    def units(self) -> Size:
        return self.routine.items

    @property
    def unit_cost(self) -> Size:
        return self.routine.item_cost

    def emit(self, k: TaskBuilder) -> None:
        with k.loop(k.first, k.last) as item:
            self.routine.emit(WorkGroup(k, k.lanes), item)


def routine_planner(plan: SimdPlan) -> RoutinePlanner:
    def launch(describe: Callable[[Binding], Routine], origins: Sequence[str]) -> None:
        plan.launch(lambda bind: RoutineTasks(describe(bind)), origins)

    return RoutinePlanner(plan.target.lanes, 1, plan.compute, launch)
