"""Lists the true places of a vector. In a group, each member first counts those of its stretch."""

from dataclasses import dataclass
from functools import partial

from mortise.compiler.dtypes import I64
from mortise.compiler.ir.procedures import TruePositions
from mortise.compiler.kernel.builder import Value
from mortise.compiler.routines.planner import Routine, RoutinePlanner, temporary
from mortise.compiler.routines.work_group import Access, WorkGroup
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.symbolic import ceil_div


def plan_true_positions(planner: RoutinePlanner, step: Step, form: TruePositions) -> None:
    flags, counts = planner.stored(step.operands[0]), temporary([planner.group_size], I64)
    routine = partial(_Compaction, items=1, item_cost=2 * step.operands[0].output.size)
    planner.launch(step, lambda of: routine(of(flags), of(counts), of(step.output)))


@dataclass(frozen=True)
class _Compaction(Routine):
    flags: Access
    counts: Access
    target: Access

    def emit(self, group: WorkGroup, item: Value) -> None:
        # Positions have to be in range even if the caller changes the flags during the run.
        with group.distribute_spans(1, group.k.size(self.target.shape[0])) as (_, span):
            self.target.store(group.k, [span], 0)
        (self._emit_alone if group.size == 1 else self._emit_shared)(group)

    def _emit_alone(self, group: WorkGroup) -> None:
        """A false place is written too, and then overwritten, which spares a branch."""
        k, length = group.k, group.k.size(self.flags.shape[0])
        found = k.variable(0)
        with group.distribute_spans(1, length) as (_, span):
            with k.when(self.flags.load(k, span).reduce_lanes("or")):
                with k.loop(span.first, k.min(span.first + span.lanes, length)) as place:
                    k.leave_if(found.value >= k.size(self.target.shape[0]))
                    self.target.store(k, [found.value], place.cast(I64))
                    found.value += self.flags.load(k, place).cast(k.index_type)

    def _emit_shared(self, group: WorkGroup) -> None:
        k, length = group.k, self.flags.shape[0]
        first = group.local_id * k.size(stretch := ceil_div(length, group.size))
        end = k.min(first + k.size(stretch), k.size(length))
        own, before = k.variable(k.value(0, I64)), k.variable(0)
        with k.loop(first, end) as place:
            own.value += self.flags.load(k, place).cast(I64)
        self.counts.store(k, [group.local_id], own.value)
        group.barrier()
        with k.loop(0, group.local_id) as member:
            before.value += self.counts.load(k, member).cast(k.index_type)
        with k.loop(first, end) as place:
            with k.when(self.flags.load(k, place) & (before.value < k.size(self.target.shape[0]))):
                self.target.store(k, [before.value], place.cast(I64))
                before.value += 1
