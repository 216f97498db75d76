"""A model, placed on its providers and ready to run."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mortise.compiler.deferred import state_of
from mortise.compiler.errors import DeviceFault, InvalidArgument
from mortise.compiler.lazy import LazyModule
from mortise.providers import Provider, Tensor, registry
from mortise.runtime.feeds import InputCheck, check_names, check_target
from mortise.runtime.loading.metadata import Metadata
from mortise.runtime.placed import PlacedGraph
from mortise.runtime.recovery import Recovery
from mortise.runtime.repetition import Repetition

if TYPE_CHECKING:
    from mortise.runtime.loading import static_shapes, types
    from mortise.runtime.loading.model import Model
    from mortise.runtime.partitioning import partitioner, placement
    from mortise.runtime.partitioning.placement import Placement
else:
    static_shapes = LazyModule("mortise.runtime.loading.static_shapes")
    types = LazyModule("mortise.runtime.loading.types")
    partitioner = LazyModule("mortise.runtime.partitioning.partitioner")
    placement = LazyModule("mortise.runtime.partitioning.placement")


class Session:
    def __init__(self, model: Model, providers: Sequence[Provider], *, may_fall_back: bool) -> None:
        static_shapes.note_static_shapes(model)
        types.TypeInference(model.opsets, providers).run(model.graph, model.inputs)
        self.providers = providers
        self._metadata = model.metadata
        self.inputs = {n: t for n, t in model.inputs.items() if n not in model.defaults}
        self.overridable = {n: t for n, t in model.inputs.items() if n in model.defaults}
        self.outputs = {
            name: declared if declared.is_known else model.graph.types[name]
            for name, declared in model.outputs.items()
        }
        self.output_types = {name: model.graph.types[name] for name in model.outputs}
        """As computed, which may not be as declared."""
        self._checks = {name: InputCheck(name, known) for name, known in model.inputs.items()}
        self._required = [(name, self._checks[name]) for name in self.inputs]
        self.output_names = model.graph.outputs
        self._numbers = {name: number for number, name in enumerate(model.graph.outputs)}
        plan = partitioner.partition(model.graph, providers, may_fall_back=may_fall_back)
        self._placed = PlacedGraph(plan, providers, model.defaults, may_hand_on=may_fall_back)
        self.first_providers = plan.provider_names()
        """The names of those that had nodes when the model was loaded."""

    def __getstate__(self) -> dict[str, Any]:
        return state_of(self, without=("metadata",))

    @cached_property
    def metadata(self) -> Metadata:
        """A copy, since what the caller does to it must not be stored."""
        return copy.deepcopy(self._metadata)

    @property
    def recovery(self) -> Recovery:
        return self._placed.recovery

    @property
    def may_hand_on(self) -> bool:
        """Whether a provider's failure moves nodes to the next provider, or else is raised."""
        return self._placed.recovery.is_enabled

    @may_hand_on.setter
    def may_hand_on(self, allowed: bool) -> None:
        self._placed.recovery.is_enabled = allowed

    def placement(self) -> Placement:
        absent = {}
        only_fallbacks = self.providers[0].name in registry.FALLBACKS
        if only_fallbacks and (reason := registry.unavailable_reason(registry.SIMD)):
            absent[registry.SIMD] = f"it cannot run here: {reason}"
        return placement.placement_of(self._placed.plan, absent)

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
                and (value.dtype is check.dtype or (value := check.equivalent(value)) is not None)
                and (value.shape == check.last_shape or check.allows(value.shape))
            ):
                return self.run_bound(output_names, feeds, {})
            values.append(value)
        if len(feeds) != len(values):
            return self.run_bound(output_names, feeds, {})
        numbers = self._output_numbers(output_names) if output_names else None
        pipeline = self._placed.pipeline
        try:
            results = pipeline.run(values)
        except DeviceFault:
            if self._placed.pipeline is pipeline:
                raise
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
        overriding = names if names and len(names) > len(self.inputs) else None
        bound = list(map(targets.get, self.output_names)) if targets else ()
        results = self._placed.run(values, bound, overriding)
        return [results[number] for number in numbers]

    def repetition_of(
        self, outputs: Sequence[str], feeds: Mapping[str, Any], targets: Mapping[str, Tensor]
    ) -> Repetition | None:
        """A quicker way to repeat a `run_bound` that has just succeeded with these arguments."""
        if feeds.keys() != self.inputs.keys():
            return None
        return Repetition.of(self._placed.pipeline, self._checks, feeds, targets, outputs)

    def repeat(self, repetition: Repetition, feed: Callable[[str], Any]) -> dict[str, Any] | None:
        return repetition.run(self._placed.pipeline, feed)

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
