"""Matrix products and convolutions, as rows read in place times packed panels.

A convolution is the same kernel: a row is an output pixel, and a table of offsets walks its
window, so there is no im2col buffer. One row makes it a GEMV, through the tile of height 1.

    unit = (batch, block of rows, panel)
        for each slice of the depth           the panel's slice stays in L2; the next is prefetched
            for each tile of the block        sums wait in scratch between slices
                multiply; after the last slice, apply the epilogue and store
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from mortise.compiler.dtypes import F32, I64
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Expr, Read
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.conversions import storage_type
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.symbolic import (
    Index,
    Size,
    ceil_div,
    maximum,
    minimum,
    nonnegative,
    total,
)
from mortise.providers.simd.kernels.loops import split
from mortise.providers.simd.kernels.prefetching import PrefetchQueue, Streams
from mortise.providers.simd.kernels.task import THREADS, TaskBuilder, cost_of
from mortise.providers.simd.kernels.tile import (
    LONGEST_PLAIN_DEPTH,
    NextPanel,
    Tile,
    carry_slice,
    multiply,
)

_SLICE_FLOATS = 48 * 1024
"""A slice of a panel and the one being prefetched have to share L2 with the rows."""
RESIDENT_FLOATS = 64 * 1024
"""Weights up to this size stay in L2 whole, so short blocks cost nothing and write in order."""
_CACHED_FLOATS = 160 * 1024
"""A result up to this size tends to lie in L2 already, and is not worth prefetching."""
_NEAR_ROWS_FLOATS = 24 * 1024
"""A left operand up to this size is still in L2 from the layer that wrote it."""
_SHORT_BLOCK_TILES = 4
_LONG_BLOCK_TILES = 48
"""More tiles for each fetch of a panel, against more partial sums in scratch."""
_FEWEST_CACHED_TILES = 8
"""A block is cut to fit its rows into L2, unless so few tiles would share each fetch of a panel."""
_ROWS_SHARE = 5
"""Those rows get a fifth of L2, which they share with two slices and the sums."""
_UNITS_PER_THREAD = 4


@dataclass(frozen=True)
class Columns:
    """One right operand, and what becomes of its product. Q, K and V are three of one GEMM."""

    index: Index
    panels_slot: int
    """As `[batch, panel, step, tile.width]`."""
    body: Expr
    target: Read


@dataclass(frozen=True)
class Gemm:
    tile: Tile
    batch: Index
    row: Index
    step: Index
    """Runs along the sum."""
    left: Read
    """The read of a row's first element."""
    step_offset: Size
    """From there to the element at `step`."""
    functions_slot: int
    parts: tuple[Columns, ...]
    level2_bytes: int

    def _panels_of(self, part: Columns) -> Size:
        return ceil_div(part.index.extent, self.tile.width)

    @property
    def _panels(self) -> Size:
        return total(map(self._panels_of, self.parts))

    @property
    def is_resident(self) -> bool:
        floats = self.step.extent * total(part.index.extent for part in self.parts)
        return isinstance(floats, int) and floats <= RESIDENT_FLOATS

    @property
    def _rows_come_from_afar(self) -> bool:
        """Whether the next rows are more worth prefetching than the next weights."""
        floats = estimate(self.batch.extent * self.row.extent * self.step.extent)
        return self.is_resident and floats > _NEAR_ROWS_FLOATS

    @cached_property
    def _slice(self) -> Size:
        depth = self.step.extent
        longest = min(_SLICE_FLOATS // self.tile.width, LONGEST_PLAIN_DEPTH)
        return ceil_div(depth, ceil_div(depth, longest))

    @property
    def _most_tiles(self) -> int:
        if self.is_resident:
            return _SHORT_BLOCK_TILES
        nbytes = self.tile.rows * max(estimate(self.step.extent), 1) * F32.itemsize
        cached = 0 if self.tile.indirect else self.level2_bytes // _ROWS_SHARE // nbytes
        return cached if _FEWEST_CACHED_TILES <= cached < _LONG_BLOCK_TILES else _LONG_BLOCK_TILES

    @cached_property
    def _block_rows(self) -> Size:
        tiles = ceil_div(self.row.extent, self.tile.rows)
        others = self._panels * self.batch.extent
        wanted = ceil_div(minimum(THREADS - 1, 1) * THREADS * _UNITS_PER_THREAD, others)
        return ceil_div(tiles, maximum(ceil_div(tiles, self._most_tiles), wanted)) * self.tile.rows

    @property
    def _blocks(self) -> Size:
        return ceil_div(self.row.extent, self._block_rows)

    @property
    def units(self) -> Size:
        return self.batch.extent * self._blocks * self._panels

    @property
    def unit_cost(self) -> Size:
        # A panel takes as long to arrive from memory as a full tile takes to use it.
        rows = maximum(minimum(self._block_rows, self.row.extent), self.tile.rows)
        return rows * self.tile.vectors * (self.step.extent + cost_of(self.parts[0].body))

    def emit(self, k: TaskBuilder) -> None:
        offsets = self._offset_table(k) if self.tile.indirect else None
        with k.loop(k.first, k.last) as unit:
            rest, panel = split(unit, k.size(self._panels))
            batch, block = split(rest, k.size(self._blocks))
            first = block * k.size(self._block_rows)
            last = k.min(first + k.size(self._block_rows), k.size(self.row.extent))
            self._block(k, batch, first, last, panel, offsets)

    def emit_rows(self, k: TaskBuilder, first: Int, last: Int) -> None:
        """All columns of some rows, for a product without a batch or a table of offsets."""
        rows = k.size(self._block_rows)
        with k.loop(first, last, rows) as row, k.loops([k.size(self._panels)]) as (panel,):
            self._block(k, k.value(0), row, k.min(row + rows, last), panel, None)

    def _block(
        self,
        k: TaskBuilder,
        batch: Value,
        first: Int,
        last: Int,
        panel: Int,
        offsets: Memory | None,
    ) -> None:
        tile, width = self.tile, self.tile.width
        depth, slice_depth = k.size(self.step.extent), k.size(self._slice)
        sliced = self._slice != self.step.extent
        sums = k.scratch(F32, (self._block_rows if sliced else tile.rows) * width + k.lanes)
        may_drift = not nonnegative(LONGEST_PLAIN_DEPTH - self.step.extent)
        totals = k.scratch(F32, self._block_rows * width) if may_drift else None
        addresses = k.scratch(I64, tile.rows + 1)
        widened = None if tile.weights == F32 else k.scratch(F32, self._slice * width)
        at = Emitter(k).at({self.batch: batch})
        weights = self._panel(k, batch, panel)
        if self.is_resident:  # Layers lie end to end, so these are the next one's weights.
            following = weights.at(k.size(self._panels * self.step.extent * width))
        else:
            following = self._panel(k, batch, k.value(panel + 1) % k.size(self._panels))
        streams = {part: self._streams(k, part) for part in self.parts}
        lines = tile.rows * max(stream.total for stream in streams.values())
        with k.loop(0, depth, slice_depth) as start:
            length = k.min(slice_depth, depth - start) if sliced else depth
            ends = start + length >= depth
            onward = k.address(weights.at((start + length) * width))
            ahead = k.memory(where(ends, k.address(following), onward), weights.dtype)
            passes = (last - first + tile.rows - 1) // tile.rows
            next_panel = NextPanel(k, tile, ahead, length, passes)
            with k.loop(first, last, tile.rows) as row:
                height = k.min(tile.rows, last - row)
                self._find_rows(k, at, row, 0 if tile.indirect else start, addresses)
                wishes = PrefetchQueue(k, lines)
                with k.when(ends):
                    for part, own in self._parts_holding(k, panel):
                        with k.loop(row, row + height) as each:
                            here = at.at({self.row: each, part.index: own * width})
                            wishes.add(here, streams[part])
                if self._rows_come_from_afar:
                    ahead = k.memory(addresses.load(tile.rows - 1), F32).at(depth)
                    step: Int = 0 if tile.indirect else tile.row_prefetch_step
                else:
                    ahead, step = next_panel.advance(), next_panel.step
                out = sums.at((row - first) * width) if sliced else sums
                functions, right = k.buffer(self.functions_slot, I64), weights.at(start * width)
                if widened:
                    addresses.store(tile.rows, k.address(widened))
                    functions = functions.at(k.min(row - first, tile.rows))
                    right = k.memory(where(row > first, k.address(widened), k.address(right)))
                multiply(
                    *(k, functions, height, addresses, right, length, out, width),
                    offsets=offsets and offsets.at(start),
                    resume=start,
                    ahead=ahead,
                    ahead_step=step,
                    wishes=wishes.take(),
                )
                if totals:
                    with k.when(k.value(depth) > LONGEST_PLAIN_DEPTH):
                        own_totals = totals.at((row - first) * width)
                        carry_slice(k, tile, own_totals, out, height, start, ends)
                with k.when(ends):
                    for part, own in self._parts_holding(k, panel):
                        self._finish(k, at, part, row, height, own, out)

    def _streams(self, k: TaskBuilder, part: Columns) -> Streams:
        floats = estimate(self.batch.extent * self.row.extent * part.index.extent)
        exprs = [part.body, part.target] if floats > _CACHED_FLOATS else []
        return Streams(exprs, [self.row], part.index, self.tile.width, k.in_scratch)

    def _parts_holding(self, k: TaskBuilder, panel: Int) -> Iterator[tuple[Columns, Int]]:
        """Each part, inside a branch that is taken if it has the panel, and its number there."""
        if len(self.parts) == 1:
            yield self.parts[0], panel
            return
        for part in self.parts:
            own, count = k.value(panel), k.size(self._panels_of(part))
            with k.when((own >= 0) & (own < count)):
                yield part, own
            panel = panel - count

    def _panel(self, k: TaskBuilder, batch: Value, panel: Int) -> Memory:
        dtype, address = storage_type(self.tile.weights), k.variable(0)
        for part, own in self._parts_holding(k, panel):
            number = batch * k.size(self._panels_of(part)) + own
            offset = number * k.size(self.step.extent * self.tile.width)
            address.value = k.address(k.buffer(part.panels_slot, dtype).at(offset))
        return k.memory(address.value, dtype)

    def _offset_table(self, k: TaskBuilder) -> Memory:
        table = k.scratch(I64, self.step.extent)
        with k.once_for(0), k.loop(0, k.size(self.step.extent)) as step:
            table.store(step, Emitter(k).at({self.step: step}).size(self.step_offset))
        return table

    def _find_rows(
        self, k: TaskBuilder, at: Emitter, first: Value, start: Int, addresses: Memory
    ) -> None:
        left = k.buffer(self.left.slot, F32).at(start).viewed(storage_type(self.left.dtype))
        for number in range(self.tile.rows):
            row = k.min(first + number, k.size(self.row.extent) - 1)
            offset = at.at({self.row: row}).size(self.left.offset)
            addresses.store(number, k.address(left.at(offset)))

    def _finish(
        self,
        k: TaskBuilder,
        at: Emitter,
        part: Columns,
        first: Value,
        height: Int,
        panel: Int,
        sums: Memory,
    ) -> None:
        with k.loop(0, height) as number:
            row = sums.at(number * self.tile.width)

            def store(vector: Emitter, done: Int) -> None:
                vector.given(0, row.load(done, k.lanes, vector.mask)).assign(part.target, part.body)

            k.each_column(
                at.at({self.row: first + number}), part.index, panel, self.tile.width, store
            )
