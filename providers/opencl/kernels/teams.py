"""Combines the values of a team, which is a part of a work-group, and gives all its members the
result. The order is fixed, so the same inputs always give the same bits."""

import math
from collections.abc import Callable, Sequence

from mortise.compiler.dtypes import U32
from mortise.compiler.kernel.builder import Int, Memory, Value, Variable
from mortise.compiler.kernel.conversions import from_storage, storage_type, to_storage
from mortise.compiler.routines.work_group import unravel
from mortise.providers.opencl.driver.features import SUB_GROUPS
from mortise.providers.opencl.kernels.group import WorkGroupBuilder

_FAN_IN = 16
"""Local memory combines a team in two rounds, of at most this many each for a team of 256."""

Parts = tuple[Value, ...]
"""What one member has: values of one type, which are combined at the same time."""
Merge = Callable[[Parts, Parts], Parts]
"""It has to be commutative."""


class Teams:
    """Divides the work-group. It has to be made before anything uses `local_id`."""

    def __init__(self, k: WorkGroupBuilder, size: int, *, interleaved: bool = False) -> None:
        """A team's members are neighbours, unless the teams are `interleaved`."""
        self._k, self._size, count = k, size, k.group_size // size
        self._apart = count if interleaved else 1
        self._shuffles = size > 1 and self._apart == 1 and k.has(SUB_GROUPS)
        if self._shuffles:
            k.local_id = k.compute("sub_group_place", k.index_type, 1)
        self.number, self.member = unravel(k.local_id, (count, size))
        if interleaved:
            self.member, self.number = unravel(k.local_id, (size, count))
        self._arrays: dict[object, Memory] = {}

    def combine(self, own: Parts, merge: Merge) -> Parts:
        """The whole work-group has to get here."""
        if self._size == 1:
            return own
        if self._shuffles and own[0].dtype.itemsize == U32.itemsize:
            return self._by_shuffles(own, merge)
        # The barrier of each round also ends all reading of the other round's arrays.
        k, leaders = self._k, min(_FAN_IN, 1 << int(math.log2(self._size) / 2))
        self._store(0, own)
        k.barrier()
        with k.below(self.member, leaders):
            count = self._size // leaders
            self._store(1, self._gathered(0, own, merge, k.local_id, count, leaders))
        k.barrier()
        return self._gathered(1, own, merge, k.local_id - self.member * self._apart, leaders, 1)

    def _by_shuffles(self, own: Parts, merge: Merge) -> Parts:
        """The compiler knows the sub-group's width, and removes the branches."""
        k = self._k
        width, totals = k.compute("sub_group_width", k.index_type, 1), list(map(k.variable, own))
        for mask in (1 << n for n in range(self._size.bit_length() - 1)):
            with k.when(width > mask):
                theirs = (
                    x.value.bitcast(U32).call("exchange", mask).bitcast(x.dtype) for x in totals
                )
                _merge_into(totals, tuple(theirs), merge)
        with k.when(width < self._size):
            self._store(0, tuple(total.value for total in totals))
            k.barrier()
            leader = k.local_id - self.member
            for total, part in zip(totals, self._load(0, own, leader), strict=True):
                total.value = part
            with k.loop(width, self._size, width) as member:
                _merge_into(totals, self._load(0, own, leader + member), merge)
            k.barrier()
        return tuple(total.value for total in totals)

    def _gathered(
        self, turn: int, like: Parts, merge: Merge, start: Int, count: int, step: int
    ) -> Parts:
        totals = list(map(self._k.variable, self._load(turn, like, start)))
        if count > 1:
            with self._k.unrolled(count - 1) as number:
                other = self._load(turn, like, start + (number + 1) * (step * self._apart))
                _merge_into(totals, other, merge)
        return tuple(total.value for total in totals)

    def _memories(self, turn: int, like: Parts) -> list[Memory]:
        dtype, lanes = storage_type(like[0].dtype), like[0].lanes
        keys = [(turn, dtype, lanes, number) for number in range(len(like))]
        for key in keys:
            if key not in self._arrays:
                self._arrays[key] = self._k.local(dtype, self._k.group_size * lanes)
        return [self._arrays[key] for key in keys]

    def _store(self, turn: int, parts: Parts) -> None:
        for memory, part in zip(self._memories(turn, parts), parts, strict=True):
            memory.store(self._k.local_id * part.lanes, to_storage(part, part.dtype))

    def _load(self, turn: int, like: Parts, item: Int) -> Parts:
        dtype, lanes = like[0].dtype, like[0].lanes
        loaded = (x.load(item * lanes, lanes) for x in self._memories(turn, like))
        return tuple(from_storage(bits, dtype) for bits in loaded)


def _merge_into(totals: Sequence[Variable], other: Parts, merge: Merge) -> None:
    merged = merge(tuple(total.value for total in totals), other)
    for total, part in zip(totals, merged, strict=True):
        total.value = part
