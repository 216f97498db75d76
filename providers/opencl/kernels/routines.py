"""Runs the compiler's portable routines: each item is a work-group, or a single work-item."""

from dataclasses import dataclass
from functools import partial

from mortise.compiler.routines import Routine, WorkGroup
from mortise.compiler.sizes.symbolic import Size, ceil_div
from mortise.providers.opencl.kernels.configs import TeamConfig
from mortise.providers.opencl.kernels.group import OpenCLKernel, WorkGroupBuilder


@dataclass(frozen=True)
class RoutineGrid(OpenCLKernel):
    routine: Routine
    config: TeamConfig

    @property
    def _per_group(self) -> int:
        return 1 if self.routine.cooperative else self.config.group

    @property
    def grid(self) -> list[Size]:
        return [ceil_div(self.routine.items, self._per_group)]

    @property
    def group_cost(self) -> Size:
        return self.routine.item_cost * self._per_group

    def emit(self, k: WorkGroupBuilder) -> None:
        if self.routine.cooperative:
            barrier = partial(k.barrier, and_global=True)
            self.routine.emit(WorkGroup(k, 1, self.config.group, k.local_id, barrier), k.group_id)
            return
        item = k.group_id * self.config.group + k.local_id
        with k.below(item, k.size(self.routine.items)):
            self.routine.emit(WorkGroup(k), item)
