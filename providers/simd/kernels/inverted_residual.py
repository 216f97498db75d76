"""A depthwise convolution and the pointwise ones round it, a band of image rows at a time.

    unit = (image, band)
        expand:     input rows  -> scratch     the rows shared with the last band are kept
        depthwise:  scratch     -> scratch
        project:    scratch     -> output rows

The wide tensors between them never leave L2. Each member is the kernel that it would be alone, and
is given the address at which the whole tensor would begin if the band in scratch were part of it.
"""

from dataclasses import dataclass
from functools import cached_property

from mortise.compiler.dtypes import F32
from mortise.compiler.kernel.builder import Int, Value
from mortise.compiler.schedule.layout import ScratchBuffer
from mortise.compiler.sizes.symbolic import Size, ceil_div, maximum, minimum
from mortise.providers.simd.kernels.depthwise import DepthwiseConv
from mortise.providers.simd.kernels.gemm import Gemm
from mortise.providers.simd.kernels.loops import split
from mortise.providers.simd.kernels.task import THREADS, UNITS_PER_THREAD, TaskBuilder
from mortise.providers.simd.native.caches import Caches

EXPANDED, FILTERED = ScratchBuffer(-1), ScratchBuffer(-2)
"""The input and the output of the depthwise convolution, where a pointwise one is fused there."""


@dataclass(frozen=True)
class InvertedResidual:
    expand: Gemm | None
    depthwise: DepthwiseConv
    project: Gemm | None
    caches: Caches

    @cached_property
    def _band(self) -> Size:
        loops = self.depthwise.loops
        row = loops.sources[-1].extent * loops.channel.extent * loops.windows[0].stride
        shared = self.depthwise.units // (THREADS * UNITS_PER_THREAD)
        return maximum(minimum(self.caches.working_set // F32.itemsize // row, shared), 1)

    @property
    def _bands(self) -> Size:
        return ceil_div(self.depthwise.loops.rows[1].extent, self._band)

    @property
    def units(self) -> Size:
        return self.depthwise.loops.rows[0].extent * self._bands

    @property
    def unit_cost(self) -> Size:
        members = [x for x in (self.expand, self.depthwise, self.project) if x]
        return sum(x.units * x.unit_cost for x in members) // self.units

    def emit(self, k: TaskBuilder) -> None:
        loops, band = self.depthwise.loops, k.size(self._band)
        height, width = k.size(loops.rows[1].extent), k.size(loops.pixel.extent)
        row = loops.pixel.extent * loops.channel.extent
        with k.loop(k.first, k.last) as unit:
            image, number = split(unit, k.size(self._bands))
            top = k.value(number * band)
            first, last = image * height + top, image * height + k.min(top + band, height)
            if self.expand:
                self._expand(k, self.expand, image, top, continues=k.follows(unit) & (top > 0))
            if self.project:
                rows = k.scratch(F32, self._band * row)
                k.scratch_buffers[FILTERED.slot] = rows.at(-first * k.size(row))
            self.depthwise.emit_rows(k, first, last)
            if self.project:
                self.project.emit_rows(k, first * width, last * width)

    def _expand(self, k: TaskBuilder, gemm: Gemm, image: Value, top: Int, continues: Value) -> None:
        loops, window = self.depthwise.loops, self.depthwise.loops.windows[0]
        height, width = (k.size(index.extent) for index in loops.sources)
        row = loops.sources[-1].extent * loops.channel.extent
        held = (self._band - 1) * window.stride + window.reach
        kept = maximum(window.reach - window.stride, 0)
        rows = k.scratch(F32, held * row + k.lanes)
        start = top * window.stride - k.size(window.before)
        missing = k.variable(start)
        with k.when(continues):
            missing.value += k.size(kept)
            with k.loop(0, k.size(kept * row), k.lanes) as place:
                rows.store(place, rows.load(place + k.size((held - kept) * row), k.lanes))
        k.scratch_buffers[EXPANDED.slot] = rows.at(-(image * height + start) * k.size(row))
        span = k.max(missing.value, 0), k.min(start + k.size(held), height)
        gemm.emit_rows(k, *((image * height + end) * width for end in span))
