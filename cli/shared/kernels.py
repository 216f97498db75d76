"""Times a session's kernels."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import mortise
from mortise.cli.shared.display import progress
from mortise.cli.shared.timing import timed
from mortise.compiler.dtypes import Array
from mortise.providers.run_state import Event

Key = tuple[str, str, str, tuple[str, ...]]


@dataclass(frozen=True)
class KernelTiming:
    """The totals of one launch over one run. In the body of a loop, it is called many times."""

    provider: str
    kernel: str
    launch: str
    nodes: tuple[str, ...]
    calls: int
    seconds: float
    flops: int
    nbytes: int


def time_kernels(
    session: mortise.InferenceSession, feeds: Mapping[str, Array], runs: int
) -> list[KernelTiming]:
    """In running order, each with its median time. The session should have run once already."""
    times: dict[Key, list[int]] = defaultdict(list)
    latest: dict[Key, list[Event]] = {}
    for _ in progress(range(runs), "timing the kernels", runs):
        with mortise.record(kernels=True) as recording:
            session.run(None, feeds)
        latest = defaultdict(list)
        for event in recording.events:
            latest[event.provider, event.kernel, event.launch, event.nodes].append(event)
        for key, events in latest.items():
            times[key].append(sum(event.duration_ns for event in events))
    return [
        KernelTiming(
            *key,
            calls=len(events),
            seconds=statistics.median(times[key]) / 1e9,
            flops=sum(event.flops for event in events),
            nbytes=sum(event.nbytes for event in events),
        )
        for key, events in latest.items()
    ]


def seconds_outside(
    kernels: Sequence[KernelTiming],
    session: mortise.InferenceSession,
    feeds: Mapping[str, Array],
    runs: int,
) -> float:
    """What a run takes beyond its kernels: checks, sizes, copies, launches and control flow."""
    whole = statistics.median(timed(partial(session.run, None, feeds)) for _ in range(runs))
    return max(whole - sum(kernel.seconds for kernel in kernels), 0)
