"""Loads and stores at a short stride, as a few masked vectors and shuffles.

That is several times faster than a gather or a scatter. The masks leave the elements in between
untouched, since they may lie outside the tensor, or belong to another thread.
"""

from collections.abc import Iterator
from typing import TypeGuard

from mortise.compiler.dtypes import BOOL
from mortise.compiler.kernel.builder import Memory, Value

_LONGEST_STRIDE = 8


def is_short(stride: object, memory: Memory, lanes: int) -> TypeGuard[int]:
    if not isinstance(stride, int) or not memory.kernel.has_masked_access(memory.dtype):
        return False
    return 0 < abs(stride) <= min(_LONGEST_STRIDE, lanes // 2)


def _vectors(
    first: Memory, stride: int, lanes: int, mask: Value | None
) -> Iterator[tuple[int, dict[int, int], Value]]:
    """For each vector of memory: its offset, the lane of each wanted element, and its mask."""
    lowest = min(stride * (lanes - 1), 0)
    for start in range(lowest, lowest + abs(stride) * lanes, lanes):
        owners = {n * stride - start: n for n in range(lanes) if 0 <= n * stride - start < lanes}
        wanted = Value(first.kernel, BOOL, lanes, tuple(n in owners for n in range(lanes)))
        if mask is not None:
            wanted &= mask.shuffle([owners.get(n, 0) for n in range(lanes)])
        yield start, owners, wanted


def load(first: Memory, stride: int, lanes: int, mask: Value | None) -> Value:
    result = first.kernel.value(0, first.dtype, lanes)
    for start, owners, wanted in _vectors(first, stride, lanes, mask):
        places = {lane: lanes + place for place, lane in owners.items()}
        picks = [places.get(lane, lane) for lane in range(lanes)]
        result = result.shuffle(picks, first.load(start, lanes, wanted))
    return result


def store(first: Memory, stride: int, value: Value, mask: Value | None) -> None:
    for start, owners, wanted in _vectors(first, stride, value.lanes, mask):
        first.store(start, value.shuffle([owners.get(n, 0) for n in range(value.lanes)]), wanted)
