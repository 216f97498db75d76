"""Resize. Positions and weights are tables along one axis, which all the other axes share."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

import numpy as np

from mortise.compiler.dtypes import BOOL, F32, F64, I64, INTEGERS, DType, highest, lowest
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir import movement
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.interpreter import precomputed
from mortise.compiler.ir.movement import replaced
from mortise.compiler.ir.scalar import Expr, constant, size_value, trusted_position
from mortise.compiler.ir.tensor import Tensor, fold, from_array, full, settled, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.formula import Size, ceil_div, maximum, minimum
from mortise.compiler.sizes.indexing import Shape
from mortise.ops.arguments import axes_of, require_shape, sizes_of
from mortise.ops.interpolation import RADIUS, blending_type, clamped, weight_at
from mortise.ops.resize_axes import TRANSFORMS, Stretch, by_scales, by_sizes
from mortise.ops.table import op

Source = Callable[[Size], tuple[Expr, Expr]]
"""Where a new element lies among the old ones of its axis, as a fraction."""

_CHOICES = {
    "mode": ("nearest", *RADIUS),
    "coordinate_transformation_mode": TRANSFORMS,
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
}


@op("Resize", since=11, choices=_CHOICES)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    chosen = axes_of(axes or range(x.rank), x.rank)
    found = _stretches(tuple(x.shape[n] for n in chosen), scales, sizes, keep_aspect_ratio_policy)
    stretches = dict(zip(chosen, found, strict=True))
    shape = settled(stretches[n].want if n in stretches else x.shape[n] for n in range(x.rank))
    if 0 in shape:
        return full(shape, 0, x.dtype)
    real = F64 if x.dtype == F64 else F32
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    sources: dict[int, Source]
    if crops:
        sources = _crop_sources(stretches, roi, real)
    else:
        sources = {
            axis: partial(stretch.source, transform=coordinate_transformation_mode, real=real)
            for axis, stretch in stretches.items()
            if not stretch.is_unit
        }
    if mode == "nearest":
        y = _nearest(x, shape, sources, nearest_mode)
    else:
        y = x.cast(blending_type(x.dtype)) if sources else x
        # Shrink first, and leave the last axis, whose reads are gathers, the least to do.
        shrinking = [n for n in sorted(sources) if estimate(shape[n]) < estimate(x.shape[n])]
        for axis in [*shrinking, *sorted(sources.keys() - shrinking, reverse=True)]:
            shaping = mode, cubic_coeff_a, bool(antialias), bool(exclude_outside)
            y = _blended(y, axis, *_taps(stretches[axis], sources[axis], y.dtype, *shaping))
        y = _rounded(y, x.dtype)
    return _extrapolated(y, x.shape, sources, extrapolation_value) if crops else y


@op("Upsample", since=7, choices={"mode": ("nearest", "linear")})
@op("Resize", choices={"mode": ("nearest", "linear")})
def upsample(x: Tensor, scales: Tensor | Sequence[float], *, mode: str = "nearest") -> Tensor:
    if not isinstance(scales, Tensor):
        scales = from_array(np.array(scales, F32))
    return resize(
        x,
        scales=scales,
        coordinate_transformation_mode="asymmetric",
        mode=mode,
        nearest_mode="ceil_if_shrinking",
    )


def _stretches(
    lengths: Shape, scales: Tensor | None, sizes: Tensor | None, policy: str
) -> list[Stretch]:
    # Opset 11 has no way to leave an input out but to make it empty.
    scales, sizes = (None if v is None or 0 in v.shape else v for v in (scales, sizes))
    if scales is not None and sizes is None:
        require_shape(scales, (len(lengths),), "scales")
        return by_scales(lengths, movement.reshape(scales, [len(lengths)]))
    if sizes is not None and scales is None:
        require_shape(sizes, (len(lengths),), "sizes")
        return by_sizes(lengths, sizes_of(sizes), policy)
    raise InvalidArgument("it needs either scales or sizes, and not both")


def _crop_sources(
    stretches: Mapping[int, Stretch], roi: Tensor | None, real: DType
) -> dict[int, Source]:
    if roi is None:
        raise InvalidArgument("tf_crop_and_resize needs a roi")
    require_shape(roi, (2 * len(stretches),), "roi")
    ends = [roi[(n,)].cast(real) for n in range(2 * len(stretches))]
    return {
        axis: partial(stretch.source_in_crop, start=ends[n], end=ends[len(stretches) + n])
        for n, (axis, stretch) in enumerate(stretches.items())
    }


def _table(shape: Sequence[Size], element: Callable[[Shape], Expr]) -> Tensor:
    return precomputed(tabulate(shape, element))


def _split(top: Expr, bottom: Expr) -> tuple[Expr, Expr, Expr]:
    """A fraction's floor, and the rest as another fraction."""
    if top.dtype == I64:
        whole = (top + bottom) / bottom - 1
        return whole, top - whole * bottom, bottom
    whole = (top / bottom).call("floor")
    return whole.cast(I64), top / bottom - whole, constant(1, top.dtype)


def _nearest(x: Tensor, shape: Shape, sources: Mapping[int, Source], rounding: str) -> Tensor:
    picks = {n: _picker(x.shape[n], shape[n], source, rounding) for n, source in sources.items()}
    return tabulate(
        shape, lambda at: x[[picks[n](i) if n in picks else i for n, i in enumerate(at)]]
    )


def _picker(have: Size, want: Size, source: Source, rounding: str) -> Callable[[Size], Size]:
    """The old index for each new one. For a whole factor it is a formula, and Resize a view."""
    if rounding == "ceil_if_shrinking":
        rounding = "ceil" if guards.is_less(want, have) else "floor"
    (first, bottom), (second, _) = source(0), source(1)
    if all(term.is_constant and term.dtype == I64 for term in (first, second, bottom)):
        start, step, unit = int(first.detail), int(second.detail - first.detail), int(bottom.detail)
        bias = {"floor": 0, "round_prefer_floor": unit - 1, "round_prefer_ceil": unit}
        offset = 2 * start + bias.get(rounding, 2 * unit - 1)

        def formula(index: Size) -> Size:
            old = maximum((2 * step * index + offset) // (2 * unit), 0)
            overshoots = guards.is_less(have - 1, (2 * step * (want - 1) + offset) // (2 * unit))
            return minimum(old, have - 1) if overshoots else old

        if step and (unit % step == 0 or step % unit == 0):
            return formula

    def element(at: Shape) -> Expr:
        whole, rest, bottom = _split(*source(at[0]))
        goes_up = {
            "floor": constant(False, BOOL),
            "ceil": rest > 0,
            "round_prefer_floor": 2 * rest > bottom,
            "round_prefer_ceil": 2 * rest >= bottom,
        }
        return clamped(whole + goes_up[rounding].cast(I64), 0, have - 1)

    table = _table([want], element)
    return lambda index: trusted_position(table[(index,)], have)


def _taps(
    stretch: Stretch,
    source: Source,
    real: DType,
    mode: str,
    cubic_slope: float,
    antialias: bool,
    exclude_outside: bool,
) -> tuple[Tensor, Tensor]:
    """The positions and the weights, each `[taps, new length]`."""
    radius: Size = RADIUS[mode]
    density = constant(1, real)
    if antialias:
        # A scale from data is at least the ratio of the lengths, which were rounded down.
        up, down = (
            stretch.scale if isinstance(stretch.scale, tuple) else (stretch.want, stretch.have)
        )
        radius = maximum(ceil_div(radius * down, up), radius)
        top, bottom = stretch.terms(real)
        density = (top.cast(real) / bottom.cast(real)).minimum(1)

    def tap(at: Shape) -> tuple[Expr, Expr]:
        whole, rest, bottom = _split(*source(at[1]))
        offset = size_value(at[0] + 1 - radius)
        distance = offset.cast(real) - rest.cast(real) / bottom.cast(real)
        weight = weight_at(distance * density, mode, cubic_slope)
        inside = clamped(whole + offset, 0, stretch.have - 1)
        return inside, where(
            inside.equals(whole + offset), weight, 0
        ) if exclude_outside else weight

    shape = 2 * radius, stretch.want
    weights = tabulate(shape, lambda at: tap(at)[1])
    if antialias or exclude_outside:
        weights = weights / movement.reduce("add", weights, [0])
    return _table(shape, lambda at: tap(at)[0]), precomputed(weights)


def _blended(x: Tensor, axis: int, positions: Tensor, weights: Tensor) -> Tensor:
    count, length = weights.shape

    def term(at: Shape, tap: Shape) -> Expr:
        old = trusted_position(positions[*tap, at[axis]], x.shape[axis])
        return x[replaced(at, axis, old)] * weights[*tap, at[axis]]

    shape = replaced(x.shape, axis, length)
    if isinstance(count, int) and count <= 2 * max(RADIUS.values()):
        return tabulate(
            shape, lambda at: reduce(Expr.__add__, (term(at, (n,)) for n in range(count)))
        )
    return fold("add", shape, [count], term)


def _rounded(y: Tensor, dtype: DType) -> Tensor:
    """Integers take the nearest value that they have: a cubic overshoots."""
    if dtype not in INTEGERS or y.dtype == dtype:
        return y.cast(dtype)
    whole = y.call("rint").maximum(lowest(dtype)).cast(dtype)
    return where(y >= highest(dtype), highest(dtype), whole)


def _extrapolated(y: Tensor, old: Shape, sources: Mapping[int, Source], value: float) -> Tensor:
    def inside(axis: int, at: Shape) -> Expr:
        top, bottom = sources[axis](at[0])
        return (top >= 0) & (top <= bottom * size_value(old[axis] - 1).cast(top.dtype))

    tables = {axis: _table([y.shape[axis]], partial(inside, axis)) for axis in sources}
    filler = constant(value, F32).cast(y.dtype)

    def element(at: Shape) -> Expr:
        kept = reduce(Expr.__and__, (table[(at[axis],)] for axis, table in tables.items()))
        return where(kept, y[at], filler)

    return tabulate(y.shape, element)
