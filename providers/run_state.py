"""The state of one call of a session, which providers find through `current_run`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from mortise.compiler.errors import Fail

if TYPE_CHECKING:
    from mortise.providers.tensors import Tensor


@dataclass(frozen=True)
class Copy:
    """A value that a run copied on its way into or out of a partition."""

    value: str
    nbytes: int
    reason: str
    partition: int | None = None
    """Its number in the placement; None for a copy from or to the caller's own memory."""


@dataclass(frozen=True)
class Event:
    """One kernel of a profiled run."""

    provider: str
    kernel: str
    nodes: tuple[str, ...]
    """The ONNX nodes that were fused into it."""
    start_ns: int
    """On the clock of `time.perf_counter_ns`."""
    duration_ns: int
    flops: int = 0
    nbytes: int = 0
    """Of the tensors that it reads and writes, each counted once."""
    launch: str = ""
    """Its number and kernel. With `MORTISE_DUMP`, this is the path of its files within the dump."""


@dataclass(slots=True)
class RunState:
    copies: list[Copy] | None = None
    """If present, the run's copies are being counted."""
    cancelled: Callable[[], bool] | None = None
    working_memory: Mapping[str, Tensor] | None = None
    """The caller's, by provider."""
    memory_needs: dict[str, int] | None = None
    """If present, each provider notes here the most working memory that it used."""
    events: list[Event] | None = None
    """If present, the run is being profiled."""
    shrinks_arenas: bool = False
    """Whether working memory is given back after use."""

    @property
    def is_observed(self) -> bool:
        return self.copies is not None or self.events is not None


current_run: ContextVar[RunState | None] = ContextVar("current_run", default=None)


class AmendedRun:
    """Within the block, runs have this state, and otherwise that of any enclosing block."""

    def __init__(self, **changes: Any) -> None:
        outer = current_run.get()
        self._state = RunState(**changes) if outer is None else replace(outer, **changes)

    def __enter__(self) -> None:
        self._token = current_run.set(self._state)

    def __exit__(self, *exception: object) -> None:
        current_run.reset(self._token)


def raise_if_cancelled() -> None:
    """Call this now and then during a long run, so that `RunOptions.terminate` can end it."""
    run = current_run.get()
    if run is not None and run.cancelled is not None and run.cancelled():
        raise Fail("the run was ended by RunOptions.terminate")


def record_copy(value: object, nbytes: int, reason: str) -> None:
    run = current_run.get()
    if run is not None and run.copies is not None and nbytes:
        run.copies.append(Copy(str(value), nbytes, reason))
