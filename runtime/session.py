"""A model, placed on its providers and ready to run."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mortise.compiler.errors import DeviceFault, InvalidArgument
from mortise.providers import Provider, Tensor
from mortise.runtime.execution import Pipeline, compile_plan
from mortise.runtime.feeds import InputCheck, check_names, check_target
from mortise.runtime.loading.model import Model
from mortise.runtime.loading.types import TypeInference
from mortise.runtime.partitioning.partitioner import Plan, partition
from mortise.runtime.partitioning.placement import Placement, placement_of
from mortise.runtime.selection import ProviderWarning

_MOST_OVERRIDE_SETS = 8


@dataclass(slots=True)
class _Arrangement:
    """All that a device's fault replaces, so that other threads see the old or the new."""

    plan: Plan
    given_up: int
    """How many nodes the providers had given up when the plan was made."""
    pipeline: Pipeline
    with_overrides: dict[tuple[str, ...], Pipeline] = field(default_factory=dict)


class Session:
    def __init__(self, model: Model, providers: Sequence[Provider], *, may_fall_back: bool) -> None:
        TypeInference(model.opsets, providers).run(model.graph, model.inputs)
        self.providers = providers
        self.metadata = model.metadata
        self.inputs = {n: t for n, t in model.inputs.items() if n not in model.defaults}
        self.overridable = {n: t for n, t in model.inputs.items() if n in model.defaults}
        self.outputs = {
            name: declared if declared.is_known else model.graph.types[name]
            for name, declared in model.outputs.items()
        }
        self.output_types = {name: model.graph.types[name] for name in model.outputs}
        """As computed, which may not be as declared."""
        self.may_hand_on = self._may_fall_back = may_fall_back
        """Whether a device's fault moves its nodes to the next provider, or else is raised."""
        self._defaults = model.defaults
        self._checks = {name: InputCheck(name, known) for name, known in model.inputs.items()}
        self._required = [(name, self._checks[name]) for name in self.inputs]
        self.output_names = model.graph.outputs
        self._numbers = {name: number for number, name in enumerate(model.graph.outputs)}
        self._now = self._arrange(partition(model.graph, providers, may_fall_back=may_fall_back), 0)

    def placement(self) -> Placement:
        return placement_of(self._now.plan)

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        """The shortest way, for arrays that are just what the model wants."""
        values = []
        for name, check in self._required:
            try:
                value = feeds[name]
            except (LookupError, TypeError):
                value = None
            if not (
                type(value) is np.ndarray
                and value.dtype is check.dtype
                and (value.shape == check.last_shape or check.allows(value.shape))
            ):
                return self.run_bound(output_names, feeds, {})
            values.append(value)
        if len(feeds) != len(values):
            return self.run_bound(output_names, feeds, {})
        numbers = self._output_numbers(output_names) if output_names else None
        now = self._now
        try:
            results = now.pipeline.run(values)
        except DeviceFault as fault:
            self._recover(now, fault)
            return self.run(output_names, feeds)
        return list(results) if numbers is None else [results[number] for number in numbers]

    def run_bound(
        self,
        output_names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        targets: Mapping[str, Tensor],
    ) -> list[Any]:
        """Feeds may be handles too. An output with a target is written there, and comes as it."""
        numbers = self._output_numbers(output_names or self.output_names)
        names = None
        if type(feeds) is not dict or feeds.keys() != self.inputs.keys():
            check_names(feeds, self.inputs, self._checks)
            names = tuple(name for name in self._checks if name in feeds or name in self.inputs)
        values = [self._checks[name](feeds.get(name)) for name in names or self.inputs]
        for name, target in targets.items():
            check_target(name, target, self.output_types[name])
        while True:
            now = self._now
            try:
                pipeline = self._pipeline(now, names)
                if targets or Tensor in map(type, values):
                    results = pipeline.run_bound(values, list(map(targets.get, self.output_names)))
                else:
                    results = pipeline.run(values)
                return [results[number] for number in numbers]
            except DeviceFault as fault:
                self._recover(now, fault)

    def _output_numbers(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise InvalidArgument(f"output names come as a list: [{names!r}]")
        try:
            return [self._numbers[name] for name in names]
        except KeyError as error:
            known = list(self.outputs)
            raise InvalidArgument(
                f"the model has no output {error}; its outputs: {known}"
            ) from None

    def _pipeline(self, now: _Arrangement, names: tuple[str, ...] | None) -> Pipeline:
        """The one that takes these inputs, of which some may override initializers."""
        if names is None or len(names) == len(self.inputs):
            return now.pipeline
        pipeline = now.with_overrides.get(names)
        if pipeline is None:
            defaults = {name: w for name, w in self._defaults.items() if name not in names}
            pipeline = compile_plan(now.plan, defaults)
            kept = list(now.with_overrides.items())[1 - _MOST_OVERRIDE_SETS :]
            now.with_overrides = dict([*kept, (names, pipeline)])
        return pipeline

    def _arrange(self, plan: Plan, given_up: int) -> _Arrangement:
        try:
            return _Arrangement(plan, given_up, compile_plan(plan, self._defaults))
        except DeviceFault as fault:
            return self._hand_on(plan, given_up, fault)

    def _recover(self, failed: _Arrangement, fault: DeviceFault) -> None:
        if self._now is failed:  # Or else another thread has met the fault too, and was first.
            self._now = self._hand_on(failed.plan, failed.given_up, fault)

    def _hand_on(self, plan: Plan, given_up_before: int, fault: DeviceFault) -> _Arrangement:
        given_up = sum(len(provider.given_up) for provider in self.providers)
        if not self.may_hand_on or given_up == given_up_before:
            raise fault
        message = f"a device failed, and its nodes go to the next provider: {fault}"
        warnings.warn(message, ProviderWarning, stacklevel=2)
        second = partition(plan.graph, self.providers, may_fall_back=self._may_fall_back)
        return self._arrange(replace(second, folded=plan.folded), given_up)
