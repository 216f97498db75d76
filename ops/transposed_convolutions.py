"""ConvTranspose and Col2Im, which add each element to a window of the result."""

import operator
from collections.abc import Sequence
from itertools import product as combinations
from typing import NamedTuple

from mortise.compiler.dtypes import BOOL, working_type
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.anchors import WORTH_A_GUARD, Window, convolve
from mortise.compiler.ir.interpreter import precomputed
from mortise.compiler.ir.movement import concatenate
from mortise.compiler.ir.scalar import Expr, at_least, constant, in_bounds, when
from mortise.compiler.ir.tensor import Tensor, fold, full, settled, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape, dense_strides, flatten, unflatten
from mortise.compiler.sizes.symbolic import Size, maximum, minimum, nonnegative, product
from mortise.ops.arguments import sizes_of, widened
from mortise.ops.checks import divided, require_count, require_rank, require_shape
from mortise.ops.table import op
from mortise.ops.windows import (
    AUTO_PAD,
    WindowAttributes,
    per_axis,
    require_one_padding,
    slide,
    steps_per_axis,
    window_of,
)

_FEW_PHASES = 8
"""Up to this many may each get a convolution of their own, at the price of more kernels."""
_ENOUGH_FILTERS = 16
"""With fewer, one phase alone leaves more vector lanes idle than its missing taps would waste."""


class _Phases(NamedTuple):
    """One axis of a transposed convolution, as an ordinary one with a filter for each phase.

    The outputs that lie a whole number of strides apart form a phase. They use the same taps.
    """

    forward: Window
    """From an input and a tap to an output."""
    window: Window
    length: Size
    """Of the ordinary convolution's result."""
    skipped: Size
    """How many outputs come before the first that is wanted."""

    def tap(self, phase: Size, step: Size) -> tuple[Size, Expr]:
        """The tap at one step of a phase's window, and whether there is any."""
        window, forward = self.window, self.forward
        offset = (window.length - 1 - step) * window.dilation * forward.stride + phase
        tap = offset // forward.dilation
        return tap, at_least(0, offset % forward.dilation) & at_least(forward.length - 1, tap)

    def trimmed(self, phase: Size) -> "_Phases":
        """For one phase alone: without the first steps of the window, where it has no taps."""
        window = self.window
        while (
            nonnegative(window.length - 2)
            and nonnegative(window.before - window.dilation)
            and self._replace(window=window).tap(phase, 0)[1] is constant(False, BOOL)
        ):
            window = Window(window.length - 1, 1, window.dilation, window.before - window.dilation)
        return self._replace(window=window)


def _phases(forward: Window, wanted: Size) -> _Phases:
    stride = forward.stride
    dilation = forward.dilation // stride if forward.dilation % stride == 0 else 1
    back = (forward.reach - 1) // stride
    first = minimum(forward.before // stride, back)
    window = Window(back // dilation + 1, 1, dilation, back - first)
    skipped = forward.before - first * stride
    return _Phases(forward, window, (skipped + wanted - 1) // stride + 1, skipped)


@op("ConvTranspose", choices=AUTO_PAD)
def conv_transpose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    window: WindowAttributes,
    group: int = 1,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
) -> Tensor:
    kernel = window_of(x, weights, window.kernel_shape)
    guards.require_equal(x.shape[1], weights.shape[0], "the channels of the input and the filters")
    divided(x.shape[1], group, "{} channels cannot form {} groups")
    rank, auto_pad = len(kernel), window.auto_pad
    strides = steps_per_axis(window.strides, rank, "strides")
    dilations = steps_per_axis(window.dilations, rank, "dilations")
    require_one_padding(window)
    pads = per_axis(window.pads, 2 * rank, "pads", 0)
    extras = per_axis(output_padding, rank, "output_padding", 0)
    if output_shape:  # Some exporters count the batch and the channels in.
        given = output_shape[2:] if len(output_shape) == x.rank else output_shape
        output_shape = per_axis(given, rank, "output_shape", 0)
    axes, lengths = [], []
    for axis, (have, stride) in enumerate(zip(x.shape[2:], strides, strict=True)):
        reach = Window(kernel[axis], stride, dilations[axis]).reach
        whole = (have - 1) * stride + reach + extras[axis]
        before: Size = pads[axis]
        length = whole - before - pads[rank + axis]
        if output_shape or auto_pad.startswith("SAME"):
            length = output_shape[axis] if output_shape else minimum(have * stride, whole)
            before = (maximum(whole - length, 0) + (auto_pad != "SAME_UPPER")) // 2
        if extras[axis] >= max(stride, dilations[axis]):
            raise InvalidArgument(
                f"output_padding={list(extras)} has to be less than the strides or the dilations"
            )
        longest = whole + max(stride - 1 - extras[axis], 0)
        if guards.is_less(longest, length) or guards.is_less(length, 1):
            raise InvalidArgument(
                f"an input of {guards.describe(x.shape)} cannot give {guards.hint(length)} "
                f"elements along axis {axis + 2}; check output_shape and pads"
            )
        if kernel[axis] != 1 and dilations[axis] == 1 and _is_single(have, weights):
            stride = guards.pin(kernel[axis])  # Each tap is then a phase, and meets no padding.
        axes.append(_phases(Window(kernel[axis], stride, dilations[axis], before), length))
        lengths.append(length)
    shape = settled((x.shape[0], weights.shape[1] * group, *lengths))
    if bias is not None:
        require_shape(bias, shape[1:2], "the bias")
    if 0 in shape:
        return full(shape, 0, x.dtype)
    return _transposed(x, weights, bias, group, axes, shape)


def _is_single(length: Size, weights: Tensor) -> bool:
    """There is no guard for longer inputs, whose code serves a single element too."""
    is_large = guards.hint(weights.size) >= WORTH_A_GUARD
    return is_large and guards.hint(length) == 1 and guards.is_equal(length, 1)


def _transposed(
    x: Tensor, weights: Tensor, bias: Tensor | None, groups: int, axes: list[_Phases], shape: Shape
) -> Tensor:
    """Convolve with the filters of all phases, and interleave the results by a view."""
    strides = tuple(axis.forward.stride for axis in axes)
    channels, filters = weights.shape[0] // groups, weights.shape[1]
    wide = widened(x)

    def convolved(axes: list[_Phases], first: Shape, count: Shape) -> Tensor:
        """For a block of phases. In NHWC memory, that is the output's order."""
        grid, windows = (groups, *count, filters), tuple(axis.window for axis in axes)

        def weight(at: Shape) -> Expr:
            group, *phase, number = unflatten(at[0], grid)
            taps, exists = [], constant(True, BOOL)
            for axis, start, index, step in zip(axes, first, phase, at[2:], strict=True):
                tap, there = axis.tap(start + index, step)
                taps.append(tap)
                exists &= there
            value = weights[group * channels + at[1], number, *taps]
            return when(exists, value.cast(wide.dtype), 0)

        stacked = tabulate((product(grid), channels, *(w.length for w in windows)), weight)
        y = convolve(wide, stacked, windows, tuple(axis.length for axis in axes), groups)
        if bias is None:
            return y.cast(x.dtype)

        def offset(at: Shape) -> Expr:
            group, *_, number = unflatten(at[0], grid)
            return bias[(group * filters + number,)].cast(wide.dtype)

        return (y + precomputed(tabulate((y.shape[1], *[1] * len(axes)), offset))).cast(x.dtype)

    phases = list(combinations(*map(range, strides)))
    depthwise = groups > 1 and channels == filters == 1
    # Where the stride does not divide the kernel, some phases have fewer taps than others.
    ragged = any(axis.trimmed(axis.forward.stride - 1) != axis for axis in axes)
    wide_enough = nonnegative(filters - _ENOUGH_FILTERS)
    apart = len(phases) <= _FEW_PHASES and (depthwise or (ragged and wide_enough))
    if apart:
        pieces = [convolved(list(map(_Phases.trimmed, axes, p)), p, (1,) * len(p)) for p in phases]
        y = concatenate(pieces, 1)
    else:
        y = convolved(axes, phases[0], strides)

    def element(at: Shape) -> Expr:
        moved = [index + axis.skipped for index, axis in zip(at[2:], axes, strict=True)]
        phase = flatten(list(map(operator.mod, moved, strides)), dense_strides(strides))
        group, number = unflatten(at[1], (groups, filters))
        block = phase * groups + group if apart else group * len(phases) + phase
        return y[at[0], block * filters + number, *map(operator.floordiv, moved, strides)]

    return tabulate(shape, element)


@op("Col2Im", choices={"auto_pad": (), "kernel_shape": ()})
def columns_to_image(
    x: Tensor, image_shape: Tensor, block_shape: Tensor, *, window: WindowAttributes
) -> Tensor:
    require_rank(x, "the input", 3, 3)
    image, block = settled(sizes_of(image_shape)), tuple(sizes_of(block_shape))
    require_count(len(block), len(image), "block lengths")
    windows, counts, _ = slide(image, block, window)
    area = product(block)
    channels = x.shape[1] // area
    require_shape(x, (x.shape[0], channels * area, product(counts)), "the input")

    def term(at: Shape, taps: Shape) -> Expr:
        places, lands = [], constant(True, BOOL)
        for axis, index, tap in zip(windows, at[2:], taps, strict=True):
            start = index - axis.source(0, tap)
            places.append(start // axis.stride)
            lands &= at_least(0, start % axis.stride)
        row = at[1] * area + flatten(taps, dense_strides(block))
        value = x[at[0], row, flatten(places, dense_strides(counts))].cast(working_type(x.dtype))
        return when(lands & in_bounds(places, counts), value, 0)

    combine = "or" if x.dtype == BOOL else "add"
    return fold(combine, (x.shape[0], channels, *image), block, term).cast(x.dtype)
