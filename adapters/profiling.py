"""A session's profile, in onnxruntime's form of the Chrome trace."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mortise.compiler.errors import Fail
from mortise.compiler.lazy import LazyModule
from mortise.providers.run_state import AmendedRun, Event, current_run

if TYPE_CHECKING:
    import json
else:
    json = LazyModule("json")

_MOST_EVENTS = 1_000_000
"""A server that is left profiling must not fill its memory."""


class Profile:
    def __init__(self, prefix: str) -> None:
        self.start_time_ns = time.time_ns()
        self._path = Path(f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json")
        self._origin = time.perf_counter_ns()
        self._entries: list[dict[str, Any]] = []

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        """Note the time that the block takes, and the kernels that run in it."""
        events: list[Event] = []
        outer, start = current_run.get(), time.perf_counter_ns()
        with AmendedRun(events=events):
            yield
        end = time.perf_counter_ns()
        if outer is not None and outer.events is not None:
            outer.events += events
        if len(self._entries) < _MOST_EVENTS:
            self._entries += map(self._kernel, events)
            self._entries.append(self._entry("Session", name, start, end - start, {}))

    def write(self) -> str:
        try:
            self._path.write_text("[\n" + ",\n".join(map(json.dumps, self._entries)) + "\n]\n")
        except OSError as error:
            raise Fail(f"cannot write the profile {str(self._path)!r}: {error.strerror}") from None
        return str(self._path)

    def _kernel(self, event: Event) -> dict[str, Any]:
        operators = [node.partition(" ")[0] for node in event.nodes] or [event.kernel]
        last = event.nodes[-1].partition(" ")[2][1:-1] if event.nodes else event.kernel
        details = {
            "op_name": "+".join(dict.fromkeys(operators)),
            "provider": event.provider,
            "kernel": event.kernel,
            "nodes": event.nodes,
            "flops": event.flops,
            "bytes": event.nbytes,
        }
        return self._entry(
            "Node", f"{last}_kernel_time", event.start_ns, event.duration_ns, details
        )

    def _entry(
        self, category: str, name: str, start: int, duration: int, details: dict[str, Any]
    ) -> dict[str, Any]:
        return {
            "cat": category,
            "pid": os.getpid(),
            "tid": threading.get_native_id(),
            "dur": round(duration / 1000),
            "ts": round((start - self._origin) / 1000),
            "ph": "X",
            "name": name,
            "args": details,
        }
