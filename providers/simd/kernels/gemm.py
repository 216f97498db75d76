"""The GEMM driver: blocking, threading, prefetching and the epilogue, over any micro-kernel.

A convolution is the same kernel. A row of A is then an output pixel, and a table of offsets walks
its window, so there is no im2col buffer. With one row, it is a GEMV.

    unit = (batch, block of MC rows, panel of NR columns)
        for each slice of KC steps            the slice stays in L2, and the next is prefetched
            for each tile of MR rows          the sums wait in scratch between slices
                call the micro-kernel; after the last slice, apply the epilogue and store
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from mortise.compiler.dtypes import F32, I32, I64, U8
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Expr, Read
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.conversions import storage_type
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.kernel.summation import BLOCK
from mortise.compiler.memo import memoised
from mortise.compiler.problems.k_groups import WORD
from mortise.compiler.sizes.symbolic import (
    Index,
    Size,
    ceil_div,
    flag,
    maximum,
    minimum,
    nonnegative,
    round_up,
    total,
)
from mortise.providers.simd.kernels.loops import split
from mortise.providers.simd.kernels.prefetching import PrefetchQueue, PrefetchStream, Streams
from mortise.providers.simd.kernels.task import THREADS, TaskBuilder, blocks_for_threads, cost_of
from mortise.providers.simd.microkernels.broadcast import LONGEST_PLAIN_DEPTH, carry_slice
from mortise.providers.simd.microkernels.interface import MicroKernel

_SHORT_BLOCK_TILES = 4
"""If B stays in L2, short blocks cost nothing, and they write the output in order."""
_LONG_BLOCK_TILES = 48
"""More tiles share each fetch of a panel, but need more partial sums in scratch."""
_FEWEST_CACHED_TILES = 8
"""A block is cut to fit its rows into L2, unless fewer tiles than this would then share a panel."""
_FEWEST_STREAMING_TILES = 6
"""A block with fewer takes as long, because it waits for its panel to come from L3."""
_ROUNDS_TRIED = 3
"""In a round, each thread computes one unit. More rounds hardly even the finish out further."""
_SHORT_SHARE = 3
"""Nothing prefetches a thread's first slice. With so few units to a thread, slices are short."""
_BYTES_PER_CYCLE = 8
"""What one core draws from main memory."""


@dataclass(frozen=True)
class GemmOutput:
    """One B, and the epilogue of its product. Q, K and V are three outputs of one GEMM."""

    column: Index
    b_slot: int
    """Packed as `[batch, panel, step, b_step_bytes]`."""
    body: Expr
    target: Read
    corrections_slot: int | None = None


class RowBlock(NamedTuple):
    """The rows from `first` to before `last`, in one panel of one batch."""

    batch: Int
    panel: Int
    first: Int
    last: Int


@dataclass(frozen=True)
class Gemm:
    micro: MicroKernel
    micro_slot: int
    batch: Index
    row: Index
    step: Index
    a: Read
    """The first element of a row."""
    a_offset: Size | None
    """The distance from there to `step`, in elements, unless the steps are adjacent."""
    outputs: tuple[GemmOutput, ...]
    has_many_threads: bool = False

    tiles_per_epilogue: ClassVar[int] = 1

    def _panels_of(self, output: GemmOutput) -> Size:
        return ceil_div(output.column.extent, self.micro.nr)

    @cached_property
    def _panels(self) -> Size:
        return total(map(self._panels_of, self.outputs))

    @property
    def _panel_bytes(self) -> Size:
        return self.step.extent * self.micro.b_step_bytes

    @cached_property
    def _is_b_resident(self) -> bool:
        return nonnegative(self.micro.caches.resident_weights - self._panels * self._panel_bytes)

    @cached_property
    def _kc(self) -> Size:
        micro, steps = self.micro, self.step.extent
        fitting = micro.caches.operand_block // (micro.nr * micro.a_step_bytes)
        slices = ceil_div(steps, min(fitting, LONGEST_PLAIN_DEPTH)) if micro.can_accumulate else 1
        kc = ceil_div(steps, slices)
        is_short = nonnegative(LONGEST_PLAIN_DEPTH - steps)
        if not (micro.can_accumulate and is_short and steps % BLOCK == 0):
            return kc
        # Slices of whole blocks give the same bits whatever their length.
        kc = round_up(kc, BLOCK)
        if not self.has_many_threads or self._is_b_resident:
            return kc
        has_long_shares = flag(self.units - _SHORT_SHARE * THREADS)
        return minimum(kc, BLOCK + has_long_shares * LONGEST_PLAIN_DEPTH)

    @cached_property
    def _mc(self) -> Size:
        micro, longest = self.micro, _LONG_BLOCK_TILES
        shortest = max(_SHORT_BLOCK_TILES, self.tiles_per_epilogue)
        most: Size = shortest if self._is_b_resident else longest
        if not self._is_b_resident and self.a_offset is None:
            tile_bytes = micro.mr * self.step.extent * micro.a_step_bytes
            cached = minimum(micro.caches.operand_block // tile_bytes, longest)
            most -= (longest - cached) * minimum(cached // _FEWEST_CACHED_TILES, 1)
        tiles, others = ceil_div(self.row.extent, micro.mr), self._panels * self.batch.extent
        fewest = ceil_div(tiles, most)
        blocks = maximum(fewest, blocks_for_threads(others))
        if self.has_many_threads and not self._is_b_resident:
            blocks = _soonest_blocks(tiles, others, fewest, blocks)
        return ceil_div(tiles, blocks) * micro.mr

    @property
    def _blocks(self) -> Size:
        return ceil_div(self.row.extent, self._mc)

    @property
    def units(self) -> Size:
        return self.batch.extent * self._blocks * self._panels

    @property
    def unit_cost(self) -> Size:
        each = self.step.extent * (self.micro.a_step_bytes // WORD) + cost_of(self.outputs[0].body)
        work = minimum(self._mc, self.row.extent) * self.micro.vectors * each
        return maximum(work, self._panel_bytes // _BYTES_PER_CYCLE)

    def emit(self, k: TaskBuilder) -> None:
        k.needs_loop_passes = False
        offsets = None
        if self.a_offset is not None:
            offsets = k.scratch(I64, self.step.extent)
            with k.once_for(0), k.loop(0, k.size(self.step.extent)) as step:
                offset = Emitter(k).at({self.step: step}).size(self.a_offset)
                offsets.store(step, offset * self.a.dtype.itemsize)
        with k.loop(k.first, k.last) as unit:
            rest, panel = split(unit, k.size(self._panels))
            batch, block = split(rest, k.size(self._blocks))
            first = block * k.size(self._mc)
            last = k.min(first + k.size(self._mc), k.size(self.row.extent))
            self._compute(k, RowBlock(batch, panel, first, last), offsets)

    def emit_rows(self, k: TaskBuilder, first: Int, last: Int) -> None:
        """All columns of some rows, for a product without a batch or a table of offsets."""
        mc = k.size(self._mc)
        with k.loop(first, last, mc) as row, k.loops([k.size(self._panels)]) as (panel,):
            self._compute(k, RowBlock(0, panel, row, k.min(row + mc, last)), None)

    def _compute(self, k: TaskBuilder, block: RowBlock, offsets: Memory | None) -> None:
        micro, mr, nr = self.micro, self.micro.mr, self.micro.nr
        steps, kc, chunk = k.size(self.step.extent), k.size(self._kc), mr * self.tiles_per_epilogue
        is_sliced = self._kc != self.step.extent
        may_drift = is_sliced and not nonnegative(LONGEST_PLAIN_DEPTH - self.step.extent)
        sums = k.scratch(micro.sum_type, (self._mc if is_sliced else chunk) * nr + k.lanes)
        totals = k.scratch(F32, self._mc * nr) if may_drift else None
        a_rows, (b, extra) = k.scratch(I64, mr), self._panel(k, block)
        if micro.widens_b:
            extra = k.scratch(F32, self._kc * nr)
        with k.loop(0, steps, kc) if is_sliced else nullcontext(k.value(0)) as start:
            length = k.min(kc, steps - start) if is_sliced else steps
            is_last, b_slice = start + length >= steps, b.at(start * micro.b_step_bytes)
            next_b = self._next_slice(k, block, b_slice, length, is_last)
            with k.loop(block.first, block.last, chunk) as top:
                rows = block._replace(first=top, last=k.min(top + chunk, block.last))
                c = sums.at((top - block.first) * nr) if is_sliced else sums
                with k.loop(top, rows.last, mr) if chunk > mr else nullcontext(top) as row:
                    tile = rows._replace(first=row, last=k.min(row + mr, rows.last))
                    self._find_rows(k, tile, 0 if offsets else start * micro.a_step_bytes, a_rows)
                    table, panel = k.buffer(self.micro_slot, I64), b_slice
                    if micro.widens_b:  # Only the first tile has to widen the panel.
                        table = table.at(k.min(row - block.first, mr))
                        panel = _either(k, row > block.first, extra, b_slice)
                    micro.call(
                        k,
                        table,
                        tile.last - row,
                        length,
                        a_rows=a_rows,
                        a_offsets=offsets and offsets.at(start),
                        b=panel,
                        c=c.at((row - top) * nr),
                        c_pitch=nr,
                        accumulate=start,
                        extra=extra,
                        stream=self._stream(k, a_rows, next_b) if next_b else None,
                        queue=self._queue_epilogue(k, tile, is_last) if next_b else None,
                    )
                if totals:
                    with k.when(k.value(steps) > LONGEST_PLAIN_DEPTH):
                        own = totals.at((top - block.first) * nr)
                        carry_slice(k, micro, own, c, rows.last - top, start, is_last)
                with k.when(is_last):
                    for output, own_rows in self._by_output(k, rows):
                        self._finish(k, output, own_rows, c)

    def _by_output(self, k: TaskBuilder, block: RowBlock) -> Iterator[tuple[GemmOutput, RowBlock]]:
        """Each output inside a branch that is taken if it has the panel, numbered as its own."""
        for output in self.outputs:
            panel, count = k.value(block.panel), k.size(self._panels_of(output))
            with k.when((panel >= 0) & (panel < count)) if self.outputs[1:] else nullcontext():
                yield output, block
            block = block._replace(panel=panel - count)

    def _panel(self, k: TaskBuilder, block: RowBlock) -> tuple[Memory, Memory]:
        """The block's panel of B, and its corrections if it has any."""
        panel, corrections = k.variable(0), k.variable(0)
        for output, own in self._by_output(k, block):
            number = own.batch * k.size(self._panels_of(output)) + own.panel
            panels = k.buffer(output.b_slot, U8)
            panel.value = k.address(panels.at(number * k.size(self._panel_bytes)))
            if output.corrections_slot is not None:
                table = k.buffer(output.corrections_slot, I32)
                corrections.value = k.address(table.at(number * self.micro.corrections_pitch))
        return k.memory(panel.value, U8), k.memory(corrections.value, U8)

    def _find_rows(self, k: TaskBuilder, tile: RowBlock, skipped: Int, a_rows: Memory) -> None:
        skipped *= self.micro.mr if self.micro.packs_a else 1
        a = k.buffer(self.a.slot, U8).at(skipped).viewed(storage_type(self.a.dtype))
        for number in range(1 if self.micro.packs_a else self.micro.mr):
            row = k.min(tile.first + number, k.size(self.row.extent) - 1)
            offset = Emitter(k).at({self.batch: tile.batch, self.row: row}).size(self.a.offset)
            a_rows.store(number, k.address(a.at(offset)))

    def _next_slice(
        self, k: TaskBuilder, block: RowBlock, b: Memory, steps: Int, is_last: Value
    ) -> PrefetchStream | None:
        """None if the micro-kernel takes no prefetches from its caller."""
        if not self.micro.prefetches_in(LONGEST_PLAIN_DEPTH):
            return None
        panels, nbytes = k.size(self._panels), steps * self.micro.b_step_bytes
        if self._is_b_resident:  # Layers lie end to end, so these are the next one's weights.
            following = self._panel(k, block)[0].at(panels * k.size(self._panel_bytes))
        else:
            following, _ = self._panel(k, block._replace(panel=k.value(block.panel + 1) % panels))
        calls = (block.last - block.first + self.micro.mr - 1) // self.micro.mr
        start = _either(k, is_last, following, b.at(nbytes))
        return PrefetchStream(k, self.micro, start, nbytes, steps, calls)

    def _stream(self, k: TaskBuilder, a_rows: Memory, next_b: PrefetchStream) -> tuple[Memory, Int]:
        """The next B, or the next rows if B is resident and this run's A is large."""
        if not self._is_b_resident:
            return next_b.take()
        micro, (b, b_stride) = self.micro, next_b.take()
        row_bytes, steps = self.step.extent * micro.a_step_bytes, k.size(self.step.extent)
        a_bytes = k.value(k.size(self.batch.extent * self.row.extent * row_bytes))
        following = k.memory(a_rows.load(micro.mr - 1), U8).at(k.size(row_bytes))
        nbytes = k.size(micro.mr * row_bytes * (self.a_offset is None))
        a, a_stride = PrefetchStream(k, micro, following, nbytes, steps, 1).take()
        is_far = a_bytes > micro.caches.working_set
        return _either(k, is_far, a, b), where(is_far, k.value(a_stride), b_stride)

    def _queue_epilogue(self, k: TaskBuilder, tile: RowBlock, is_last: Value) -> tuple[Memory, Int]:
        """What the tile's epilogue touches, if this run's output is too large to be in L2."""
        nr, near = self.micro.nr, self.micro.caches.resident_activations
        streams = {x: Streams([x.body, x.target], [self.row], x.column, nr) for x in self.outputs}
        queue = PrefetchQueue(k, self.micro.mr * max(stream.total for stream in streams.values()))
        for output, own in self._by_output(k, tile):
            row_bytes = output.column.extent * output.target.dtype.itemsize
            nbytes = self.batch.extent * self.row.extent * row_bytes
            if not nonnegative(near - nbytes):
                is_far = k.value(k.size(nbytes)) > near
                with k.when(is_last & is_far), k.loop(own.first, own.last) as row:
                    at = {self.batch: own.batch, self.row: row, output.column: own.panel * nr}
                    queue.add(Emitter(k).at(at), streams[output])
        return queue.take()

    def _finish(self, k: TaskBuilder, output: GemmOutput, rows: RowBlock, c: Memory) -> None:
        with k.loop(0, rows.last - rows.first) as number:
            sums = c.at(number * self.micro.nr)

            def store(at: Emitter, done: Int) -> None:
                at.given(0, sums.load(done, k.lanes, at.mask)).assign(output.target, output.body)

            row = Emitter(k).at({self.batch: rows.batch, self.row: rows.first + number})
            k.each_column(row, output.column, rows.panel, self.micro.nr, store)


@memoised
def _soonest_blocks(tiles: Size, panels: Size, fewest: Size, usual: Size) -> Size:
    """Each block reads B again, so a few that just fill the threads may beat the usual number."""

    def duration(blocks: Size) -> Size:
        height = maximum(ceil_div(tiles, blocks), _FEWEST_STREAMING_TILES)
        # Half a unit is added for the slowest core, whose last one cannot be stolen.
        return (2 * ceil_div(panels * minimum(blocks, tiles), THREADS) + 1) * height

    best, fewest_rounds = usual, ceil_div(panels * fewest, THREADS)
    for more in range(_ROUNDS_TRIED):
        filling = maximum((fewest_rounds + more) * THREADS // panels, fewest)
        best = maximum(best + flag(duration(best) - duration(filling)) * (filling - best), fewest)
    return best


def _either(k: TaskBuilder, condition: Value, chosen: Memory, otherwise: Memory) -> Memory:
    return k.memory(where(condition, k.address(chosen), k.address(otherwise)), U8)
