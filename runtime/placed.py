"""A graph with its plan and its pipelines, which are compiled again whenever nodes move."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mortise.compiler.deferred import deferring
from mortise.compiler.errors import DeviceFault
from mortise.compiler.lazy import LazyModule
from mortise.providers import Provider, Tensor, Weight
from mortise.runtime.overlaps import overlapping_inputs
from mortise.runtime.pipeline import Pipeline
from mortise.runtime.recovery import Recovery

if TYPE_CHECKING:
    from mortise.runtime import execution
    from mortise.runtime.partitioning.partitioner import PartitionPlan
else:
    execution = LazyModule("mortise.runtime.execution")

_MOST_OVERRIDE_SETS = 8


@deferring("plan", "_defaults")
class PlacedGraph:
    def __init__(
        self,
        plan: PartitionPlan,
        providers: Sequence[Provider],
        defaults: Mapping[str, Weight],
        *,
        may_hand_on: bool,
    ) -> None:
        self.plan, self._defaults = plan, defaults
        self.recovery = Recovery(providers)
        self.recovery.on_move(self._compile)
        self._output_count = len(plan.graph.outputs)
        self.recovery.is_enabled = may_hand_on
        self._compile()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.recovery.on_move(self._compile)

    def _compile(self) -> None:
        pipeline = execution.compile_plan(self.plan, self._defaults, self.recovery)
        self._with_overrides: dict[tuple[str, ...], Pipeline] = {}
        self.pipeline = pipeline
        """For the inputs that have no default."""

    def run(
        self,
        values: Sequence[Any],
        targets: Sequence[Tensor | None] = (),
        names: tuple[str, ...] | None = None,
    ) -> Sequence[Any]:
        """`names` lists the inputs if some of them override defaults.

        A run whose values were lost with a device starts again, unless it writes to its inputs.
        """
        while True:
            usual = self.pipeline
            try:
                pipeline = usual if names is None else self._overriding(names)
                if targets or Tensor in map(type, values):
                    places = targets or [None] * self._output_count
                    return pipeline.run_bound(values, places)
                return pipeline.run(values)
            except DeviceFault:
                if self.pipeline is usual or _overlap(values, targets):
                    raise

    def _overriding(self, names: tuple[str, ...]) -> Pipeline:
        known = self._with_overrides  # If nodes move meanwhile, this one is dropped.
        pipeline = known.get(names)
        if pipeline is None:
            defaults = {name: w for name, w in self._defaults.items() if name not in names}
            pipeline = known[names] = execution.compile_plan(self.plan, defaults, self.recovery)
            for oldest in list(known)[:-_MOST_OVERRIDE_SETS]:
                known.pop(oldest, None)
        return pipeline


def _overlap(values: Sequence[Any], targets: Sequence[Tensor | None]) -> bool:
    bound = {str(number): x for number, x in enumerate(targets) if x is not None}
    return bool(overlapping_inputs({str(number): x for number, x in enumerate(values)}, bound))
