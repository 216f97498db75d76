"""Pools."""

import functools
import operator
from collections.abc import Mapping

from mortise.compiler.ir.anchors import Window, window_sources
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import load_or, reduce, replaced
from mortise.compiler.ir.scalar import Expr, in_bounds, size_value, trusted_position
from mortise.compiler.ir.tensor import Tensor, fold, identity_of, tabulate
from mortise.compiler.sizes.indexing import Shape, dense_strides, flatten, unflatten
from mortise.compiler.sizes.symbolic import Size, ceil_div, maximum, minimum, nonnegative, product
from mortise.ops.arguments import widened
from mortise.ops.checks import require_rank
from mortise.ops.reductions import average, p_norm
from mortise.ops.table import op
from mortise.ops.windows import AUTO_PAD, PoolAttributes, Sliding, slide


def _slide(x: Tensor, window: PoolAttributes, *, same_is_undilated: bool = True) -> Sliding:
    """Pools slide as in onnxruntime, except that ONNX's suite has AveragePool use its dilations."""
    return slide(_image(x), window.kernel_shape, window, same_is_undilated=same_is_undilated)


def _image(x: Tensor) -> Shape:
    require_rank(x, "the input", 3)
    return x.shape[2:]


def pooled(combine: str, x: Tensor, sliding: Sliding) -> Tensor:
    """Each window combined. Padding takes no part."""
    windows = dict(enumerate(sliding.windows, 2))
    shape, taps = (*x.shape[:2], *sliding.lengths), [w.length for w in sliding.windows]
    overlap = all(w.stride == 1 for w in sliding.windows)
    if not overlap or not nonnegative(product(taps) - 2 * sum(taps) - 1):
        return _along_axes(combine, x, windows, shape)
    for axis, window in windows.items():  # Large windows share the results of their rows.
        x = _along_axes(combine, x, {axis: window}, replaced(x.shape, axis, shape[axis]))
    return x


def _along_axes(combine: str, x: Tensor, windows: Mapping[int, Window], shape: Shape) -> Tensor:
    neutral = identity_of(combine, x.dtype)

    def tap(at: Shape, taps: Shape) -> Expr:
        for (axis, window), number in zip(windows.items(), taps, strict=True):
            at = replaced(at, axis, window.source(at[axis], number))
        return load_or(x, at, neutral)

    return fold(combine, shape, [window.length for window in windows.values()], tap)


def _winners(x: Tensor, best: Tensor, sliding: Sliding, column_major: bool) -> Tensor:
    """The flat index in `x` of each window's first maximum; -1 for a window of padding alone."""
    image = x.shape[2:]
    area = product(image)

    def tap(at: Shape, taps: Shape) -> Expr:
        sources = window_sources(sliding.windows, at[2:], taps)
        value = load_or(x, (*at[:2], *sources), 0)
        wins = in_bounds(sources, image) & (value.equals(best[at]) | value.is_nan())
        return where(wins, size_value(flatten(sources, dense_strides(image))), size_value(area))

    firsts = fold("minimum", best.shape, [w.length for w in sliding.windows], tap)

    def element(at: Shape) -> Expr:
        offset = trusted_position(firsts[at], area + 1)
        if column_major and area != 0:
            strides = dense_strides(image, range(len(image))[::-1])
            offset = flatten(unflatten(offset, image), strides)
        index = size_value((at[0] * x.shape[1] + at[1]) * area + offset)
        return where(firsts[at] < size_value(area), index, -1)

    return tabulate(best.shape, element)


@op("MaxPool", choices=AUTO_PAD)
def max_pool(
    x: Tensor, *, window: PoolAttributes, storage_order: int = 0, output_count: int
) -> list[Tensor]:
    sliding = _slide(x, window)
    best = pooled("maximum", x, sliding)
    return [best] if output_count == 1 else [best, _winners(x, best, sliding, bool(storage_order))]


def _taps_between(window: Window, output: Size, low: Size, high: Size) -> Size:
    start = window.source(output, 0)
    first = maximum(ceil_div(low - start, window.dilation), 0)
    count = minimum(ceil_div(high - start, window.dilation), window.length) - first
    # A dilated window can step over the whole image. Its average is then 0.
    return maximum(count, 1) if window.dilation > 1 else count


@op("AveragePool", choices=AUTO_PAD)
def average_pool(x: Tensor, *, window: PoolAttributes, count_include_pad: int = 0) -> Tensor:
    sliding = _slide(x, window, same_is_undilated=False)
    sums = pooled("add", widened(x), sliding)
    counted = [
        (-window.before, length + after) if count_include_pad else (0, length)
        for window, length, after in zip(sliding.windows, x.shape[2:], sliding.afters, strict=True)
    ]

    def element(at: Shape) -> Expr:
        axes = zip(sliding.windows, at[2:], counted, strict=True)
        counts = (_taps_between(window, index, *bounds) for window, index, bounds in axes)
        # Each factor follows one index, so a loop over another does not compute it again.
        factors = (size_value(count).cast(sums.dtype) for count in counts)
        return (sums[at] / functools.reduce(operator.mul, factors)).cast(x.dtype)

    return tabulate(sums.shape, element)


@op("LpPool", choices=AUTO_PAD)
def lp_pool(x: Tensor, *, window: PoolAttributes, p: float = 2) -> Tensor:
    sliding = _slide(x, window)
    return p_norm(widened(x), p, lambda powers: pooled("add", powers, sliding)).cast(x.dtype)


def _spatial_axes(x: Tensor) -> range:
    return range(2, 2 + len(_image(x)))


@op("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    y = p_norm(widened(x), p, lambda powers: reduce("add", powers, _spatial_axes(x)))
    return y.cast(x.dtype)


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return average(widened(x), _spatial_axes(x)).cast(x.dtype)


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reduce("maximum", x, _spatial_axes(x))
