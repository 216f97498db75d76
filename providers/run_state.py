"""What belongs to one call of a session, wherever in the providers it has got to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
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


@dataclass(slots=True)
class RunState:
    copies: list[Copy] = field(default_factory=list)
    cancelled: Callable[[], bool] | None = None
    working_memory: Mapping[str, Tensor] | None = None
    """The caller's, by provider."""
    memory_needs: dict[str, int] | None = None
    """If present, each provider notes here the most working memory that it used."""
    events: list[Event] | None = None
    """If present, the run is being profiled."""


current_run: ContextVar[RunState | None] = ContextVar("current_run", default=None)


@contextmanager
def amended_run(**changes: Any) -> Iterator[None]:
    """Within the block, runs have this state, and otherwise that of any enclosing block."""
    token = current_run.set(replace(current_run.get() or RunState(), **changes))
    try:
        yield
    finally:
        current_run.reset(token)


def raise_if_cancelled() -> None:
    """Call this now and then during a long run, so that `RunOptions.terminate` can end it."""
    run = current_run.get()
    if run is not None and run.cancelled is not None and run.cancelled():
        raise Fail("the run was ended by RunOptions.terminate")


def record_copy(value: object, nbytes: int, reason: str) -> None:
    run = current_run.get()
    if run is not None and nbytes:
        run.copies.append(Copy(str(value), nbytes, reason))
