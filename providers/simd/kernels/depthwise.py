"""Depthwise convolution over channels-last memory: lanes are channels.

A unit is one row of the output. It goes by *runs* of neighbouring pixels, whose sums stay in
registers, so that an input vector is loaded once for all the windows of the run that hold it.
"""

import math
from dataclasses import dataclass

from mortise.compiler.dtypes import F32
from mortise.compiler.ir.anchors import Window
from mortise.compiler.ir.scalar import Expr, Read
from mortise.compiler.kernel.builder import Int
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.kernel.summation import Totals
from mortise.compiler.sizes.symbolic import Index, Size, ceil_div, maximum, minimum, product
from mortise.providers.simd.kernels.loops import nested_loops, split
from mortise.providers.simd.kernels.task import TaskBuilder, cost_of

_LONGEST_RUN = 8


@dataclass(frozen=True)
class DepthwiseConv:
    rows: tuple[Index, ...]
    """The batch, and all spatial axes of the output but the last."""
    pixel: Index
    channel: Index
    taps: tuple[Index, ...]
    """The window's axes but the last."""
    windows: tuple[Window, ...]
    source_shape: tuple[Size, ...]
    """The input's spatial axes."""
    source: Index
    """The last axis of the input."""
    row_exists: Expr
    """Whether the input's row for these taps is more than padding."""
    element: Read
    weights_slot: int
    """As `[channel // lanes, *window, lanes]`."""
    body: Expr
    target: Read
    lanes: int

    @property
    def units(self) -> Size:
        return product(index.extent for index in self.rows)

    @property
    def _window_size(self) -> Size:
        return product(tap.extent for tap in self.taps) * self.windows[-1].length

    @property
    def unit_cost(self) -> Size:
        vectors = self.pixel.extent * ceil_div(self.channel.extent, self.lanes)
        return vectors * (self._window_size + cost_of(self.body))

    def emit(self, k: TaskBuilder) -> None:
        self.emit_rows(k, k.first, k.last)

    def emit_rows(self, k: TaskBuilder, first_row: Int, last_row: Int) -> None:
        width, window = self.pixel.extent, self.windows[-1]
        run = _LONGEST_RUN
        if isinstance(width, int):
            run = math.ceil(width / math.ceil(width / run))
        # The runs from `begin` to `end` are whole, and clear of the padding.
        runs = ceil_div(width, run)
        begin = minimum(ceil_div(window.before, window.stride * run), runs)
        clear = (self.source.extent + window.before - window.reach) // window.stride + 1
        end = maximum(minimum(clear, width) // run, begin)

        with k.loop(first_row, last_row) as unit:
            position: dict[Size, Int] = {}
            rest = unit
            for index in reversed(self.rows):
                rest, position[index] = split(rest, k.size(index.extent))
            row = Emitter(k).at(position)
            if (
                isinstance(begin, int)
                and isinstance(end, int)
                and begin < 2
                and runs - end in (0, 1)
            ):
                # At constant positions the tests for padding fold away.
                for number in range(begin):
                    self._run(k, row, number * run, run, edge=True)
                with k.loop(begin * run, end * run, run) as first:
                    self._run(k, row, first, run, edge=False)
                for number in range(end, end + (runs != end)):
                    self._run(k, row, number * run, run, edge=True)
                return
            with k.loop(0, k.size(runs)) as count:
                with k.when((count >= k.size(begin)) & (count < k.size(end))):
                    self._run(k, row, count * run, run, edge=False)
                with k.otherwise():
                    self._run(k, row, count * run, run, edge=True)

    def _run(self, k: TaskBuilder, row: Emitter, first: Int, run: int, *, edge: bool) -> None:
        window = self.windows[-1]
        assert isinstance(window.length, int)
        length = window.length
        # Which (pixel of the run, tap) pairs use each input column, counted from the first.
        users: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(run):
            for tap in range(length):
                users.setdefault(pixel * window.stride + tap * window.dilation, []).append(
                    (pixel, tap)
                )

        def channels(at: Emitter, channel: Int) -> None:
            weights = k.buffer(self.weights_slot, F32).at(channel * k.size(self._window_size))
            sums = [k.variable(k.value(0, F32, k.lanes)) for _ in range(run)]
            totals = Totals(k, sums, self._window_size)
            with nested_loops(k, at, self.taps) as line, k.when(line.value(self.row_exists)):
                number: Int = 0
                for index in self.taps:
                    number = number * k.size(index.extent) + line.indices[index]
                taps = [
                    weights.load((number * length + n) * k.lanes, k.lanes) for n in range(length)
                ]
                for distance, pairs in sorted(users.items()):
                    source = k.value(first * window.stride + distance - k.size(window.before))
                    value = k.variable(k.value(0, F32, k.lanes))
                    inside = (source >= 0) & (source < k.size(self.source.extent))
                    with k.when(inside | (not edge)):
                        value.value = line.at({self.source: source}).value(self.element)
                    for pixel, tap in pairs:
                        sums[pixel].value = value.value.multiply_add(taps[tap], sums[pixel].value)
                totals.count(length)
            totals.finish()
            for pixel, total in enumerate(sums):
                with k.when((k.value(first + pixel) < k.size(self.pixel.extent)) | (not edge)):
                    place = at.at({self.pixel: first + pixel}).given(0, total.value)
                    place.assign(self.target, self.body)

        k.each_vector(row, self.channel, 0, k.size(self.channel.extent), channels, unroll=False)
