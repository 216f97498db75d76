"""Memory straight from the system: aligned, on huge pages where it can be, and given back."""

import math

import numpy as np

from mortise.compiler.arrays import U8, Array, DType
from mortise.providers.simd.native.caches import CACHE_LINE
from mortise.providers.tensors import HOST, Allocator
from mortise.system import host

_HUGE_PAGE = 2 << 20
_SLAB = 32 << 20
"""Only the part of a slab that is written to takes up memory."""


def allocate(nbytes: int) -> Array:
    """Zeroed bytes, aligned to a page at least."""
    huge = nbytes >= _HUGE_PAGE // 2
    length = max(nbytes, 1) + 2 * _HUGE_PAGE * huge
    try:
        pages = host.zeroed_pages(length, huge=huge)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes of working memory") from error
    memory = np.frombuffer(pages, U8)
    if huge:
        memory = memory[-address_of(memory) % _HUGE_PAGE :]
    return memory[:nbytes]


def address_of(array: Array) -> int:
    return int(array.ctypes.data)


class Slabs:
    """Lays weights end to end, so that small ones share huge pages and stream in order."""

    def __init__(self, allocator: Allocator | None = None) -> None:
        self._allocator = allocator
        self._free = allocate(0)
        self._used = 0

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if self._allocator is not None:
            memory, _ = HOST.read(HOST.allocate(nbytes, self._allocator))
            memory.fill(0)
            return memory.view(dtype).reshape(shape)
        if nbytes > len(self._free):
            # A small model stays on small pages.
            small = self._used + nbytes < _HUGE_PAGE // 4
            self._free = allocate(_HUGE_PAGE // 4 if small else max(nbytes, _SLAB))
        self._used += nbytes
        array = self._free[:nbytes].view(dtype).reshape(shape)
        self._free = self._free[nbytes + -nbytes % CACHE_LINE :]
        return array
