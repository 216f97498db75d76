"""Runs the compiler's portable routines: a team is a work-group, or a single work-item."""

from dataclasses import dataclass
from functools import partial

from mortise.compiler.routines import Routine, WorkGroup
from mortise.compiler.sizes.symbolic import Size, ceil_div
from mortise.providers.opencl.kernels.group import WorkGroupBuilder


@dataclass(frozen=True)
class RoutineGrid:
    routine: Routine
    group_size: int

    @property
    def _per_group(self) -> int:
        return 1 if self.routine.cooperative else self.group_size

    @property
    def groups(self) -> Size:
        return ceil_div(self.routine.items, self._per_group)

    @property
    def group_cost(self) -> Size:
        return self.routine.item_cost * self._per_group

    def emit(self, k: WorkGroupBuilder) -> None:
        if self.routine.cooperative:
            barrier = partial(k.barrier, and_global=True)
            self.routine.emit(WorkGroup(k, 1, self.group_size, k.local_id, barrier), k.group_id)
            return
        item = k.group_id * self.group_size + k.local_id
        with k.below(item, k.size(self.routine.items)):
            self.routine.emit(WorkGroup(k), item)
