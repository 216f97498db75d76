"""Pools."""

from collections.abc import Sequence

from mortise.compiler.ir.anchors import Window, window_sources
from mortise.compiler.ir.movement import load_or, reduce
from mortise.compiler.ir.scalar import Expr, size_value
from mortise.compiler.ir.tensor import Tensor, fold, identity_of, tabulate
from mortise.compiler.sizes.formula import Size, ceil_div, maximum, minimum, product
from mortise.compiler.sizes.indexing import Shape
from mortise.ops.arguments import require_rank, widened
from mortise.ops.reductions import average
from mortise.ops.table import op
from mortise.ops.windows import AUTO_PAD, Sliding, slide


def pooled(combine: str, x: Tensor, sliding: Sliding) -> Tensor:
    """Each window combined. Padding takes no part."""
    neutral = identity_of(combine, x.dtype)

    def tap(at: Shape, taps: Shape) -> Expr:
        return load_or(x, (*at[:2], *window_sources(sliding.windows, at[2:], taps)), neutral)

    return fold(combine, (*x.shape[:2], *sliding.lengths), [w.length for w in sliding.windows], tap)


@op("MaxPool", choices=AUTO_PAD)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
) -> Tensor:
    require_rank(x, "the input", 3)
    sliding = slide(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return pooled("maximum", x, sliding)


def _taps_between(window: Window, output: Size, low: Size, high: Size) -> Size:
    start = window.source(output, 0)
    first = maximum(ceil_div(low - start, window.dilation), 0)
    return minimum(ceil_div(high - start, window.dilation), window.length) - first


@op("AveragePool", choices=AUTO_PAD)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    require_rank(x, "the input", 3)
    sliding = slide(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    sums = pooled("add", widened(x), sliding)
    counted = [
        (-window.before, length + after) if count_include_pad else (0, length)
        for window, length, after in zip(sliding.windows, x.shape[2:], sliding.afters, strict=True)
    ]

    def element(at: Shape) -> Expr:
        axes = zip(sliding.windows, at[2:], counted, strict=True)
        count = product(_taps_between(window, index, *bounds) for window, index, bounds in axes)
        return (sums[at] / size_value(count).cast(sums.dtype)).cast(x.dtype)

    return tabulate(sums.shape, element)


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return average(widened(x), range(2, x.rank)).cast(x.dtype)


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reduce("maximum", x, range(2, x.rank))
