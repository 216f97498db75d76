"""What the quantised products share: how their work is cut up, and their epilogue.

    unit = (batch, block of rows, panel)
        for each chunk of the block
            for each tile of the chunk: multiply over the whole depth, into scratch
            for each row of the chunk: apply the epilogue and store

Packed codes are so small that a whole panel stays in L2, and the depth needs no slices. A sum is
short too, next to its epilogue, so what that reads for each column is loaded once for a chunk.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from mortise.compiler.dtypes import DType
from mortise.compiler.ir.quantisation import rounding_of
from mortise.compiler.ir.scalar import Expr, Read
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.sizes.indexing import stride_along
from mortise.compiler.sizes.symbolic import Index, Size, ceil_div, maximum, minimum
from mortise.providers.simd.kernels.loops import split
from mortise.providers.simd.kernels.quantised.epilogue import packed_codes, streamlined
from mortise.providers.simd.kernels.task import THREADS, TaskBuilder, cost_of

_CHUNK_TILES = 6
"""A chunk's sums and its rows share L1."""
_RESIDENT_BYTES = 256 * 1024
"""Weights up to this size stay in L2 whole, so that a block can be one chunk."""
_LONG_BLOCK_TILES = 48
"""More tiles for each fetch of a panel, against more rows in L2."""
_UNITS_PER_THREAD = 4


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


class Block(NamedTuple):
    """Rows of one panel."""

    panel: Int
    """Counted through all batches."""
    column: Int
    first: Value
    last: Int


class Place(NamedTuple):
    """Where a tile lies."""

    panel: Int
    row: Value
    height: Int
    rows_done: Value
    """How many rows have already used the panel."""


Sums = Callable[[Sequence[Int]], Callable[[Value], list[Value]]]
"""For vectors at these columns of a panel, a function from a row to its sums."""


@dataclass(frozen=True)
class Product:
    tile: Tile
    batch: Index
    row: Index
    column: Index
    body: Expr
    target: Read

    @property
    def sum_type(self) -> DType:
        raise NotImplementedError

    @property
    def panel_bytes(self) -> Size:
        raise NotImplementedError

    @property
    def sum_cost(self) -> Size:
        """The cycles for one vector of sums."""
        raise NotImplementedError

    def prepare(self, k: TaskBuilder) -> tuple[Memory, ...]:
        """Whatever `multiply` needs that is made once for a task."""
        return ()

    def multiply(
        self, k: TaskBuilder, at: Emitter, place: Place, out: Memory, prepared: tuple[Memory, ...]
    ) -> None:
        raise NotImplementedError

    @property
    def panels(self) -> Size:
        return ceil_div(self.column.extent, self.tile.width)

    @property
    def is_resident(self) -> bool:
        nbytes = self.panel_bytes * self.panels
        return isinstance(nbytes, int) and nbytes <= _RESIDENT_BYTES

    @cached_property
    def _block_rows(self) -> Size:
        tiles = ceil_div(self.row.extent, self.tile.rows)
        longest = _CHUNK_TILES if self.is_resident else _LONG_BLOCK_TILES
        units = minimum(THREADS - 1, 1) * THREADS * _UNITS_PER_THREAD
        blocks = maximum(ceil_div(tiles, longest), ceil_div(units, self.panels * self.batch.extent))
        return ceil_div(tiles, blocks) * self.tile.rows

    @property
    def _blocks(self) -> Size:
        return ceil_div(self.row.extent, self._block_rows)

    @property
    def units(self) -> Size:
        return self.batch.extent * self._blocks * self.panels

    @property
    def unit_cost(self) -> Size:
        vectors = minimum(self._block_rows, self.row.extent) * self.tile.vectors
        # A core draws about eight bytes a cycle from memory.
        return maximum(vectors * (self.sum_cost + cost_of(self.body)), self.panel_bytes // 8)

    def each_unit(self, k: TaskBuilder, body: Callable[[Emitter, Block], None]) -> None:
        with k.loop(k.first, k.last) as unit:
            rest, panel = split(unit, k.size(self.panels))
            batch, block = split(rest, k.size(self._blocks))
            first = k.value(block * k.size(self._block_rows))
            last = k.min(first + k.size(self._block_rows), k.size(self.row.extent))
            number = batch * k.size(self.panels) + panel
            body(
                Emitter(k).at({self.batch: batch}),
                Block(number, panel * self.tile.width, first, last),
            )

    def emit(self, k: TaskBuilder) -> None:
        tile, chunk = self.tile, _CHUNK_TILES * self.tile.rows
        scratch = k.scratch(self.sum_type, chunk * tile.width)
        prepared = self.prepare(k)

        def by_tiles(at: Emitter, block: Block) -> None:
            with k.loop(block.first, block.last, chunk) as start:

                def line(row: Value) -> Memory:
                    return scratch.at((row - start) * tile.width)

                stop = k.min(start + chunk, block.last)
                with k.loop(start, stop, tile.rows) as row:
                    place = Place(block.panel, row, k.min(tile.rows, stop - row), row - block.first)
                    self.multiply(k, at, place, line(row), prepared)
                self.finish(
                    *(k, at, block._replace(first=start, last=stop)),
                    lambda columns: lambda row: [line(row).load(n, k.lanes) for n in columns],
                )

        self.each_unit(k, by_tiles)

    @cached_property
    def _epilogue(self) -> Expr:
        return streamlined(self.body)

    def finish(self, k: TaskBuilder, at: Emitter, block: Block, sums: Sums) -> None:
        """Apply the epilogue to the block's rows."""
        column = block.column
        width, columns, lanes = self.tile.width, self.column.extent, k.lanes
        body, target = self._epilogue, self.target
        dense = k.target.is_x86 and stride_along(target.offset, self.column) == 1
        rounding = rounding_of(body) if dense else None

        def store(vectors: list[tuple[Emitter, Int]], count: int | None = None) -> None:
            if self.row.extent != 1:
                for vector, _ in vectors:
                    vector.hoist(body, [self.row])
            sums_of = sums([done for _, done in vectors])
            with k.loop(block.first, block.last) as row:
                places = [
                    vector.at({self.row: row}).given(0, total)
                    for (vector, _), total in zip(vectors, sums_of(row), strict=True)
                ]
                if rounding is None or count is None or count <= lanes:
                    for place in places:
                        place.assign(target, body)
                    return
                steps = [place.value(rounding.steps).splat(lanes) for place in places]
                codes = packed_codes(steps, [x.value(rounding.zero) for x in places], count)
                offset = at.at({self.row: row, self.column: column}).size(target.offset)
                k.buffer(target.slot, target.dtype).store(offset, codes)

        def store_columns(count: int) -> None:
            vectors: list[tuple[Emitter, Int]] = []
            for done in range(0, count, lanes):
                mask = k.first_lanes(count - done, lanes) if count - done < lanes else None
                vectors.append((at.vector(self.column, column + done, lanes, mask), done))
            store(vectors, count)

        if not isinstance(columns, int):
            count = k.min(width, k.size(columns) - column)
            k.each_vector(at, self.column, column, count, lambda *vector: store([vector]))
        elif columns <= width or columns % width == 0:
            store_columns(min(columns, width))
        else:
            with k.when(k.value(column) + width <= columns):
                store_columns(width)
            with k.otherwise():
                store_columns(columns % width)
