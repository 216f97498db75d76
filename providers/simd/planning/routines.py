"""Runs the compiler's portable routines: each thread is a team of one, with vector lanes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mortise.compiler.routines import Machine, Routine, Team
from mortise.compiler.schedule.layout import Binding
from mortise.compiler.sizes.formula import Size
from mortise.providers.simd.kernels.task import Task
from mortise.providers.simd.planning.plan import Plan


@dataclass(frozen=True)
class Items:
    routine: Routine

    @property
    def units(self) -> Size:
        return self.routine.items

    @property
    def unit_cost(self) -> Size:
        return self.routine.item_cost

    def emit(self, k: Task) -> None:
        with k.loop(k.first, k.last) as item:
            self.routine.emit(Team(k, k.lanes), item)


def machine_of(plan: Plan) -> Machine:
    def launch(describe: Callable[[Binding], Routine], origins: Sequence[str]) -> None:
        plan.launch(lambda bind: Items(describe(bind)), origins)

    return Machine(plan.target.lanes, 1, plan.compute, launch)
