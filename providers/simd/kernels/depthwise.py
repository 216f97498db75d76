"""Depthwise convolution over NHWC memory: lanes are channels.

A unit is one row of the output. It goes by *runs* of neighbouring pixels, whose sums stay in
registers, so that an input vector is loaded once for all the windows of the run that hold it.
"""

import math
from dataclasses import dataclass

from mortise.compiler.dtypes import F32
from mortise.compiler.kernel.builder import Int
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.kernel.summation import Totals
from mortise.compiler.problems.convolution import DepthwiseLoops
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.symbolic import Size, ceil_div, maximum, minimum, product
from mortise.providers.simd.kernels.task import TaskBuilder, cost_of

_LONGEST_RUN = 8


@dataclass(frozen=True)
class DepthwiseConv:
    loops: DepthwiseLoops
    weights_slot: int
    """As `[channel // lanes, *window, lanes]`."""
    lanes: int

    @property
    def units(self) -> Size:
        return product(index.extent for index in self.loops.rows)

    @property
    def unit_cost(self) -> Size:
        vectors = self.loops.pixel.extent * ceil_div(self.loops.channel.extent, self.lanes)
        return vectors * (self.loops.window_size + cost_of(self.loops.body))

    def emit(self, k: TaskBuilder) -> None:
        self.emit_rows(k, k.first, k.last)

    def emit_rows(self, k: TaskBuilder, first_row: Int, last_row: Int) -> None:
        width, window = self.loops.pixel.extent, self.loops.windows[-1]
        run = _LONGEST_RUN
        if isinstance(width, int):
            run = math.ceil(width / math.ceil(width / run))
        # The runs from `begin` to `end` are whole, and clear of the padding.
        runs = ceil_div(width, run)
        begin = minimum(ceil_div(window.before, window.stride * run), runs)
        clear = (self.loops.sources[-1].extent + window.before - window.reach) // window.stride + 1
        end = maximum(minimum(clear, width) // run, begin)

        with k.loop(first_row, last_row) as unit:
            row = Emitter(k).at(k.position(unit, self.loops.rows))
            if isinstance(begin, int) and isinstance(end, int) and {begin, runs - end} <= {0, 1}:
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
        loops, window = self.loops, self.loops.windows[-1]
        length, (*outer_taps, _), across = estimate(window.length), loops.taps, loops.sources[-1]
        row_exists, element = loops.input_row(tuple(outer_taps))

        def channels(at: Emitter, channel: Int) -> None:
            weights = k.buffer(self.weights_slot, F32).at(channel * k.size(loops.window_size))
            sums = [k.variable(k.value(0, F32, k.lanes)) for _ in range(run)]
            totals = Totals(k, sums, loops.window_size)
            with at.nested_loops(outer_taps) as line, k.when(line.value(row_exists)):
                number: Int = 0
                for index in outer_taps:
                    number = number * k.size(index.extent) + line.indices[index]
                taps = [
                    weights.load((number * length + n) * k.lanes, k.lanes) for n in range(length)
                ]
                for distance, pairs in loops.uses(run).items():
                    source = k.value(first * window.stride + distance - k.size(window.before))
                    value = k.variable(k.value(0, F32, k.lanes))
                    with k.when((source >= 0) & (source < k.size(across.extent)) | (not edge)):
                        value.value = line.at({across: source}).value(element)
                    for pixel, tap in pairs:
                        sums[pixel].value = value.value.multiply_add(taps[tap], sums[pixel].value)
                totals.count(length)
            totals.finish()
            for pixel, total in enumerate(sums):
                with k.when((k.value(first + pixel) < k.size(loops.pixel.extent)) | (not edge)):
                    place = at.at({loops.pixel: first + pixel}).given(0, total.value)
                    place.assign(loops.target, loops.body)

        k.each_vector(row, loops.channel, 0, k.size(loops.channel.extent), channels, unroll=False)
