"""One compiled partition, as a run meets it."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mortise.compiler.dtypes import DType
from mortise.compiler.errors import DeviceFault
from mortise.providers import Executable, Tensor
from mortise.providers.run_state import Event, RunState, record_copy
from mortise.runtime.edges import deliver, home_of
from mortise.runtime.partitioning.partitioner import Piece


def give_up(piece: Piece, fault: DeviceFault) -> None:
    """Keep the piece's provider from being offered its nodes again."""
    if piece.provider is not None:
        for node in piece.graph.all_nodes():
            piece.provider.given_up[node.outputs] = f"its device failed: {fault}"


class Step:
    def __init__(
        self, number: int, piece: Piece, executable: Executable, inputs: list[str]
    ) -> None:
        self.number, self.piece, self.executable = number, piece, executable
        self.provider = provider = piece.provider
        self.home = home_of(provider)
        self.takes_handles = provider is not None and provider.capabilities.preimported_io
        self.inputs, self.outputs = inputs, piece.graph.outputs
        self.finished: set[str] = set()
        """The values that no later step needs."""
        self.resident: dict[str, DType] = {}
        """The outputs that are left in handles, so that a device can use them where they lie."""

    def run(
        self, values: Mapping[str, Any], targets: Mapping[str, Tensor], *, handles: bool
    ) -> Sequence[Any]:
        """Without `handles`, all values are known to be arrays, and there are no targets."""
        inputs = [values[name] for name in self.inputs]
        try:
            if handles:
                inputs = list(map(deliver, inputs, self.inputs, [self.provider] * len(inputs)))
                if self.takes_handles:
                    places = [targets.get(name) or self._new_place(name) for name in self.outputs]
                    return self.executable.run_bound(inputs, places)
            return self.executable.run(inputs)
        except DeviceFault as fault:
            give_up(self.piece, fault)
            raise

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


def _nbytes(value: Any) -> int:
    return sum(map(_nbytes, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)
