"""A map that reads along one index and writes along another, in squares turned in registers."""

from __future__ import annotations

from dataclasses import dataclass

from mortise.compiler.dtypes import working_type
from mortise.compiler.ir.scalar import Read
from mortise.compiler.kernel.builder import Int, Value
from mortise.compiler.kernel.conversions import from_storage, storage_type, to_storage
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.schedule.loops import LoopNest
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import stride_along
from mortise.compiler.sizes.symbolic import Index, Size, ceil_div, minimum, nonnegative, product
from mortise.providers.simd.kernels.loops import split
from mortise.providers.simd.kernels.task import TaskBuilder, cost_of
from mortise.providers.simd.kernels.transpose import transposed

_DEAREST_UNROLLED = 3
"""A dearer map would be too much code if each row of a square had its own copy."""

_SQUARES = 4
"""Along each side of a unit: lines that are fetched in pairs get used while they are in L1."""


@dataclass(frozen=True)
class BlockTranspose:
    nest: LoopNest
    read_along: Index
    written_along: Index
    lanes: int

    @classmethod
    def of(cls, nest: LoopNest, lanes: int) -> BlockTranspose | None:
        """None if the nest is no such map, or too narrow to fill a good part of a square."""
        if nest.inner or len(nest.outer) < 2:
            return None
        lanes //= 2 if working_type(nest.body.dtype).itemsize > 4 else 1
        written = nest.outer[-1]
        reads = [e.sizes[0] for e in nest.exprs if isinstance(e, Read) and e is not nest.target]

        def suits(index: Index) -> bool:
            return all(stride_along(offset, index) in (0, 1) for offset in reads)

        if stride_along(nest.target.offset, written) != 1 or suits(written):
            return None
        for index in nest.outer[:-1]:
            filled = product(min(estimate(i.extent), lanes) for i in (index, written))
            moves = any(stride_along(offset, index) == 1 for offset in reads)
            if moves and suits(index) and estimate(filled) >= max(3, lanes // 3) * lanes:
                return cls(nest, index, written, lanes)
        return None

    @property
    def _counts(self) -> dict[Index, Size]:
        sides = dict.fromkeys((self.read_along, self.written_along), self.lanes * _SQUARES)
        return {index: ceil_div(index.extent, sides.get(index, 1)) for index in self.nest.outer}

    @property
    def units(self) -> Size:
        return product(self._counts.values())

    @property
    def unit_cost(self) -> Size:
        elements = product(index.extent for index in self.nest.outer)
        return 10 + elements * (8 + cost_of(self.nest.body)) // (self.units * self.lanes)

    def emit(self, k: TaskBuilder) -> None:
        with k.loop(k.first, k.last) as unit:
            position: dict[Size, Int] = {}
            for index, count in reversed(self._counts.items()):
                unit, position[index] = split(unit, k.size(count))

            def span(index: Index) -> tuple[Int, Int, int]:
                first = position.pop(index) * (self.lanes * _SQUARES)
                return first, k.min(first + self.lanes * _SQUARES, k.size(index.extent)), self.lanes

            reading, writing = span(self.read_along), span(self.written_along)
            at = Emitter(k).at(dict(reversed(position.items())))
            with k.loop(*reading) as read, k.loop(*writing) as written:
                self._either_square(k, at, read, written)

    def _either_square(self, k: TaskBuilder, at: Emitter, read: Value, written: Value) -> None:
        if cost_of(self.nest.body) > _DEAREST_UNROLLED:
            self._square(k, at, read, written)
            return
        # A ragged last square is moved back, and repeats some of its neighbour's elements.
        spares = [index.extent - self.lanes for index in (self.read_along, self.written_along)]
        least = minimum(*spares)
        if not nonnegative(-least - 1):
            with k.when(k.value(k.size(least)) >= 0):
                self._whole_square(k, at, *map(k.min, (read, written), map(k.size, spares)))
        if not nonnegative(least):
            with k.when(k.value(k.size(least)) < 0):
                self._square(k, at, read, written)

    def _whole_square(self, k: TaskBuilder, at: Emitter, read: Int, written: Int) -> None:
        """It stays in registers."""
        across, down, lanes = self.read_along, self.written_along, self.lanes
        rows = [at.at({down: written + n}).vector(across, read, lanes) for n in range(lanes)]
        columns = transposed([row.value(self.nest.body).splat(lanes) for row in rows])
        for n, column in enumerate(columns):
            at.at({across: read + n}).vector(down, written, lanes).store(self.nest.target, column)

    def _square(self, k: TaskBuilder, at: Emitter, read: Int, written: Int) -> None:
        lanes, dtype = self.lanes, working_type(self.nest.body.dtype)
        square = k.scratch(storage_type(dtype), lanes * lanes)

        def side(index: Index, first: Int) -> Int:
            ragged = index.extent % lanes != 0
            return k.min(lanes, k.size(index.extent) - first) if ragged else lanes

        height, width = side(self.written_along, written), side(self.read_along, read)
        with k.loop(0, height) as row:

            def fill(vector: Emitter, _: Int) -> None:
                bits = to_storage(vector.value(self.nest.body), dtype)
                square.store(row * lanes, bits.splat(lanes))

            line = at.at({self.written_along: written + row})
            k.one_vector(line, self.read_along, read, width, fill, lanes)
        rows = [square.load(n * lanes, lanes) for n in range(lanes)]
        for n, column in enumerate(transposed(rows)):
            square.store(n * lanes, column)
        with k.loop(0, width) as column:

            def store(vector: Emitter, _: Int) -> None:
                bits = square.load(column * lanes, lanes)
                vector.store(self.nest.target, from_storage(bits, dtype))

            line = at.at({self.read_along: read + column})
            k.one_vector(line, self.written_along, written, height, store, lanes)
