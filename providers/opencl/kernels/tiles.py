"""The sums of a tile, which GEMM, convolution and attention keep in registers.

                     right panel   [depth][columns]
                    +-----------+
                    |           |  depth
                    +-----------+
left panel  +---+   +-----------+
[depth]     |   |   | a b a b   |  Each work-item (a, b, c, d) holds blocks of up to 4 by 4
[rows]      |   |   | c d c d   |  sums in registers. Its blocks are interleaved with those of
            |   |   | a b a b   |  the others, so that neighbours read neighbouring vectors.
            +---+   +-----------+
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from mortise.compiler.dtypes import F32, DType
from mortise.compiler.kernel.builder import Int, Memory, Value, Variable
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.kernel.summation import BLOCK, Totals
from mortise.compiler.routines.work_group import unravel
from mortise.compiler.sizes.symbolic import Index, Size
from mortise.providers.opencl.kernels.configs import Tile
from mortise.providers.opencl.kernels.group import LANES, WorkGroupBuilder, lane
from mortise.providers.opencl.kernels.packed_bytes import Multiplier
from mortise.providers.opencl.kernels.panels import LocalMatrix

_MOST_DOUBLED = 32
"""With more sums than this, their totals are parked in memory. In registers, they would halve the
work-items that a GPU has room for."""
_WIDEST_ON_GPU = 8
"""Only tiles for a CPU have longer rows of sums. There, parking the totals only costs time."""


class _Parked(Variable):
    """A variable in the work-item's own memory, for one that is seldom used."""

    def __init__(self, k: WorkGroupBuilder, initial: Value) -> None:
        super().__init__(k, initial.dtype, initial.lanes)
        self._memory = k.parked(initial.dtype, initial.lanes)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._memory.load(0, self.lanes)

    @value.setter
    def value(self, new: Value | float) -> None:
        self._memory.store(0, self.kernel.value(new, self.dtype).splat(self.lanes))


class Accumulators:
    """One work-item's part of a tile: for each of its rows, a few vectors of columns."""

    def __init__(self, k: WorkGroupBuilder, tile: Tile, dtype: DType = F32) -> None:
        self.k, self.tile, self.dtype = k, tile, dtype
        self.down, self.along = tile.rows // tile.item_rows, tile.columns // tile.item_columns
        slices = k.group_size // (self.down * self.along)
        self.slice, self.y, self.x = unravel(k.local_id, (slices, self.down, self.along))
        self.height, self.lanes = min(LANES, tile.item_rows), min(LANES, tile.item_columns)
        self.vectors = tile.item_columns // self.lanes
        zero = k.value(0, dtype, self.lanes)
        self.rows = [[k.variable(zero) for _ in range(self.vectors)] for _ in range(tile.item_rows)]

    @property
    def sums(self) -> list[Variable]:
        return [total for vectors in self.rows for total in vectors]

    def totals(self, steps: Size, terms: int) -> Totals:
        """For sums of so many steps, of `terms` each. `rows` is whole once they are finished."""
        width = self.tile.item_columns
        is_parked = self.tile.item_rows * width > _MOST_DOUBLED and width <= _WIDEST_ON_GPU
        new_total = partial(_Parked, self.k) if is_parked else None
        return Totals(self.k, self.sums, steps, max(BLOCK // terms, 1), new_total)

    def row(self, number: Int) -> Int:
        """Where in the tile the work-item's n-th row lies."""
        block, within = unravel(number, (0, self.height))
        return (block * self.down + self.y) * self.height + within

    def column(self, vector: Int) -> Int:
        return (vector * self.along + self.x) * self.lanes

    def add_step(self, lefts: Sequence[Value], rights: Sequence[Value], by: Multiplier) -> None:
        """One step of the sum, from a factor for each row and one for each vector."""
        columns = [by.right_parts(vector) for vector in rights]
        for left, totals in zip(lefts, self.rows, strict=True):
            parts = by.left_parts(left)
            for total, column in zip(totals, columns, strict=True):
                total.value = by.multiply_add(parts, column, total.value)

    def add(self, left: LocalMatrix, right: LocalMatrix, depth: int, by: Multiplier) -> None:
        # Compilers reorder an unrolled sum of integers, until its terms no longer fit registers.
        steps = self.k.loop(0, depth) if by.unpacks else self.k.unrolled(depth)
        with self.k.out_of_step(), steps as step:
            lefts, rights = (x.line(*unravel(step, (0, LANES))) for x in (left, right))
            vectors = [rights.load(self.column(n), self.lanes) for n in range(self.vectors)]
            firsts = range(0, self.tile.item_rows, self.height)
            blocks = [lefts.load(self.row(first), self.height) for first in firsts]
            self.add_step([lane(x, n) for x in blocks for n in range(self.height)], vectors, by)

    @contextmanager
    def results(
        self, emitter: Emitter, row: Index, column: Index, corner: tuple[Int, Int]
    ) -> Iterator[tuple[Emitter, Value]]:
        """A loop over the sums that lie inside the output, so that an epilogue is written once."""
        k, width, lanes = self.k, self.tile.item_columns, self._lanes_in(column)
        sums = k.private(self.dtype, self.tile.item_rows * width)
        for number, total in enumerate(self.sums):
            sums.store(number * self.lanes, total.value)
        with k.unrolled(self.tile.item_rows) as own_row, k.unrolled(width // lanes) as step:
            vector, within = unravel(step, (0, self.lanes // lanes))
            place = self.row(own_row), self.column(vector) + within
            with self._inside(emitter, row, column, corner, place) as at:
                yield at, sums.load(own_row * width + step * lanes, lanes)

    @contextmanager
    def results_of_slices(
        self, emitter: Emitter, row: Index, column: Index, corner: tuple[Int, Int], room: Memory
    ) -> Iterator[tuple[Emitter, Value]]:
        """The same, where slices each have a part of the sums. They meet in `room`, in order."""
        k, tile, lanes = self.k, self.tile, self._lanes_in(column)
        size = tile.rows * tile.columns
        for number, totals in enumerate(self.rows):
            line = room.at(self.slice * size + self.row(number) * tile.columns)
            for vector, total in enumerate(totals):
                line.store(self.column(vector), total.value)
        k.barrier()
        with k.loop(k.local_id * lanes, size, k.group_size * lanes) as first:
            whole = room.load(first, lanes)
            for other in range(1, k.group_size // (self.down * self.along)):
                whole += room.load(first + other * size, lanes)
            y, step = unravel(first // lanes, (tile.rows, tile.columns // lanes))
            with self._inside(emitter, row, column, corner, (y, step * lanes)) as at:
                yield at, whole

    def _lanes_in(self, column: Index) -> int:
        return self.lanes if column.extent % self.lanes == 0 else 1

    @contextmanager
    def _inside(
        self,
        emitter: Emitter,
        row: Index,
        column: Index,
        corner: tuple[Int, Int],
        place: tuple[Int, Int],
    ) -> Iterator[Emitter]:
        k, y, x, lanes = self.k, corner[0] + place[0], corner[1] + place[1], self._lanes_in(column)
        with (
            k.below(y, k.size(row.extent), needed=row.extent % self.tile.rows != 0),
            k.below(x, k.size(column.extent), needed=column.extent % self.tile.columns != 0),
        ):
            at = emitter.at({row: y})
            yield at.vector(column, x, lanes) if lanes > 1 else at.at({column: x})
