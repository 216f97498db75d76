"""A depthwise convolution and the pointwise ones round it, a band of image rows at a time.

    unit = (image, band)
        expand:     input rows  -> scratch     the rows shared with the last band are kept
        depthwise:  scratch     -> scratch
        project:    scratch     -> output rows

The wide tensors between them never leave L2. Each member is the kernel that it would be alone:
it is handed a pointer at which the tensor would begin if the band in scratch were part of it.
"""

from dataclasses import dataclass
from functools import cached_property

from mortise.compiler.dtypes import F32
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.sizes.symbolic import Size, ceil_div, maximum, minimum
from mortise.providers.simd.kernels.depthwise import DepthwiseConv
from mortise.providers.simd.kernels.gemm import Gemm
from mortise.providers.simd.kernels.loops import split
from mortise.providers.simd.kernels.task import THREADS, TaskBuilder

_BAND_FLOATS = 32 * 1024
"""Of the depthwise convolution's input. Both bands and all weights have to fit L2."""
_UNITS_PER_THREAD = 4


@dataclass(frozen=True)
class InvertedResidual:
    expand: Gemm | None
    depthwise: DepthwiseConv
    project: Gemm | None
    first_slots: tuple[int, int, int]
    """Where each member's buffers begin among the launch's."""

    @property
    def _images(self) -> Size:
        return self.depthwise.rows[0].extent

    @property
    def _height(self) -> Size:
        return self.depthwise.rows[1].extent

    @cached_property
    def _band(self) -> Size:
        middle = self.depthwise
        row = middle.source.extent * middle.channel.extent * middle.windows[0].stride
        shared = self._images * self._height // (THREADS * _UNITS_PER_THREAD)
        return maximum(minimum(_BAND_FLOATS // row, shared), 1)

    @property
    def units(self) -> Size:
        return self._images * ceil_div(self._height, self._band)

    @property
    def unit_cost(self) -> Size:
        members = [x for x in (self.expand, self.depthwise, self.project) if x]
        return sum(x.units * x.unit_cost for x in members) // self.units

    def emit(self, k: TaskBuilder) -> None:
        middle, band, height = self.depthwise, k.size(self._band), k.size(self._height)
        row = middle.pixel.extent * middle.channel.extent
        narrowed = k.scratch(F32, self._band * row) if self.project else None
        with k.loop(k.first, k.last) as unit:
            image, number = split(unit, k.size(ceil_div(self._height, self._band)))
            top = k.value(number * band)
            first, last = image * height + top, image * height + k.min(top + band, height)
            moved: dict[int, Memory] = {}
            if self.expand:
                continues = k.follows(unit) & (top > 0)
                moved[middle.element.slot] = self._expand(k, self.expand, image, top, continues)
            if narrowed:
                moved[middle.target.slot] = narrowed.at(-first * k.size(row))
            with k.member(self.first_slots[1], moved):
                middle.emit_rows(k, first, last)
            if self.project:
                left = {self.project.left.slot: moved[middle.target.slot]}
                width = k.size(middle.pixel.extent)
                with k.member(self.first_slots[2], left):
                    self.project.emit_rows(k, first * width, last * width)

    def _expand(
        self, k: TaskBuilder, gemm: Gemm, image: Value, top: Int, continues: Value
    ) -> Memory:
        middle, window = self.depthwise, self.depthwise.windows[0]
        height, width = map(k.size, middle.source_shape)
        row = middle.source.extent * middle.channel.extent
        held = (self._band - 1) * window.stride + window.reach
        kept = maximum(window.reach - window.stride, 0)
        rows = k.scratch(F32, held * row + k.lanes)
        start = top * window.stride - k.size(window.before)
        missing = k.variable(start)
        with k.when(continues):
            missing.value += k.size(kept)
            with k.loop(0, k.size(kept * row), k.lanes) as place:
                rows.store(place, rows.load(place + k.size((held - kept) * row), k.lanes))
        whole = rows.at(-(image * height + start) * k.size(row))
        span = k.max(missing.value, 0), k.min(start + k.size(held), height)
        with k.member(self.first_slots[0], {gemm.parts[0].target.slot: whole}):
            gemm.emit_rows(k, *((image * height + end) * width for end in span))
        return whole
