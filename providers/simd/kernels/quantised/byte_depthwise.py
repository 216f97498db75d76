"""Depthwise convolution of bytes over channels-last memory: lanes are channels.

A lane's word holds one column of the window, a byte from each of up to four *lines* of the input.
So a 3x3 window takes three dot products, and as it slides along a row of the output, each column
is put together once and then stays in a register.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from mortise.compiler.dtypes import I32, U64
from mortise.compiler.ir.anchors import Window
from mortise.compiler.ir.scalar import Expr, Read
from mortise.compiler.kernel.builder import Int, Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.sizes.symbolic import Index, Size, ceil_div, product
from mortise.providers.simd.kernels.loops import split
from mortise.providers.simd.kernels.quantised.dots import EACH_BYTE, WORD, Dots, relaned
from mortise.providers.simd.kernels.quantised.epilogue import streamlined
from mortise.providers.simd.kernels.task import TaskBuilder, cost_of


@dataclass(frozen=True)
class Line:
    exists: Expr
    """Whether it is more than padding."""
    element: Expr
    """Of this line or, if that does not exist, of any other."""


@dataclass(frozen=True)
class QuantisedDepthwiseConv:
    rows: tuple[Index, ...]
    """The batch, and all spatial axes of the output but the last."""
    pixel: Index
    channel: Index
    window: Window
    """Along the last axis."""
    source: Index
    """The last axis of the input."""
    lines: tuple[Line, ...]
    padding: Expr
    weights_slot: int
    """As words: `[channel // lanes, line // 4, tap, lanes]`."""
    body: Expr
    target: Read
    lanes: int

    @property
    def units(self) -> Size:
        return product(index.extent for index in self.rows)

    @property
    def unit_cost(self) -> Size:
        vectors = self.pixel.extent * ceil_div(self.channel.extent, self.lanes)
        return vectors * (len(self.lines) * self.window.stride + cost_of(self.body))

    def emit(self, k: TaskBuilder) -> None:
        with k.loop(k.first, k.last) as unit:
            position: dict[Size, Int] = {}
            rest = unit
            for index in reversed(self.rows):
                rest, position[index] = split(rest, k.size(index.extent))
            row = Emitter(k).at(position)
            padding = (row.value(self.padding).cast(I32) * EACH_BYTE).splat(k.lanes)
            kept = [
                _word([row.value(line.exists).cast(I32) * 0xFF for line in group]).splat(k.lanes)
                for group in _in_words(self.lines)
            ]
            k.each_vector(
                *(row, self.channel, 0, k.size(self.channel.extent)),
                lambda at, channel: self._slide(k, at, channel, padding, kept),
                unroll=False,
            )

    def _slide(
        self, k: TaskBuilder, at: Emitter, channel: Int, padding: Value, kept: list[Value]
    ) -> None:
        """One vector of channels, along a row. `kept` has the bits of the lines that exist."""
        window, dots, lanes = self.window, Dots(k.target), k.lanes
        assert isinstance(window.length, int)
        assert isinstance(window.reach, int)
        taps = [(group, tap) for group in range(len(kept)) for tap in range(window.length)]
        memory = k.buffer(self.weights_slot, I32).at(channel * len(taps))
        weights = [dots.signed(memory.load(n * lanes, lanes)) for n in range(len(taps))]
        start = dots.start(lanes, weights)
        columns = [[k.variable(padding) for _ in kept] for _ in range(window.reach)]

        def fetch(pixel: Int, distance: int) -> None:
            source = k.value(pixel * window.stride + distance - k.size(window.before))
            with k.when(source.bitcast(U64) < k.value(k.size(self.source.extent)).bitcast(U64)):
                place = at.at({self.source: source})
                groups = zip(columns[distance], _in_words(self.lines), kept, strict=True)
                for column, group, bits in groups:
                    word = _interleaved(k, [place.value(x.element).splat(lanes) for x in group])
                    column.value = (word & bits) | (padding & ~bits)
            with k.otherwise():
                for column in columns[distance]:
                    column.value = padding

        shared = max(window.reach - window.stride, 0)
        for distance in range(shared):
            fetch(0, distance)
        body = streamlined(self.body)
        if self.pixel.extent != 1:
            at.hoist(body, [self.pixel])
        with k.loop(0, k.size(self.pixel.extent)) as pixel:
            for distance in range(shared, window.reach):
                fetch(pixel, distance)
            total = start
            for (group, tap), right in zip(taps, weights, strict=True):
                left = dots.unsigned(columns[tap * window.dilation][group].value)
                total = dots.add(total, left, right)
            place = at.at({self.pixel: pixel}).given(0, total)
            place.assign(self.target, body)
            for distance in range(shared):
                for old, new in zip(*columns[distance :: window.stride][:2], strict=True):
                    old.value = new.value


def _in_words(lines: tuple[Line, ...]) -> list[tuple[Line, ...]]:
    return [lines[first : first + WORD] for first in range(0, len(lines), WORD)]


def _word(values: Sequence[Value]) -> Value:
    return reduce(or_, (x.cast(I32) << (8 * number) for number, x in enumerate(values)))


def _interleaved(k: TaskBuilder, lines: Sequence[Value]) -> Value:
    """Words of a byte from each vector. Their other bytes hold anything."""
    if "avx512vbmi" not in k.target.features or len(lines) == 1:
        return _word(lines)
    lanes = lines[0].lanes
    a, b, c, d = (*lines, *lines)[:WORD]
    low, high = a.shuffle(range(2 * lanes), b), c.shuffle(range(2 * lanes), d)
    picks = [min(n, len(lines) - 1) * lanes + lane for lane in range(lanes) for n in range(WORD)]
    return relaned(low.shuffle(picks, high), I32)
