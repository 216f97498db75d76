"""One compiled partition, as a run meets it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from mortise.compiler.arrays import DType
from mortise.compiler.deferred import deferring, state_of
from mortise.compiler.errors import Declined, DeviceFault, Unsupported
from mortise.providers import Executable, Provider, Tensor, Weight
from mortise.providers.run_state import Event, RunState, current_run, record_copy
from mortise.runtime.edges import deliver, home_of

if TYPE_CHECKING:
    from mortise.runtime.partitioning.partitioner import PartitionPlan, Piece

FAILURES = (Declined, DeviceFault, Unsupported)
"""What a provider raises when another one may do better."""


def as_declined(error: Exception, provider: Provider | None) -> Exception:
    """What comes out of control flow has been dealt with by its bodies, and stays as it is."""
    return error if provider is None or isinstance(error, Declined) else Declined(error)


@deferring("plan", "piece", "defaults")
class PipelineStep:
    def __init__(
        self,
        plan: PartitionPlan,
        piece: Piece,
        executable: Executable,
        inputs: list[str],
        defaults: Mapping[str, Weight],
    ) -> None:
        self.plan, self.piece, self.executable, self.defaults = plan, piece, executable, defaults
        self.number = 0
        """Its partition's, in the placement."""
        self.successors: dict[object, list[PipelineStep]] = {}
        """For each way in which it has failed, the steps that may take its place."""
        self.provider = provider = piece.provider
        self.home = home_of(provider)
        self.takes_handles = provider is not None and provider.capabilities.preimported_io
        self.inputs, self.outputs = inputs, piece.graph.outputs
        self.finished: set[str] = set()
        """The values that no later step needs."""
        self.resident: dict[str, DType] = {}
        """The outputs that are left in handles, so that a device can use them where they lie."""

    def __getstate__(self) -> dict[str, Any]:
        return state_of(self) | {"successors": {}}

    def run(
        self, values: Mapping[str, Any], targets: Mapping[str, Tensor], *, handles: bool
    ) -> Sequence[Any]:
        """Without `handles`, all values are known to be arrays, and there are no targets.

        Raises `Declined` if its provider fails, but not if an input's device does.
        """
        inputs = [values[name] for name in self.inputs]
        if handles:
            inputs = list(map(deliver, inputs, self.inputs, [self.provider] * len(inputs)))
        try:
            if handles and self.takes_handles:
                places = [targets.get(name) or self._new_place(name) for name in self.outputs]
                return self.executable.run_bound(inputs, places)
            return self.executable.run(inputs)
        except FAILURES as error:
            raise as_declined(error, self.provider) from error.__cause__

    def run_instead_of(self, failed: PipelineStep, given: Mapping[str, Any]) -> Sequence[Any]:
        """Unlike the failed step, it may take constants and defaults as inputs."""
        weights = {**self.defaults, **self.plan.graph.constants}
        values = {n: given[n] if n in given else _read_only(weights[n]) for n in self.inputs}
        run, state = partial(self.run, values, {}, handles=True), current_run.get()
        self.number = failed.number
        return self.observe(state, values, run) if state and state.is_observed else run()

    def _new_place(self, name: str) -> Tensor | None:
        return Tensor(self.resident[name], None, self.provider) if name in self.resident else None

    def observe(
        self, state: RunState, values: Mapping[str, Any], run: Callable[[], Sequence[Any]]
    ) -> Sequence[Any]:
        """Run, and add to the record whatever the provider does not report itself."""
        copies, events = len(state.copies or ()), len(state.events or ())
        start = time.perf_counter_ns()
        results = run()
        duration = time.perf_counter_ns() - start
        provider, graph = self.provider, self.piece.graph
        if provider and state.events is not None and len(state.events) == events:
            nodes = tuple(map(str, graph.nodes))
            state.events.append(Event(provider.name, "partition", nodes, start, duration))
        if provider and not self.takes_handles:
            crossing = [*(values[name] for name in self.inputs), *results]
            for name, value in zip(self.inputs + self.outputs, crossing, strict=True):
                if reason := provider.copy_reason(graph.types[name]):
                    record_copy(name, _nbytes(value), reason)
        if made := state.copies:
            made[copies:] = [replace(copy, partition=self.number) for copy in made[copies:]]
        return results


def _read_only(weight: Weight) -> Any:
    array = weight.array()
    array.flags.writeable = False
    return array


def _nbytes(value: Any) -> int:
    return sum(map(_nbytes, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)
