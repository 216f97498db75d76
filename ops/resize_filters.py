"""Resize's linear and cubic modes.

Floats are filtered one axis at a time, in the cheapest order. For integers the order and the
rounding decide the result, so the types that onnxruntime has kernels for follow its steps.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

from mortise.compiler.dtypes import F32, I8, I32, I64, INTEGERS, U8, DType, highest, lowest
from mortise.compiler.ir import movement
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.interpreter import precomputed
from mortise.compiler.ir.movement import replaced
from mortise.compiler.ir.procedures import scan
from mortise.compiler.ir.scalar import Expr, at_least, constant, size_value, trusted_position
from mortise.compiler.ir.tensor import Tensor, fold, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, product
from mortise.ops.interpolation import RADIUS, blending_type, clamped, rounded_away, weight_at
from mortise.ops.resize_axes import Stretch

_LINEAR_BITS = 10
"""The fractional bits of a linear weight, for 8-bit images with their channels last."""
_FILTER_BITS = 22
"""The fractional bits of any other filter's weight for 8-bit elements."""
_LONGEST_UNROLLED_SUM = 32
_SPARE_WEIGHT = 2.0**-64
"""A tap beyond an antialiasing filter reads the nearest element again, with this weight. So it
brings in no NaN from outside the filter, and makes none of an infinity inside."""

_added: Callable[[Iterable[Expr]], Expr] = partial(reduce, Expr.__add__)


class Filter(NamedTuple):
    mode: str
    cubic_slope: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False


def filtered(x: Tensor, stretches: Mapping[int, Stretch], shaping: Filter) -> Tensor:
    is_plain = shaping.mode == "linear" and not shaping.antialias
    plane = _plane(x.rank, {axis for axis, one in stretches.items() if not one.is_unit})
    if x.dtype in (I8, U8, I32) and is_plain and plane:
        others = {axis: one for axis, one in stretches.items() if axis not in plane}
        return _truncated(_in_floats(x, others, shaping), stretches, plane)
    if shaping.antialias or (shaping.mode == "cubic" and plane == (1, 2)):
        # onnxruntime's kernel for these passes over any axis that keeps its length.
        kept = {n for n, one in stretches.items() if not one.crop and _keeps_length(one)}
        stretches = {axis: one for axis, one in stretches.items() if axis not in kept}
    if x.dtype in (I8, U8, I32) and not is_plain:
        for axis in sorted(stretches, reverse=True):
            x = _rounded_pass(x, axis, stretches[axis], shaping)
        return x
    return _in_floats(x, stretches, shaping)


def _in_floats(x: Tensor, stretches: Mapping[int, Stretch], shaping: Filter) -> Tensor:
    if not stretches:
        return x
    y = x.cast(blending_type(x.dtype))
    # Shrink first, and leave the last axis, whose reads are gathers, the least to do.
    shrinking = [n for n in sorted(stretches) if estimate(stretches[n].want) < estimate(x.shape[n])]
    for axis in [*shrinking, *sorted(stretches.keys() - shrinking, reverse=True)]:
        y = _blended(y, axis, *_taps(stretches[axis], shaping, y.dtype))
    return _saturated(y.call("rint"), x.dtype) if x.dtype in INTEGERS else y.cast(x.dtype)


def _keeps_length(stretch: Stretch) -> bool:
    return guards.is_equal(stretch.want, stretch.have)


def _plane(rank: int, axes: set[int]) -> tuple[int, ...] | None:
    """The axes of the image or volume that onnxruntime sees, if it supports resizing these."""
    layouts: dict[int, list[tuple[int, ...]]]
    layouts = {2: [(0, 1)], 3: [(0, 1, 2)], 4: [(2, 3), (1, 2)], 5: [(2, 3, 4)]}
    return next((plane for plane in layouts.get(rank, ()) if axes <= set(plane)), None)


def _saturated(whole: Tensor, dtype: DType) -> Tensor:
    held = whole.maximum(lowest(dtype)).cast(dtype)
    return where(whole >= highest(dtype), highest(dtype), held)


def _taps(
    stretch: Stretch, shaping: Filter, real: DType, *, merge_edges: bool = False
) -> tuple[Tensor, Tensor]:
    """The positions and the weights, each `[taps, new length]`."""
    radius: Size = RADIUS[shaping.mode]
    if shaping.antialias:
        radius = stretch.widened_radius(RADIUS[shaping.mode])
    shape, last = (2 * radius, stretch.want), size_value(stretch.have - 1)

    def place(at: Shape) -> Expr:
        return stretch.source(at[1]).call("floor").cast(I64) + size_value(at[0] + 1 - radius)

    def weight(at: Shape) -> Expr:
        point, here = stretch.source(at[1]), place(at)
        if shaping.antialias:
            share = _widened_weight(here.cast(point.dtype), point, stretch.scale, shaping)
        else:
            share = weight_at(here.cast(point.dtype) - point, shaping.mode, shaping.cubic_slope)
        is_left_out = ((here < 0) | (here > last)) & shaping.exclude_outside
        return where(is_left_out, 0, share.cast(real))

    weights = unmerged = precomputed(tabulate(shape, weight))
    if merge_edges and not shaping.exclude_outside:
        weights = precomputed(_merged_at_edges(weights, tabulate(shape, place), last))
    if shaping.antialias or shaping.exclude_outside:
        totals = _totals(unmerged)
        weights = precomputed(weights * where(totals.equals(0), 1, 1 / totals))

    def position(at: Shape) -> Expr:
        nearest = stretch.source(at[1]).call("rint").cast(I64)
        is_spare = weights[at].equals(0) & shaping.antialias
        return clamped(where(is_spare, nearest, place(at)), 0, stretch.have - 1)

    positions = precomputed(tabulate(shape, position))
    if not shaping.antialias:
        return positions, weights
    return positions, precomputed(where(weights.equals(0), _SPARE_WEIGHT, weights))


def _widened_weight(here: Expr, point: Expr, scale: Expr, shaping: Filter) -> Expr:
    """An antialiasing weight. The steps are onnxruntime's, since they decide how integers round."""
    width, centre = (1 / scale).maximum(1), point + 0.5
    first, end = (centre + side * RADIUS[shaping.mode] * width + 0.5 for side in (-1, 1))
    share = weight_at((here - centre + 0.5) * (1 / width), shaping.mode, shaping.cubic_slope)
    return where((here >= first.call("floor")) & (here < end.call("floor")), share, 0)


def _merged_at_edges(weights: Tensor, positions: Tensor, last: Expr) -> Tensor:
    """Add the weights of taps outside the axis to that of the edge element, which they all read.

    onnxruntime does so before it rounds the weights, and in this order.
    """
    count = weights.shape[0]
    low, high = (movement.narrow(positions, 0, tap, 1) for tap in (0, count - 1))
    is_first_tap = tabulate((count, 1), lambda at: at_least(0, at[0]))
    left, right = high.minimum(0).maximum(low), high.minimum(tabulate((), lambda _: last))
    for edge, is_outside in ((left, Tensor.__lt__), (right.maximum(low), Tensor.__gt__)):
        own = _totals(where(positions.equals(edge), weights, 0))
        outside = where(is_outside(positions, edge), weights, 0)
        merged = _totals(outside + where(is_first_tap, own, 0))
        weights = where(positions.equals(edge), merged, weights - outside)
    return weights


def _totals(weights: Tensor) -> Tensor:
    """The sums over all taps, added from first to last as in onnxruntime."""
    count, length = weights.shape
    if not isinstance(count, int) or count > _LONGEST_UNROLLED_SUM:
        return movement.narrow(scan("add", weights, 0), 0, count - 1, 1)
    return tabulate([length], lambda at: _added(weights[n, *at] for n in range(count)))


def _blended(x: Tensor, axis: int, positions: Tensor, weights: Tensor) -> Tensor:
    count, length = weights.shape

    def term(at: Shape, tap: Shape) -> Expr:
        old = trusted_position(positions[*tap, at[axis]], x.shape[axis])
        return x[replaced(at, axis, old)].cast(weights.dtype) * weights[*tap, at[axis]]

    shape = replaced(x.shape, axis, length)
    if isinstance(count, int) and count <= 2 * max(RADIUS.values()):
        return tabulate(shape, lambda at: _added(term(at, (n,)) for n in range(count)))
    return fold("add", shape, [count], term)


def _rounded_pass(x: Tensor, axis: int, stretch: Stretch, shaping: Filter) -> Tensor:
    """Integers filtered along one axis. Those of 8 bits are summed in fixed point."""
    positions, weights = _taps(stretch, shaping, F32, merge_edges=True)
    if x.dtype == I32:
        return _saturated(rounded_away(_blended(x, axis, positions, weights)), x.dtype)
    fixed = precomputed(rounded_away(weights * 2.0**_FILTER_BITS).cast(I32))
    sums = _blended(x, axis, positions, fixed) + (1 << (_FILTER_BITS - 1))
    return _saturated(sums >> _FILTER_BITS, x.dtype)


def _truncated(x: Tensor, stretches: Mapping[int, Stretch], plane: Sequence[int]) -> Tensor:
    """Integers blended linearly from all corners of their cell at once, and rounded towards 0."""
    is_fixed = x.dtype != I32 and plane == (1, 2)
    tables = {}
    for axis in plane:
        unmoved = Stretch(x.shape[axis], x.shape[axis], constant(1, F32), transform="asymmetric")
        tables[axis] = _corners(stretches.get(axis, unmoved), is_fixed)
    shape = [stretches[n].want if n in stretches else x.shape[n] for n in range(x.rank)]

    def old(axis: int, side: int, index: Size) -> Size:
        return trusted_position(tables[axis][0][side, index], x.shape[axis])

    def columns(side: int) -> Tensor:
        narrowed = *x.shape[:-1], shape[-1]
        return tabulate(narrowed, lambda at: x[*at[:-1], old(x.rank - 1, side, at[-1])])

    # Reads along the last axis are gathers. If rows multiply, gather and store the old rows once.
    rows_multiply = estimate(product(x.shape[:-1])) <= estimate(product(shape[:-1]))
    is_gathered = x.rank - 1 in plane and rows_multiply
    source = movement.concatenate([columns(0), columns(1)], x.rank - 1) if is_gathered else x

    def term(at: Shape, corner: Sequence[int]) -> Expr:
        sides = dict(zip(plane, corner, strict=True))
        place = [old(n, sides[n], i) if n in sides else i for n, i in enumerate(at)]
        if is_gathered:
            place[-1] = corner[-1] * shape[-1] + at[-1]
        weight = reduce(Expr.__mul__, (tables[n][1][sides[n], at[n]] for n in reversed(plane)))
        return weight * source[place].cast(weight.dtype)

    def element(at: Shape) -> Expr:
        corners = itertools.product((0, 1), repeat=len(plane))
        total = _added(term(at, corner) for corner in corners)
        return total / (1 << 2 * _LINEAR_BITS) if is_fixed else total

    y = tabulate(shape, element)
    return _saturated(y, I32) if x.dtype == I32 else y.cast(x.dtype)


def _corners(stretch: Stretch, is_fixed: bool) -> tuple[Tensor, Tensor]:
    """Like `_taps`, but the point is moved inside first. On the last element, both weigh half."""
    last, one = size_value(stretch.have - 1).cast(F32), 1 << _LINEAR_BITS if is_fixed else 1

    def point(index: Size) -> Expr:
        return stretch.source(index).minimum(last).maximum(0)

    def position(at: Shape) -> Expr:
        return clamped(point(at[1]).cast(I64) + size_value(at[0]), 0, stretch.have - 1)

    def weight(at: Shape) -> Expr:
        here = point(at[1])
        rest = (here - here.call("floor")) * one
        rest = where(here < last, rest.call("floor") if is_fixed else rest, one / 2)
        return where(at_least(at[0], 1), rest, one - rest).cast(I32 if is_fixed else F32)

    shape = 2, stretch.want
    return precomputed(tabulate(shape, position)), precomputed(tabulate(shape, weight))
