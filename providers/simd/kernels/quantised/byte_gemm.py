"""Products and convolutions of bytes. A step of the sum is a *word* of four.

                   panel: for each step, a word of each column
                 +-------------------------+
            step | b0 b1 b2 b3 | b0 b1 ... |
                 +-------------------------+
row  a0 a1 a2 a3 |     sum     |    sum    |     a row's word is broadcast from where it lies
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from mortise.compiler.dtypes import I32, I64, U8, DType
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Read
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.sizes.symbolic import Index, Size
from mortise.providers.simd.kernels.quantised.dots import WORD, Dots
from mortise.providers.simd.kernels.quantised.product import Block, Place, Product, Tile
from mortise.providers.simd.kernels.task import TaskBuilder
from mortise.providers.simd.native.function import CACHE_LINE, NativeFunction

_MOST_ROWS = 8
"""Each row needs a general register for its address."""
_UNROLL = 2
_SHORT_SUM = 16
"""Up to this many steps, a tile's call and its trip through scratch cost more than they save."""
_SETUP_COST = 0.3
"""Weighs a tile's loads per product against the columns that padding wastes."""


def choose_tile(dots: Dots, columns: int) -> Tile:
    target = dots.target

    def tile_of(vectors: int) -> Tile:
        spare = (vectors + 1) * dots.parts + dots.temporaries
        rows = (target.registers - spare) // vectors - bool(dots.bias)
        return Tile(min(rows, _MOST_ROWS), vectors, target.lanes)

    def cost(tile: Tile) -> float:
        padded = -(-columns // tile.width) * tile.width
        return padded * (1 + _SETUP_COST * (1 / tile.rows + 1 / tile.vectors))

    return min(map(tile_of, range(1, 5 if target.registers > 16 else 3)), key=cost)


def tile_function(dots: Dots, tile: Tile, indirect: bool, height: int) -> NativeFunction:
    """`(addresses, offsets, panel, steps, out, ahead, repairs, starts)`.

    An `indirect` tile finds each word of a row through `offsets`. For each step, one line from
    `ahead` on is prefetched. For a tame panel, `starts` says where its vectors' repairs lie.
    """
    k, lanes = NativeFunction(dots.target), tile.lanes
    addresses, offsets, panel = (k.pointer_argument(dtype) for dtype in (I64, I64, I32))
    steps, out, ahead = k.integer_argument(), k.pointer_argument(I32), k.pointer_argument(U8)
    repairs, starts = k.pointer_argument(I32), k.pointer_argument(I32)
    rows = [k.memory(addresses.load(row), U8) for row in range(height)]
    zero = k.value(0, I32, lanes)
    # What a row of zeros sums to is what the bias of the instruction adds to every row.
    count = height + bool(dots.bias)
    sums = [[k.variable(zero) for _ in range(tile.vectors)] for _ in range(count)]

    def step(first: Value, extra: int) -> None:
        packed = panel.at(first * tile.width).at(extra * tile.width)
        columns = [dots.signed(packed.load(n * lanes, lanes)) for n in range(tile.vectors)]
        k.prefetch(ahead.at(first * CACHE_LINE).at(extra * CACHE_LINE), level=2)
        offset, shift = (offsets.at(first).load(extra), 0) if indirect else (first * WORD, extra)
        for number, totals in enumerate(sums):
            word = rows[number].at(offset).viewed(I32).load(shift) if number < height else zero
            left = dots.unsigned(word.splat(lanes))
            for total, right in zip(totals, columns, strict=True):
                total.value = dots.add(total.value, left, right)
            k.hold(*(total.value for total in totals))

    bulk = steps // _UNROLL * _UNROLL
    with k.loop(0, bulk, _UNROLL) as first:
        for extra in range(_UNROLL):
            step(first, extra)
    with k.loop(bulk, steps) as first:
        step(first, 0)
    for vector in range(tile.vectors if dots.tame else 0):
        begin, end = (starts.load(vector + n).cast(I64) for n in (0, 1))
        with k.loop(begin, end, lanes + 1) as place:
            right = dots.signed(repairs.load(place, lanes))
            number = repairs.load(place + lanes).cast(I64)
            offset = offsets.load(number) if indirect else number * WORD
            for source, totals in zip(rows, sums, strict=True):
                left = dots.unsigned(source.at(offset).viewed(I32).load().splat(lanes))
                totals[vector].value = dots.add(totals[vector].value, left, right)
                k.hold(totals[vector].value)
    for row in range(height):
        for vector, total in enumerate(sums[row]):
            value = total.value - sums[-1][vector].value if dots.bias else total.value
            out.store(row * tile.width + vector * lanes, value)
    return k


@dataclass(frozen=True)
class ByteGemm(Product):
    step: Index
    left: Read
    """The read of a row's first element: a byte, or a whole word."""
    step_offset: Size | None
    """From there to the word at `step`, unless the words are neighbours."""
    panels_slot: int
    """The right operand, as words: `[batch, panel, step, tile.width]`."""
    functions_slot: int
    """The tile functions, by height."""
    repairs_slot: int | None
    """For panels that were tamed; see `planning.quantised.repairs`."""

    @property
    def sum_type(self) -> DType:
        return I32

    @property
    def panel_bytes(self) -> Size:
        return self.step.extent * self.tile.width * WORD

    @property
    def sum_cost(self) -> Size:
        return self.step.extent

    def emit(self, k: TaskBuilder) -> None:
        steps, dots = self.step.extent, Dots(k.target)
        if not isinstance(steps, int) or steps > _SHORT_SUM or dots.parts > 1:
            super().emit(k)
            return

        def by_rows(at: Emitter, block: Block) -> None:
            self.finish(k, at, block, partial(self._short_sums, k, at, block.panel, steps))

        self.each_unit(k, by_rows)

    def _short_sums(
        self, k: TaskBuilder, at: Emitter, number: Int, steps: int, columns: Sequence[Int]
    ) -> Callable[[Value], list[Value]]:
        """The panel stays in registers, and a row's sums go straight into the epilogue."""
        dots, lanes, width = Dots(k.target), k.lanes, self.tile.width
        panel = k.buffer(self.panels_slot, I32).at(number * (steps * width))
        weights = [
            [dots.signed(panel.at(step * width).load(column, lanes)) for step in range(steps)]
            for column in columns
        ]
        starts = [dots.start(lanes, column) for column in weights]
        along = self.step * (WORD // self.left.dtype.itemsize)
        offset = self.left.offset + (along if self.step_offset is None else self.step_offset)

        def sums(row: Value) -> list[Value]:
            totals, left = starts, k.buffer(self.left.slot, self.left.dtype)
            for step in range(steps):
                place = left.at(at.at({self.row: row, self.step: step}).size(offset))
                word = dots.unsigned(place.viewed(I32).load().splat(lanes))
                totals = [dots.add(x, word, w[step]) for x, w in zip(totals, weights, strict=True)]
            return totals

        return sums

    def prepare(self, k: TaskBuilder) -> tuple[Memory, ...]:
        addresses = k.scratch(I64, self.tile.rows)
        if self.step_offset is None:
            return addresses, addresses
        offsets = k.scratch(I64, self.step.extent)
        with k.loop(0, k.size(self.step.extent)) as step:
            offset = Emitter(k).at({self.step: step}).size(self.step_offset)
            offsets.store(step, offset * self.left.dtype.itemsize)
        return addresses, offsets

    def multiply(
        self, k: TaskBuilder, at: Emitter, place: Place, out: Memory, prepared: tuple[Memory, ...]
    ) -> None:
        addresses, offsets = prepared
        left = k.buffer(self.left.slot, self.left.dtype)
        for number in range(self.tile.rows):
            row = place.row + k.min(number, place.height - 1)
            offset = at.at({self.row: row}).size(self.left.offset)
            addresses.store(number, k.address(left.at(offset)))
        steps, nbytes = k.size(self.step.extent), k.size(self.panel_bytes)
        panel = ahead = k.buffer(self.panels_slot, U8).at(place.panel * nbytes)
        if not self.is_resident:  # The first tiles fetch the next panel, a share each.
            fetched = place.rows_done // self.tile.rows * steps * CACHE_LINE
            ahead = panel.at(where(fetched < nbytes, fetched + nbytes, 0))
        function = k.buffer(self.functions_slot, I64).load(place.height - 1)
        repairs = out if self.repairs_slot is None else k.buffer(self.repairs_slot, I32)
        starts = repairs.at(place.panel * self.tile.vectors)
        k.call(function, addresses, offsets, panel, steps, out, ahead, repairs, starts)
