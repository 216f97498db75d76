"""Times several runs against each other, on a machine whose speed wanders."""

import time
from collections.abc import Callable, Sequence

from mortise.cli.shared.display import progress

TURN_SECONDS = 0.1
"""Short, so that a slow spell of the machine falls on every contender alike."""

PAUSE_SECONDS = 0.05
"""Idle workers spin for a while, and would take cores from the next contender."""

Turn = Callable[[], list[float]]


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def take_turn(call: Callable[[], object]) -> list[float]:
    """The seconds of each call in one turn. The first wakes workers and caches, and counts only
    if it is so long that this makes no difference."""
    if (first := timed(call)) > TURN_SECONDS:
        return [first]
    end = time.perf_counter() + TURN_SECONDS
    times = [timed(call)]
    while time.perf_counter() < end:
        times.append(timed(call))
    return times


def alternate(contenders: Sequence[Turn], turns: int) -> list[list[float]]:
    """Every time that each contender took, over that many turns each."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in progress(range(turns), "taking turns", turns):
        for contender, own in zip(contenders, times, strict=True):
            time.sleep(PAUSE_SECONDS)
            own += contender()
    return times
