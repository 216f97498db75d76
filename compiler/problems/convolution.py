"""Convolutions, as all providers see them. Their results are stored as NHWC."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from mortise.compiler.ir.anchors import Conv, Window, window_sources
from mortise.compiler.ir.quantised_anchors import QuantisedConv
from mortise.compiler.ir.scalar import Expr, Read, constant, in_bounds, substitute, when
from mortise.compiler.problems.gemm import GemmProblem
from mortise.compiler.problems.k_groups import in_words, k_group_of, word_of
from mortise.compiler.schedule.layout import Binding, Layout, typical_stride
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Index, Size, maximum, minimum, nonnegative, product

FEW_CHANNELS = 8
"""An input with up to this many, such as an RGB image, is not worth transposing to NHWC."""


@dataclass(frozen=True)
class ConvProblem(GemmProblem):
    """An implicit GEMM: a batch is a group, a row is an output pixel, and `k` is a channel."""

    windows: tuple[Window, ...]
    groups: int
    padding: Expr
    """The value that stands outside the input."""

    @classmethod
    def of(cls, step: Step, conv: Conv | QuantisedConv) -> ConvProblem:
        x, weights, *padding = step.operands
        filters, channels, *window = weights.output.shape
        per_group = filters // conv.groups
        matrix = weights.rearranged(
            (conv.groups, *window, channels, per_group),
            lambda at: weights.at((at[0] * per_group + at[-1], at[-2], *at[1:-2])),
        )
        return cls(
            (step,),
            left=x,
            rights=(matrix,),
            batch_shape=(conv.groups,),
            row_shape=(step.output.shape[0], *step.output.shape[2:]),
            windows=conv.windows,
            groups=conv.groups,
            padding=padding[0].body if padding else constant(0, x.output.dtype),
        )

    @property
    def depth_axis(self) -> int:
        return 1

    @property
    def has_few_channels(self) -> bool:
        return estimate(self.left.output.shape[1]) <= FEW_CHANNELS

    def reads_nhwc(self, layout: Layout) -> bool:
        """Whether all that the input is computed from has its channels next to each other."""
        channel = self.left.output.position[1]
        return not isinstance(channel, Index) or all(
            typical_stride(layout.offset(load.tensor, load.sizes), channel) == 1
            for load in self.left.loads
            if channel in load.indices
        )

    def is_depthwise(self, longest: int) -> bool:
        """Depthwise kernels unroll the window's last axis, so it may be at most this long."""
        length = self.windows[-1].length
        is_short = isinstance(length, int) and length <= longest
        return is_short and self.groups > 1 and self.depth == self.widths[0] == 1

    @property
    def is_padded(self) -> bool:
        """Whether a window may reach outside the input."""
        axes = zip(self.windows, self.row_shape[1:], self.left.output.shape[2:], strict=True)
        return any(
            w.before != 0
            or not (n == (have - w.reach) // w.stride + 1 or nonnegative(have - _covered(w, n)))
            for w, n, have in axes
        )

    def _sources(self, taps: Shape) -> Shape:
        return window_sources(self.windows, self.row_position[1:], taps)

    def is_inside(self, taps: Shape) -> Expr:
        """Whether the row's window has an element of the input, and not padding, at these taps."""
        return in_bounds(self._sources(taps), self.left.output.shape[2:])

    def left_at(self, taps: Shape, k: Size) -> Expr:
        channel = self.batch_position[0] * (self.left.output.shape[1] // self.groups) + k
        return self.left.at((self.row_position[0], channel, *self._sources(taps)))

    def output_position(self, column: Size) -> Shape:
        image, *pixel = self.row_position
        return image, self.batch_position[0] * self.widths[0] + column, *pixel

    def with_left_in_words(self) -> Self:
        padding = word_of([self.padding] * k_group_of(self.dtype))
        return replace(self, left=in_words(self.left, 1, self.groups), padding=padding)

    def with_explicit_padding(self) -> Self:
        """The same convolution of an input that holds its padding."""
        x, windows = self.left, self.windows

        def element(at: Shape) -> Expr:
            sources = [index - w.before for index, w in zip(at[2:], windows, strict=True)]
            inside = in_bounds(sources, x.output.shape[2:])
            return when(inside, x.at((*at[:2], *sources)), self.padding)

        shape = *x.output.shape[:2], *map(_covered, windows, self.row_shape[1:])
        unpadded = tuple(replace(window, before=0) for window in windows)
        return replace(self, left=x.rearranged(shape, element), windows=unpadded)

    def depthwise_weights(self) -> Step:
        """As `[*taps, channels]`."""
        matrix = self.rights[0]
        shape = *self.tap_shape, self.groups
        return matrix.rearranged(shape, lambda at: matrix.at((at[-1], *at[:-1], 0, 0)))


def _covered(window: Window, outputs: Size) -> Size:
    return (outputs - 1) * window.stride + window.reach


@dataclass(frozen=True)
class DepthwiseLoops:
    """The loop indices of a depthwise convolution, and what it reads and writes at them."""

    rows: tuple[Index, ...]
    """The batch, and all spatial axes of the output but the last."""
    pixel: Index
    """The last axis of the output."""
    channel: Index
    taps: tuple[Index, ...]
    sources: tuple[Index, ...]
    """The spatial axes of the input."""
    windows: tuple[Window, ...]
    element: Expr
    """The input at `sources`."""
    padding: Expr
    body: Expr
    target: Read

    @classmethod
    def of(cls, conv: ConvProblem, bind: Binding) -> DepthwiseLoops:
        step, rank = conv.step, conv.step.output.rank
        extents = *step.output.shape, *conv.tap_shape, *conv.left.output.shape[2:]
        indices = tuple(Index(number, extent) for number, extent in enumerate(extents))
        at, sources = indices[:rank], indices[2 * rank - 2 :]
        return cls(
            rows=(at[0], *at[2:-1]),
            pixel=at[-1],
            channel=at[1],
            taps=indices[rank : 2 * rank - 2],
            sources=sources,
            windows=conv.windows,
            element=bind(conv.left.at((*at[:2], *sources))),
            padding=bind(conv.padding),
            body=bind(step.at(at)),
            target=bind.element(step.output, at),
        )

    @property
    def window_size(self) -> Size:
        return product(tap.extent for tap in self.taps)

    def input_row(self, taps: Shape, *, clamped: bool = False) -> tuple[Expr, Expr]:
        """For taps along all axes but the last: whether that row exists, and its element.

        With `clamped`, the element of a row that is padding is that of the nearest real row.
        """
        place = window_sources(self.windows[:-1], self.rows[1:], taps)
        lengths = [index.extent for index in self.sources[:-1]]
        near = (minimum(maximum(i, 0), n - 1) for i, n in zip(place, lengths, strict=True))
        element = substitute(self.element, self.sources[:-1], near if clamped else place)
        return in_bounds(place, lengths), element

    def uses(self, pixels: int) -> dict[int, list[tuple[int, int]]]:
        """For neighbouring outputs: by distance along the input, the (pixel, tap) pairs there."""
        window, found = self.windows[-1], dict[int, list[tuple[int, int]]]()
        for pixel in range(pixels):
            for tap in range(estimate(window.length)):
                distance = pixel * window.stride + tap * window.dilation
                found.setdefault(distance, []).append((pixel, tap))
        return dict(sorted(found.items()))
