"""Matrix products and convolutions, as rows read in place times packed panels.

A convolution is the same kernel: a row is an output pixel, and a table of offsets walks its
window, so there is no im2col buffer. One row makes it a GEMV, through the tile of height 1.

    unit = (batch, block of rows, panel)
        for each slice of the depth           the panel's slice stays in L2; the next is prefetched
            for each tile of the block        sums wait in scratch between slices
                multiply; after the last slice, apply the epilogue and store
"""

from dataclasses import dataclass
from functools import cached_property

from mortise.compiler.dtypes import F32, I64
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Expr
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.sizes.formula import Index, Size, ceil_div, maximum, minimum, round_up
from mortise.providers.simd.kernels.loops import split
from mortise.providers.simd.kernels.task import THREADS, Task, cost_of
from mortise.providers.simd.kernels.tile import Tile, multiply, prefetches_in
from mortise.providers.simd.native.function import CACHE_LINE

_SLICE_FLOATS = 48 * 1024
"""A slice of a panel and the one being prefetched have to share L2 with the rows."""
_RESIDENT_FLOATS = 64 * 1024
"""Weights up to this size stay in L2 whole, so short blocks cost nothing and write in order."""
_SHORT_BLOCK_TILES = 4
_LONG_BLOCK_TILES = 48
"""More tiles for each fetch of a panel, against more partial sums in scratch."""
_UNITS_PER_THREAD = 4


@dataclass(frozen=True)
class Gemm:
    tile: Tile
    batch: Index
    row: Index
    column: Index
    step: Index
    """Runs along the sum."""
    left: Expr
    """The read of a row's first element."""
    step_offset: Size
    """From there to the element at `step`."""
    panels_slot: int
    """The right operand, as `[batch, panel, step, tile.width]`."""
    functions_slot: int
    body: Expr
    target: Expr

    @property
    def _panels(self) -> Size:
        return ceil_div(self.column.extent, self.tile.width)

    @property
    def _resident(self) -> bool:
        floats = self.step.extent * self.column.extent
        return isinstance(floats, int) and floats <= _RESIDENT_FLOATS

    @cached_property
    def _slice(self) -> Size:
        depth = self.step.extent
        return ceil_div(depth, ceil_div(depth * self.tile.width, _SLICE_FLOATS))

    @cached_property
    def _block_rows(self) -> Size:
        tiles = ceil_div(self.row.extent, self.tile.rows)
        others = self._panels * self.batch.extent
        longest = _SHORT_BLOCK_TILES if self._resident else _LONG_BLOCK_TILES
        wanted = ceil_div(minimum(THREADS - 1, 1) * THREADS * _UNITS_PER_THREAD, others)
        return ceil_div(tiles, maximum(ceil_div(tiles, longest), wanted)) * self.tile.rows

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
        return rows * self.tile.vectors * (self.step.extent + cost_of(self.body))

    def emit(self, k: Task) -> None:
        tile, width = self.tile, self.tile.width
        rows, depth, panels = map(k.size, (self.row.extent, self.step.extent, self._panels))
        block_rows, slice_depth = k.size(self._block_rows), k.size(self._slice)
        sliced = self._slice != self.step.extent
        sums = k.scratch(F32, (self._block_rows if sliced else tile.rows) * width)
        addresses = k.scratch(I64, tile.rows)
        offsets = self._offset_table(k) if tile.indirect else None
        functions = k.buffer(self.functions_slot, I64)

        with k.loop(k.first, k.last) as unit:
            rest, panel = split(unit, panels)
            batch, block = split(rest, k.size(self._blocks))
            at = Emitter(k).at({self.batch: batch})
            first_row = block * block_rows
            last_row = k.least(first_row + block_rows, rows)
            matrix = k.buffer(self.panels_slot, F32).at(batch * panels * depth * width)
            with k.loop(0, depth, slice_depth) as start:
                length = k.least(slice_depth, depth - start) if sliced else depth
                position = (panel * depth + start) * width
                following = position + length * width
                ahead = matrix.at(where(following < panels * depth * width, following, 0))
                ahead_step = self._prefetch_step(k, last_row - first_row, length)
                fetched = k.variable(0)
                with k.loop(first_row, last_row, tile.rows) as row:
                    height = k.least(tile.rows, last_row - row)
                    self._find_rows(k, at, row, 0 if tile.indirect else start, addresses)
                    out = sums.at((row - first_row) * width) if sliced else sums
                    multiply(
                        *(k, functions, height, addresses, matrix.at(position), length, out, width),
                        offsets=offsets and offsets.at(start),
                        resume=start,
                        ahead=out if self._resident else ahead.at(fetched.value),
                        ahead_step=ahead_step,
                    )
                    fetched.value += ahead_step * prefetches_in(tile, length)
                    with k.when(start + length >= depth):
                        self._finish(k, at, row, height, panel * width, out)

    def _offset_table(self, k: Task) -> Memory:
        table = k.scratch(I64, round_up(self.step.extent, k.lanes))
        with k.loop(0, k.size(self.step.extent)) as step:
            table.store(step, Emitter(k).at({self.step: step}).size(self.step_offset))
        return table

    def _prefetch_step(self, k: Task, rows: Int, length: Int) -> Int:
        """Spreads the fetch of the next slice evenly over the block's tiles."""
        if self._resident:
            return 0
        tiles = (rows + self.tile.rows - 1) // self.tile.rows
        count = k.greatest(tiles * prefetches_in(self.tile, length), 1)
        return k.least((length * self.tile.width + count - 1) // count, CACHE_LINE // F32.itemsize)

    def _find_rows(self, k: Task, at: Emitter, first: Value, start: Int, addresses: Memory) -> None:
        left = k.buffer(self.left.detail, F32).at(start)
        for number in range(self.tile.rows):
            row = k.least(first + number, k.size(self.row.extent) - 1)
            offset = at.at({self.row: row}).size(self.left.sizes[0])
            addresses.store(number, k.address(left.at(offset)))

    def _finish(
        self, k: Task, at: Emitter, first: Value, height: Int, column: Int, sums: Memory
    ) -> None:
        width, columns = self.tile.width, self.column.extent
        count = k.least(width, k.size(columns) - column) if columns % width != 0 else width
        with k.loop(0, height) as number:
            row = sums.at(number * width)

            def store(vector: Emitter, done: Int) -> None:
                vector = vector.given(0, row.load(done, k.lanes))
                vector.store(self.target, vector.value(self.body))

            ragged = columns % k.lanes != 0
            at_row = at.at({self.row: first + number})
            k.each_vector(at_row, self.column, column, count, store, ragged=ragged)
