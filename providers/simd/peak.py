"""Measures what this machine can do at best, as the yardstick for a kernel's speed."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from mortise.compiler.dtypes import F32, I64
from mortise.providers.simd.native import jit
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.memory import address_of, allocate
from mortise.providers.simd.native.pool import ffi
from mortise.providers.simd.native.target import choose_target

_CHAINS = 12
"""Enough independent sums to fill two units with a latency of four, within 16 registers."""
_PASSES = 4_000_000
_STREAM_BYTES = 512 << 20
"""Well beyond any cache."""
_STREAMS = 4
_TURNS = 7
_Span = tuple[float, float]


def multiply_add_peak(isa: str | None = None, threads: int = 1) -> float:
    """float32 operations a second, of multiply-adds that touch no memory."""
    k = NativeFunction(choose_target(isa))
    memory, passes = k.pointer_argument(F32), k.integer_argument()
    factor = memory.load(0, k.lanes)
    sums = [k.variable(memory.load(n * k.lanes, k.lanes)) for n in range(_CHAINS)]
    with k.loop(0, passes):
        for total in sums:
            total.value = total.value.multiply_add(factor, factor)
    for n, total in enumerate(sums):
        memory.store(n * k.lanes, total.value)
    return _PASSES * _CHAINS * 2 * k.lanes * threads / _fastest(k, 4096, _PASSES, threads)


def memory_bandwidth(threads: int = 1) -> float:
    """Bytes a second that the threads can read from main memory."""
    k = NativeFunction(choose_target(None))
    memory, words = k.pointer_argument(I64), k.integer_argument()
    lanes, length = k.lanes // 2, words // _STREAMS
    total = k.variable(k.value(0, I64, lanes))
    with k.loop(0, length, lanes) as word:
        for stream in range(_STREAMS):
            total.value += memory.load(length * stream + word, lanes)
    memory.store(0, total.value)
    share = _STREAM_BYTES // threads // 4096 * 4096
    return share * threads / _fastest(k, share, share // I64.itemsize, threads)


def _fastest(function: NativeFunction, nbytes: int, count: int, threads: int) -> float:
    """The least seconds in which all threads call `function(own memory, count)`."""
    code = jit.load(function)
    call: Callable[[int, int], None] = ffi.cast("void(*)(int64_t, int64_t)", *code.entry_points())
    together = Barrier(threads)

    def turns(_: int) -> list[_Span]:
        memory = allocate(nbytes)
        memory[:] = 0  # Untouched pages would all be one page of zeros.
        spans = []
        for _turn in range(_TURNS):
            together.wait()
            start = time.perf_counter()
            call(address_of(memory), count)
            spans.append((start, time.perf_counter()))
        return spans

    with ThreadPoolExecutor(threads) as pool:
        by_turn: Iterator[tuple[_Span, ...]] = zip(*pool.map(turns, range(threads)), strict=True)
        return min(max(e for _, e in turn) - min(s for s, _ in turn) for turn in by_turn)
