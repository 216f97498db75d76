"""Prefetches what a kernel will need next, while its micro-kernels multiply.

Epilogues and packing touch memory in bursts, which hardware prefetchers do not anticipate. A burst
of prefetches would stall too, so the lines are queued, and a micro-kernel takes one in each step.
"""

import math
from collections.abc import Sequence

from mortise.compiler.dtypes import I64, U8
from mortise.compiler.ir.scalar import Expr, Read, walk
from mortise.compiler.kernel.builder import Int, Memory
from mortise.compiler.kernel.conversions import storage_type
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.sizes.indexing import stride_along
from mortise.compiler.sizes.symbolic import Index, Size, has_lookups
from mortise.providers.simd.kernels.task import TaskBuilder
from mortise.providers.simd.microkernels.interface import MicroKernel
from mortise.providers.simd.native.caches import CACHE_LINE

_MOST_LINES_OF_A_READ = 16
"""Within a longer stretch, the hardware catches on by itself."""


class Streams:
    """The reads that meet new memory as any of `moving` moves, each `count` long along `index`."""

    def __init__(
        self, exprs: Sequence[Expr], moving: Sequence[Index], index: Index, count: int
    ) -> None:
        self.lines = {
            expr: min(math.ceil(count * expr.dtype.itemsize / CACHE_LINE), _MOST_LINES_OF_A_READ)
            for expr in walk(*exprs)
            if isinstance(expr, Read)
            and expr.slot >= 0  # Scratch is in the cache anyway.
            and not expr.indices.isdisjoint(moving)
            and not has_lookups(expr.sizes[0])
            and stride_along(expr.sizes[0], index) == 1
        }
        self.total = sum(self.lines.values())


class PrefetchQueue:
    def __init__(self, k: TaskBuilder, capacity: Size) -> None:
        self._k = k
        self._addresses = k.scratch(I64, capacity + _MOST_LINES_OF_A_READ)
        self._added, self._taken = k.variable(0), k.variable(0)

    def add(self, at: Emitter, streams: Streams) -> None:
        k = self._k
        for read, lines in streams.lines.items():
            first = k.buffer(read.slot, storage_type(read.dtype)).at(at.size(read.offset))
            spaced = k.lane_numbers(1 << (lines - 1).bit_length(), I64) * CACHE_LINE
            self._addresses.store(self._added.value, spaced + k.address(first))
            self._added.value += lines

    def take(self, calls: Int = 1) -> tuple[Memory, Int]:
        """The share of what is left for one of so many calls of a micro-kernel."""
        first = self._taken.value
        count = (self._added.value - first) // calls
        self._taken.value = first + count
        return self._addresses.at(first), count


class PrefetchStream:
    """Spreads the prefetch of `nbytes` from `start` on over some calls of `steps` steps each."""

    def __init__(
        self, k: TaskBuilder, micro: MicroKernel, start: Memory, nbytes: Int, steps: Int, calls: Int
    ) -> None:
        self._start, self._fetched = start.viewed(U8), k.variable(0)
        self._each = micro.prefetches_in(steps)
        count = k.max(calls * self._each, 1)
        self._stride = k.min((nbytes + count - 1) // count, CACHE_LINE)

    def take(self) -> tuple[Memory, Int]:
        """The start and the stride for the next call."""
        first = self._fetched.value
        self._fetched.value = first + self._stride * self._each
        return self._start.at(first), self._stride
