"""Times several runs against each other, on a machine whose speed varies."""

import time
from collections.abc import Callable, Sequence

from mortise.cli.shared.display import progress

TURN_SECONDS = 0.1
"""Turns are short, so that a slow period of the machine affects all contenders equally."""

PAUSE_SECONDS = 0.05
"""Idle workers spin for a while, and would take cores from the next contender."""

Turn = Callable[[], list[float]]


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def take_turn(call: Callable[[], object]) -> list[float]:
    """Time calls for one turn. The first call wakes the workers and warms the caches, so it is
    dropped unless it takes longer than the whole turn."""
    if (first := timed(call)) > TURN_SECONDS:
        return [first]
    end = time.perf_counter() + TURN_SECONDS
    times = [timed(call)]
    while time.perf_counter() < end:
        times.append(timed(call))
    return times


def alternate(contenders: Sequence[Turn], turns: int) -> list[list[float]]:
    """Give the contenders their turns in rotation, and return all the times of each."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in progress(range(turns), "timing", turns):
        for contender, own in zip(contenders, times, strict=True):
            time.sleep(PAUSE_SECONDS)
            own += contender()
    return times
