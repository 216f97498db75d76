"""Depthwise convolution over NHWC memory.

A work-item computes a strip of pixels for a vector of channels, and loads each source pixel once
for all the outputs that use it. Its neighbours take the next channels, so loads are coalesced.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from mortise.compiler.dtypes import F32
from mortise.compiler.ir.scalar import Expr
from mortise.compiler.kernel.builder import Int, Variable
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.kernel.summation import Totals
from mortise.compiler.problems.convolution import DepthwiseLoops
from mortise.compiler.routines.work_group import unravel
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.symbolic import Size, ceil_div, product
from mortise.providers.opencl.kernels.configs import StripConfig
from mortise.providers.opencl.kernels.group import LANES, OpenCLKernel, WorkGroupBuilder


@dataclass(frozen=True)
class StripDepthwiseConv(OpenCLKernel):
    config: StripConfig
    loops: DepthwiseLoops
    weight: Expr

    @property
    def _lanes(self) -> int:
        return LANES if self.loops.channel.extent % LANES == 0 else 1

    @property
    def _strips(self) -> tuple[Size, ...]:
        loops, strips = self.loops, ceil_div(self.loops.pixel.extent, self.config.pixels)
        return *(row.extent for row in loops.rows), strips, loops.channel.extent // self._lanes

    @property
    def grid(self) -> Sequence[Size]:
        return [ceil_div(product(self._strips), self.config.group)]

    @property
    def group_cost(self) -> Size:
        return 4 * self.config.group * self.config.pixels * self._lanes * self.loops.window_size

    def emit(self, k: WorkGroupBuilder) -> None:
        loops, lanes, pixels = self.loops, self._lanes, self.config.pixels
        item = k.group_id * self.config.group + k.local_id
        with k.below(item, k.size(product(self._strips))):
            *rows, strip, vector = unravel(item, [k.size(count) for count in self._strips])
            emitter = Emitter(k).at(dict(zip(loops.rows, rows, strict=True)))
            emitter, first = emitter.vector(loops.channel, vector * lanes, lanes), strip * pixels
            sums = [k.variable(k.value(0, F32, lanes)) for _ in range(pixels)]
            totals = Totals(k, sums, loops.window_size)
            row_exists, element = loops.input_row(loops.taps[:-1])
            with emitter.nested_loops(loops.taps[:-1]) as line, k.when(line.value(row_exists)):
                self._add_line(line, element, first, sums)
                totals.count(estimate(loops.taps[-1].extent))
            totals.finish()
            results = k.private(F32, pixels * lanes)
            for number, total in enumerate(sums):
                results.store(number * lanes, total.value)
            with k.unrolled(pixels) as step, k.below(first + step, k.size(loops.pixel.extent)):
                result = results.load(step * lanes, lanes)
                at = emitter.at({loops.pixel: first + step}).given(0, result)
                at.store(loops.target, at.value(loops.body))

    def _add_line(self, line: Emitter, element: Expr, first: Int, sums: list[Variable]) -> None:
        k, window = line.k, self.loops.windows[-1]
        along, across = self.loops.taps[-1], self.loops.sources[-1]
        weights = [line.at({along: n}).value(self.weight) for n in range(estimate(window.length))]
        start = k.value(first * window.stride - k.size(window.before))
        for distance, pairs in self.loops.uses(len(sums)).items():
            source = start + distance
            with k.when((source >= 0) & (source < k.size(across.extent))):
                value = line.at({across: source}).value(element)
                for pixel, tap in pairs:
                    sums[pixel].value = value.multiply_add(weights[tap], sums[pixel].value)
