"""The parts of a tiled product, which GEMM, convolution and attention share.

                         right panel   [depth][columns], in local memory
                        +-----------+
                        |           |  depth
                        +-----------+
    left panel  +---+   +-----------+
    [depth]     |   |   | a b a b   |  Each work-item (a, b, c, d) holds blocks of up to 4 by 4
    [rows]      |   |   | c d c d   |  sums in registers. Its blocks are interleaved with those of
                |   |   | a b a b   |  the others, so that neighbours read neighbouring vectors.
                +---+   +-----------+

A panel is filled from any expression, which is how prologues, padding and im2col are fused.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from mortise.compiler.dtypes import F32, DType, working_type
from mortise.compiler.ir.scalar import Expr, Result, walk
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.kernel.summation import Totals
from mortise.compiler.routines.work_group import unravel
from mortise.compiler.sizes.symbolic import Index, Size, all_atoms, has_lookups
from mortise.providers.opencl.kernels.configs import TileConfig
from mortise.providers.opencl.kernels.group import (
    LANES,
    WorkGroupBuilder,
    has_vectors,
    reads_of,
    step_along,
)
from mortise.providers.opencl.kernels.packed_bytes import unpacked


class LocalMatrix(NamedTuple):
    """A matrix in local memory, with one line for each step of the sum."""

    memory: Memory
    pitch: int

    @classmethod
    def new(cls, k: WorkGroupBuilder, dtype: DType, depth: int, width: int) -> "LocalMatrix":
        # The gap spreads a column over the banks, and keeps each line aligned for vectors.
        pitch = width + LANES
        return cls(k.local(dtype, depth * pitch), pitch)

    def after(self, lines: Int) -> "LocalMatrix":
        return LocalMatrix(self.memory.at(lines * self.pitch), self.pitch)


class Panel:
    """A `depth` by `width` window of an operand, which the whole group fetches and shares."""

    def __init__(
        self,
        k: WorkGroupBuilder,
        element: Expr,
        across: Index,
        deep: Index,
        width: int,
        depth: int,
    ) -> None:
        self.k, self.element, self.across, self.deep, self.depth = k, element, across, deep, depth
        dtype, group = working_type(element.dtype), k.group_size
        self.shared = LocalMatrix.new(k, dtype, depth, width)
        # Neighbouring work-items go whichever way the operand lies in memory.
        reads = reads_of(element)
        self.by_depth = bool(reads) and step_along(reads[0], deep) < step_along(reads[0], across)
        fast, slow = (depth, width) if self.by_depth else (width, depth)
        fills_group = width * depth >= LANES * group // 2 and fast >= LANES
        whole = has_vectors(reads, deep if self.by_depth else across)
        self.lanes = LANES if fills_group and whole else 1
        vectors = fast // self.lanes
        self.fetchers = vectors * slow if vectors * slow < group else None
        line, vector = unravel(k.local_id, (slow, vectors))
        self.places: list[tuple[Int, Int]] = []
        """Where each of this work-item's vectors lies: across, and in depth."""
        for first in range(0, vectors * slow, group):
            place = line + first // vectors, (vector + first % vectors) * self.lanes
            self.places.append(place if self.by_depth else place[::-1])
        self.staged = [k.variable(k.value(0, dtype, self.lanes)) for _ in self.places]
        self.emitters: list[Emitter] = []

    def move(self, emitter: Emitter, first: Int) -> None:
        """Go to the window that begins at `first` across. Past the end, it repeats the last."""
        k, lanes = self.k, 1 if self.by_depth else self.lanes
        last = k.size(self.across.extent - lanes)
        known = {*emitter.indices, self.across}
        steady = [
            atom
            for expr in walk(self.element)
            for size in expr.sizes * (not isinstance(expr, Result))
            for atom in all_atoms(size)
            if atom.indices and atom.indices <= known and not has_lookups(atom)
        ]
        self.emitters = []
        for across, _ in self.places:
            at = k.min(first + across, last)
            own = emitter.at({self.across: at})
            if lanes > 1:
                own = emitter.vector(self.across, at, lanes)
            for atom in steady:  # Compilers do not move a division out of a loop's branches.
                own.size(atom)
            self.emitters.append(own)

    def fetch(self, indices: Mapping[Size, Int], first: Int) -> None:
        """Start loading into registers, from `first` in depth. Past the end there are zeros."""
        k, ragged = self.k, self.deep.extent % self.depth != 0
        with k.below(k.local_id, self.fetchers or 0, needed=self.fetchers is not None):
            members = zip(self.emitters, self.places, self.staged, strict=True)
            for emitter, (_, deep), staged in members:
                at, emitter = first + deep, emitter.at(indices)
                if ragged:
                    staged.value = 0
                with k.below(at, k.size(self.deep.extent), needed=ragged):
                    if self.by_depth and self.lanes > 1:
                        staged.value = emitter.vector(self.deep, at, self.lanes).value(self.element)
                    else:
                        staged.value = emitter.at({self.deep: at}).value(self.element)

    def share(self) -> None:
        k, (memory, pitch) = self.k, self.shared
        with k.below(k.local_id, self.fetchers or 0, needed=self.fetchers is not None):
            for (across, deep), staged in zip(self.places, self.staged, strict=True):
                value = staged.value
                parts = [lane(value, n) for n in range(value.lanes)] if self.by_depth else [value]
                for line, part in enumerate(parts):
                    memory.store((deep + line) * pitch + across, part)


def lane(value: Value, number: int) -> Value:
    return value if value.lanes == 1 else value.shuffle([number])


def pipelined_loop(
    k: WorkGroupBuilder,
    panels: Sequence[Panel],
    chunks: tuple[Int, Int],
    locate: Callable[[Value], tuple[Mapping[Size, Int], Int]],
    consume: Callable[[Value], None],
) -> None:
    """Bring a range of chunks through the panels. Each is loading while the last is consumed."""
    first, end = chunks
    with k.loop(first - 1, end) as chunk:
        with k.when(chunk + 1 < end):
            indices, start = locate(chunk + 1)
            for panel in panels:
                panel.fetch(indices, start)
        with k.when(chunk >= first):
            consume(chunk)
        k.barrier()
        for panel in panels:
            panel.share()
        k.barrier()


class Accumulators:
    """One work-item's part of a tile: for each of its rows, a few vectors of columns."""

    def __init__(
        self, k: WorkGroupBuilder, tile: TileConfig, terms: Size, dtype: DType = F32
    ) -> None:
        self.k, self.tile, self.dtype = k, tile, dtype
        self.down, self.along = tile.rows // tile.item_rows, tile.columns // tile.item_columns
        self.y, self.x = unravel(k.local_id, (self.down, self.along))
        self.height, self.lanes = min(LANES, tile.item_rows), min(LANES, tile.item_columns)
        self.vectors = tile.item_columns // self.lanes
        zero = k.value(0, dtype, self.lanes)
        self.rows = [[k.variable(zero) for _ in range(self.vectors)] for _ in range(tile.item_rows)]
        self.totals = Totals(k, [partial for vectors in self.rows for partial in vectors], terms)
        """`rows` holds the whole sums only once these are finished."""

    def row(self, number: Int) -> Int:
        """Where in the tile the work-item's n-th row lies."""
        block, within = unravel(number, (0, self.height))
        return (block * self.down + self.y) * self.height + within

    def column(self, vector: Int) -> Int:
        return (vector * self.along + self.x) * self.lanes

    def add(self, left: LocalMatrix, right: LocalMatrix) -> None:
        k, depth = self.k, self.tile.depth
        # Compilers reorder an unrolled sum of integers, until its terms no longer fit registers.
        with k.unrolled(depth) if self.dtype == F32 else k.loop(0, depth) as step:
            lefts, rights = left.after(step).memory, right.after(step).memory
            vectors = [rights.load(self.column(n), self.lanes) for n in range(self.vectors)]
            columns = [unpacked(vector, signed=True) for vector in vectors]
            for first in range(0, self.tile.item_rows, self.height):
                block = unpacked(lefts.load(self.row(first), self.height), signed=False)
                for number in range(self.height):
                    for total, column in zip(self.rows[first + number], columns, strict=True):
                        value = total.value
                        for a, b in zip(block, column, strict=True):
                            value = lane(a, number).multiply_add(b, value)
                        total.value = value
        self.totals.count(depth)

    @contextmanager
    def results(
        self, emitter: Emitter, row: Index, column: Index, corner: tuple[Int, Int]
    ) -> Iterator[tuple[Emitter, Value]]:
        """A loop over the sums that lie inside the output, so that an epilogue is written once."""
        k, width = self.k, self.tile.item_columns
        sums = k.private(self.dtype, self.tile.item_rows * width)
        for number, total in enumerate(total for vectors in self.rows for total in vectors):
            sums.store(number * self.lanes, total.value)
        lanes = self.lanes if column.extent % self.lanes == 0 else 1
        with k.unrolled(self.tile.item_rows) as own_row:
            y = corner[0] + self.row(own_row)
            with k.below(y, k.size(row.extent)), k.unrolled(width // lanes) as step:
                vector, within = unravel(step, (0, self.lanes // lanes))
                x = corner[1] + self.column(vector) + within
                with k.below(x, k.size(column.extent)):
                    at = emitter.at({row: y})
                    at = at.vector(column, x, lanes) if lanes > 1 else at.at({column: x})
                    yield at, sums.load(own_row * width + step * lanes, lanes)
