"""Resize. Positions and weights are tables along one axis, which all the other axes share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from mortise.compiler.dtypes import BOOL, F32, F64, I64, DType
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir import movement
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.interpreter import precomputed
from mortise.compiler.ir.scalar import Expr, constant, size_value, trusted_position
from mortise.compiler.ir.tensor import Tensor, from_array, full, settled, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, maximum, minimum
from mortise.ops.arguments import axes_of, sizes_of
from mortise.ops.checks import require_shape
from mortise.ops.interpolation import RADIUS, clamped
from mortise.ops.resize_axes import TRANSFORMS, Stretch, by_scales, by_sizes
from mortise.ops.resize_filters import Filter, filtered
from mortise.ops.table import op

_CHOICES = {
    "mode": ("nearest", *RADIUS),
    "coordinate_transformation_mode": TRANSFORMS,
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
}
_TIE = 1e-6
"""In onnxruntime, a coordinate this near to the middle between two elements is in the middle."""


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
    lengths, real = tuple(x.shape[n] for n in chosen), _coordinate_type(x)
    # Opset 11 has no way to leave an input out but to make it empty.
    roi, scales, sizes = (None if v is None or 0 in v.shape else v for v in (roi, scales, sizes))
    if scales is not None and sizes is None:
        found = by_scales(lengths, _vector(scales, len(lengths), "scales"), real, 0)
    elif sizes is not None and scales is None:
        wanted = sizes_of(_vector(sizes, len(lengths), "sizes"))
        found = by_sizes(lengths, wanted, keep_aspect_ratio_policy, real)
    else:
        raise InvalidArgument("it needs either scales or sizes, and not both")
    found = [replace(stretch, transform=coordinate_transformation_mode) for stretch in found]
    if coordinate_transformation_mode == "tf_crop_and_resize":
        found = _cropped(found, roi, chosen, x.rank, real)
    stretches = dict(zip(chosen, found, strict=True))
    shaping = Filter(mode, cubic_coeff_a, bool(antialias), bool(exclude_outside))
    return _resized(x, stretches, shaping, nearest_mode, extrapolation_value)


def _register_by_scales(name: str, since: int, least_scale: int) -> None:
    @op(name, since=since, choices={"mode": ("nearest", "linear")})
    def upsample(x: Tensor, scales: Tensor | Sequence[float], *, mode: str = "nearest") -> Tensor:
        if not isinstance(scales, Tensor):
            scales = from_array(np.array(scales, F32))
        factors = _vector(scales, x.rank, "scales")
        found = by_scales(x.shape, factors, _coordinate_type(x), least_scale)
        stretches = {n: replace(one, transform="asymmetric") for n, one in enumerate(found)}
        return _resized(x, stretches, Filter(mode), "ceil_if_shrinking", 0)


_register_by_scales("Upsample", 7, 1)
_register_by_scales("Resize", 1, 0)


def _coordinate_type(x: Tensor) -> DType:
    return F64 if x.dtype == F64 else F32


def _vector(x: Tensor, length: int, what: str) -> Tensor:
    """Like onnxruntime, it counts the elements and does not mind their shape."""
    if x.rank == 1 or not guards.is_equal(x.size, length):
        require_shape(x, (length,), what)
    return movement.reshape(x, [length])


def _cropped(
    stretches: Sequence[Stretch], roi: Tensor | None, axes: Sequence[int], rank: int, real: DType
) -> list[Stretch]:
    """The region covers the listed axes, or as onnxruntime allows, all axes."""
    roi = from_array(np.repeat(np.arange(2, dtype=F32), len(axes))) if roi is None else roi
    is_for_all = len(axes) < rank and guards.is_equal(roi.size, 2 * rank)
    count, places = (rank, axes) if is_for_all else (len(axes), range(len(axes)))
    ends = precomputed(_vector(roi, 2 * count, "roi").cast(real))
    pairs = zip(places, stretches, strict=True)
    return [replace(one, crop=(ends[n,], ends[count + n,])) for n, one in pairs]


def _resized(
    x: Tensor, stretches: Mapping[int, Stretch], shaping: Filter, rounding: str, outside: float
) -> Tensor:
    shape = settled(stretches[n].want if n in stretches else x.shape[n] for n in range(x.rank))
    if 0 in shape:
        return full(shape, 0, x.dtype)
    moving = {axis: one for axis, one in stretches.items() if not one.is_identity}
    # As in onnxruntime, scales that change no length change nothing.
    if all(one.crop is None and guards.is_equal(one.want, one.have) for one in moving.values()):
        return x
    if shaping.mode == "nearest":
        picks = {axis: _picker(stretch, rounding) for axis, stretch in moving.items()}
        y = tabulate(
            shape, lambda at: x[[picks[n](i) if n in picks else i for n, i in enumerate(at)]]
        )
    else:
        y = filtered(x, moving, shaping)
    crops = {axis: one for axis, one in moving.items() if one.crop is not None}
    return _extrapolated(y, crops, outside) if crops else y


def _picker(stretch: Stretch, rounding: str) -> Callable[[Size], Size]:
    """The old index for each new one. For a whole factor it is a formula, and Resize a view."""
    have, want = stretch.have, stretch.want
    if steps := stretch.whole_steps():
        start, step, unit = steps
        biases = {
            "floor": 0,
            "ceil": 2 * unit - 1,
            "ceil_if_shrinking": 0,  # Shrinking by a whole factor leaves nothing to round.
            "round_prefer_floor": unit - 1,
            "round_prefer_ceil": unit,
        }
        offset = 2 * start + biases[rounding]

        def formula(index: Size) -> Size:
            old = maximum((2 * step * index + offset) // (2 * unit), 0)
            overshoots = guards.is_less(have - 1, (2 * step * (want - 1) + offset) // (2 * unit))
            return minimum(old, have - 1) if overshoots else old

        return formula

    def element(at: Shape) -> Expr:
        point = stretch.source(at[0])
        whole = point.call("floor")
        goes_up = {
            "floor": constant(False, BOOL),
            "ceil": point > whole,
            "ceil_if_shrinking": (point > whole) & (stretch.scale < 1),
            "round_prefer_floor": point - whole - 0.5 > _TIE,
            "round_prefer_ceil": point - whole - 0.5 >= -_TIE,
        }
        return clamped(whole.cast(I64) + goes_up[rounding].cast(I64), 0, have - 1)

    table = precomputed(tabulate([want], element))
    return lambda index: trusted_position(table[(index,)], have)


def _extrapolated(y: Tensor, crops: Mapping[int, Stretch], value: float) -> Tensor:
    def inside(stretch: Stretch, at: Shape) -> Expr:
        point = stretch.source(at[0])
        return (point >= 0) & (point <= size_value(stretch.have - 1).cast(point.dtype))

    tables = {n: precomputed(tabulate([x.want], partial(inside, x))) for n, x in crops.items()}
    filler = constant(value, F32).cast(y.dtype)

    def element(at: Shape) -> Expr:
        kept = reduce(Expr.__and__, (table[(at[axis],)] for axis, table in tables.items()))
        return where(kept, y[at], filler)

    return tabulate(y.shape, element)
