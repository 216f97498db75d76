"""Runs the compiler's portable routines. Each thread is a work-group of one, with vector lanes."""

from dataclasses import dataclass

from mortise.compiler.routines import Routine, WorkGroup
from mortise.compiler.sizes.symbolic import Size
from mortise.providers.simd.kernels.task import TaskBuilder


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
