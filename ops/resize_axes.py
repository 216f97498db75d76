"""Resize's geometry: each axis's new length, and where its elements fall among the old ones.

Lengths and coordinates are rounded to whole numbers, so their last bit can pick another element.
They are therefore computed in float32, with the same steps as in onnxruntime.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce

from mortise.compiler.dtypes import F32, I32, I64, DType
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.interpreter import interpret, is_static
from mortise.compiler.ir.movement import concatenate
from mortise.compiler.ir.scalar import Const, Expr, constant, size_value
from mortise.compiler.ir.tensor import Tensor, from_sizes, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, ceil_div, maximum
from mortise.ops.arguments import sizes_of
from mortise.ops.interpolation import rounded_away

TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"),
    *("asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
_HALVES = {
    "asymmetric": (0, 0),
    "tf_half_pixel_for_nn": (1, 0),
    "half_pixel": (1, 1),
    "pytorch_half_pixel": (1, 1),
}
"""How many halves are added to an index before it is scaled, and how many are taken off after."""
_LARGEST_DENOMINATOR = 4096
"""A constant scale is taken for the fraction that it rounds, if that is no finer than this."""
_HARMLESS_ERROR = 2.0**-25
"""A float32 result that is off by no more than this share of itself rounds back to itself."""


@dataclass(frozen=True)
class Stretch:
    """One axis. Its coordinates have the type of its scale."""

    have: Size
    want: Size
    scale: Expr
    is_rounded_up: bool = False
    """Whether `want` may be up to a half more than `have * scale`."""
    transform: str = "half_pixel"
    crop: tuple[Expr, Expr] | None = None
    """For `tf_crop_and_resize`: where the region starts and ends, as shares of the axis."""

    @property
    def is_unit(self) -> bool:
        return self.scale is constant(1, self.scale.dtype)

    @property
    def is_identity(self) -> bool:
        whole = constant(0, self.scale.dtype), constant(1, self.scale.dtype)
        return self.is_unit and self.crop in (None, whole)

    def widened_radius(self, radius: int) -> Size:
        """An antialiasing filter's radius in old elements, rounded up."""
        if isinstance(self.scale, Const):
            return max(math.ceil(radius / self.scale.value * (1 - 4 * _HARMLESS_ERROR)), radius)
        return maximum(ceil_div(2 * radius * self.have, 2 * self.want - self.is_rounded_up), radius)

    def source(self, index: Size) -> Expr:
        """Where a new element lies among the old ones."""
        scale = self.scale
        x, have, want = (size_value(n).cast(scale.dtype) for n in (index, self.have, self.want))
        if self.crop is not None:
            start, end = self.crop
            step = x * (end - start) * (have - 1) / (want - 1)
            point = start * (have - 1) + step
            point = where(want > 1, point, (start + end) * 0.5 * (have - 1))
            return where(scale.equals(1) & start.equals(0) & end.equals(1), x, point)
        if self.transform == "align_corners":
            return x * (have - 1) / (want - 1).maximum(1)
        if self.transform == "half_pixel_symmetric":
            offset = have / 2 * (1 - want / (scale * have))
            # Here onnxruntime goes on in float64. Some devices lack it, so carry the errors along.
            point = (x + 0.5) / scale - 0.5
            lost = _lost_in_division(x + 0.5, scale) + _lost_in_addition(point, offset)
            return (point + offset) + lost
        before, after = _HALVES[self.transform]
        point = (x + before / 2) / scale - after / 2
        return where(want > 1, point, 0) if self.transform == "pytorch_half_pixel" else point

    def whole_steps(self) -> tuple[int, int, int] | None:
        """`(start, step, unit)`, if the axis grows or shrinks by a whole factor.

        Then float32 picks the same elements as the exact `(start + step * index) / unit`.
        """
        transform = self.transform
        if transform == "half_pixel_symmetric" and isinstance(self.scale, Const):
            transform = "half_pixel" if self.scale.value >= 1 else transform
        if not isinstance(self.scale, Const) or transform not in _HALVES:
            return None
        scale = self.scale.value
        up, down = max(round(scale), 1), max(round(1 / scale), 1)
        if abs(scale * down / up - 1) > _HARMLESS_ERROR:
            return None
        if transform == "pytorch_half_pixel" and down > 1 and guards.is_equal(self.want, 1):
            return None
        before, after = _HALVES[transform]
        return before * down - after * up, 2 * down, 2 * up


def _lost_in_addition(a: Expr, b: Expr) -> Expr:
    """The exact sum less the rounded one, by Knuth's two-sum."""
    share_of_b = (a + b) - a
    return (a - ((a + b) - share_of_b)) + (b - share_of_b)


def _lost_in_division(top: Expr, bottom: Expr) -> Expr:
    """The exact quotient less the float32 one, by Dekker's product of halves."""
    if top.dtype != F32:
        return constant(0, top.dtype)

    def halves(x: Expr) -> tuple[Expr, Expr]:
        high = (x.bitcast(I32) & -(1 << 12)).bitcast(F32)
        return high, x - high

    products = (a * b for a in halves(top / bottom) for b in halves(bottom))
    return reduce(Expr.__sub__, products, top) / bottom


def by_sizes(lengths: Shape, sizes: Sequence[Size], policy: str, real: DType) -> list[Stretch]:
    pairs = list(zip(lengths, sizes, strict=True))
    if any(guards.is_less(n, 0) or guards.is_equal(n, 0) != (have == 0) for have, n in pairs):
        raise guards.invalid("cannot resize {} to {}", lengths, sizes)
    if policy == "stretch" or not pairs:
        return [Stretch(have, want, _ratio(want, have, real)) for have, want in pairs]
    choose = Expr.minimum if policy == "not_larger" else Expr.maximum
    scale = reduce(choose, (_ratio(want, have, real) for have, want in pairs))
    products = from_sizes(lengths).cast(real) * tabulate((), lambda _: scale)
    wanted = sizes_of(rounded_away(products).cast(I64))
    return [Stretch(have, want, scale, True) for have, want in zip(lengths, wanted, strict=True)]


def _ratio(up: Size, down: Size, real: DType) -> Expr:
    """A constant, if it is the same in every run."""
    if guards.is_equal(up, down):
        return constant(1, real)
    ratio = Fraction(guards.hint(up), guards.hint(down))
    if up * ratio.denominator == down * ratio.numerator:
        up, down = ratio.as_integer_ratio()
    return size_value(up).cast(real) / size_value(down).cast(real)


def by_scales(lengths: Shape, scales: Tensor, real: DType, least: float) -> list[Stretch]:
    """A length is the product in float32, rounded down: 10 by 0.7 is 7."""
    values = interpret([scales])[0].tolist() if is_static(scales) else []
    wanted = [_by_formula(have, scale) for have, scale in zip(lengths, values, strict=False)]
    if values and min(values) >= least and None not in wanted:
        rows = zip(lengths, wanted, values, strict=True)
        return [Stretch(have, want or 0, constant(scale, real)) for have, want, scale in rows]
    products = (from_sizes(lengths).cast(F32) * scales).cast(I64)
    is_valid = (scales > 0) & (scales >= least) & (scales < math.inf)
    found = sizes_of(concatenate([where(is_valid, products, -1), scales.equals(1).cast(I64)], 0))
    results, units = found[: len(lengths)], found[len(lengths) :]
    if any(guards.is_less(want, 0) for want in results):
        bound = f"at least {least}" if least else "positive"
        raise InvalidArgument(f"its scales have to be {bound} and finite")
    return [
        Stretch(have, want, constant(values[n], real) if values else scales[n,].cast(real))
        if guards.is_equal(unit, 0)
        else Stretch(have, have, constant(1, real))
        for n, (have, want, unit) in enumerate(zip(lengths, results, units, strict=True))
    ]


def _by_formula(have: Size, scale: float) -> Size | None:
    if not 1 / _LARGEST_DENOMINATOR <= scale < 2**24:
        return None
    ratio = Fraction(scale).limit_denominator(_LARGEST_DENOMINATOR)
    up, down = ratio.as_integer_ratio()
    error = Fraction(scale) / ratio - 1
    is_exact = error == 0 and 1 in (up, down)
    # Within these bounds, rounding restores a whole product, and makes no other one whole.
    if is_exact or (-_HARMLESS_ERROR < error < 2**-23 and guards.is_less(have * up, 2**22)):
        return have * up // down
    return None
