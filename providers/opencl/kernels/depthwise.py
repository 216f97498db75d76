"""Depthwise convolution, channels last.

A work-item computes a strip of pixels for a vector of channels, and loads each source pixel once
for all the outputs that use it. Its neighbours take the next channels, so loads are coalesced.
"""

from contextlib import ExitStack
from dataclasses import dataclass

from mortise.compiler.dtypes import F32
from mortise.compiler.ir.anchors import Window
from mortise.compiler.ir.scalar import Expr, Read
from mortise.compiler.kernel.builder import Int, Variable
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.kernel.summation import Totals
from mortise.compiler.routines.work_group import unravel
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.symbolic import Index, Size, ceil_div, product
from mortise.providers.opencl.kernels.configs import StripConfig
from mortise.providers.opencl.kernels.group import LANES, WorkGroupBuilder


@dataclass(frozen=True)
class StripDepthwiseConv:
    strip: StripConfig
    rows: tuple[Index, ...]
    """The batch, and every spatial axis but the last."""
    pixel: Index
    channel: Index
    taps: tuple[Index, ...]
    window: Window
    """Along the last axis, where its length is a number."""
    source: Index
    row_exists: Expr
    element: Expr
    weight: Expr
    body: Expr
    target: Read

    @property
    def _lanes(self) -> int:
        return LANES if self.channel.extent % LANES == 0 else 1

    @property
    def _grid(self) -> tuple[Size, ...]:
        strips = ceil_div(self.pixel.extent, self.strip.pixels)
        return *(row.extent for row in self.rows), strips, self.channel.extent // self._lanes

    @property
    def group_size(self) -> int:
        return self.strip.group

    @property
    def groups(self) -> Size:
        return ceil_div(product(self._grid), self.group_size)

    @property
    def group_cost(self) -> Size:
        taps = product(tap.extent for tap in self.taps)
        return 4 * self.group_size * self.strip.pixels * self._lanes * taps

    def emit(self, k: WorkGroupBuilder) -> None:
        item, lanes, pixels = (
            k.group_id * self.group_size + k.local_id,
            self._lanes,
            self.strip.pixels,
        )
        with k.below(item, k.size(product(self._grid))):
            *rows, strip, vector = unravel(item, [k.size(count) for count in self._grid])
            emitter = Emitter(k).at(dict(zip(self.rows, rows, strict=True)))
            emitter = emitter.vector(self.channel, vector * lanes, lanes)
            first = strip * pixels
            sums = [k.variable(k.value(0, F32, lanes)) for _ in range(pixels)]
            totals = Totals(k, sums, product(tap.extent for tap in self.taps))
            with ExitStack() as loops:
                line = emitter.at(
                    {t: loops.enter_context(k.loop(0, k.size(t.extent))) for t in self.taps[:-1]}
                )
                with k.when(line.value(self.row_exists)):
                    self._add_line(k, line, first, sums)
                    totals.count(estimate(self.window.length))
            totals.finish()
            results = k.private(F32, pixels * lanes)
            for number, total in enumerate(sums):
                results.store(number * lanes, total.value)
            with k.unrolled(pixels) as step, k.below(first + step, k.size(self.pixel.extent)):
                at = emitter.at({self.pixel: first + step})
                at = at.given(0, results.load(step * lanes, lanes))
                at.store(self.target, at.value(self.body))

    def _add_line(
        self, k: WorkGroupBuilder, line: Emitter, first: Int, sums: list[Variable]
    ) -> None:
        window = self.window
        assert isinstance(window.length, int)
        weights = [line.at({self.taps[-1]: n}).value(self.weight) for n in range(window.length)]
        uses: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(len(sums)):
            for tap in range(window.length):
                distance = pixel * window.stride + tap * window.dilation
                uses.setdefault(distance, []).append((pixel, tap))
        start = k.value(first * window.stride - k.size(window.before))
        for distance, pairs in sorted(uses.items()):
            source = start + distance
            with k.when((source >= 0) & (source < k.size(self.source.extent))):
                value = line.at({self.source: source}).value(self.element)
                for pixel, tap in pairs:
                    sums[pixel].value = value.multiply_add(weights[tap], sums[pixel].value)
