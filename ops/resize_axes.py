"""Resize's geometry: each axis's new length, and where its elements fall among the old ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from mortise.compiler.dtypes import F32, I64, DType
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.interpreter import interpret, is_static
from mortise.compiler.ir.movement import concatenate
from mortise.compiler.ir.scalar import Expr, constant, size_value
from mortise.compiler.ir.tensor import Tensor, from_sizes
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.formula import Size
from mortise.compiler.sizes.indexing import Shape
from mortise.ops.arguments import sizes_of

TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"),
    *("asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
_LARGEST_DENOMINATOR = 4096
"""A constant scale is taken for the fraction that it rounds, if that is no finer than this."""


@dataclass(frozen=True)
class Stretch:
    """One axis. Its scale is a fraction wherever possible, so that rounding picks no element."""

    have: Size
    want: Size
    scale: tuple[Size, Size] | Expr

    @property
    def is_unit(self) -> bool:
        return isinstance(self.scale, tuple) and guards.is_equal(*self.scale)

    def terms(self, real: DType) -> tuple[Expr, Expr]:
        """The scale's numerator and denominator."""
        if isinstance(self.scale, Expr):
            return self.scale.cast(real), constant(1, real)
        return size_value(self.scale[0]), size_value(self.scale[1])

    def source(self, index: Size, transform: str, real: DType) -> tuple[Expr, Expr]:
        """Where a new element lies among the old, as a fraction. It is above -1."""
        if transform == "align_corners":
            steps = size_value(self.want - 1).maximum(1)
            return size_value(index) * size_value(self.have - 1), steps
        if transform == "pytorch_half_pixel" and guards.is_equal(self.want, 1):
            return size_value(0), size_value(1)
        up, down = self.terms(real)
        x, have, want = (size_value(n).cast(up.dtype) for n in (index, self.have, self.want))
        match transform:
            case "asymmetric":
                return x * down, up
            case "tf_half_pixel_for_nn":
                return (2 * x + 1) * down, 2 * up
            case "half_pixel_symmetric":
                return (2 * x + 1 - want) * down + (have - 1) * up, 2 * up
        return (2 * x + 1) * down - up, 2 * up

    def source_in_crop(self, index: Size, start: Expr, end: Expr) -> tuple[Expr, Expr]:
        """The same for a crop. In this order, one that ends at 1 does not overshoot."""
        x, last, steps = (
            size_value(n).cast(start.dtype) for n in (index, self.have - 1, self.want - 1)
        )
        blend = where(steps > 0, start * (steps - x) + end * x, (start + end) * 0.5)
        return blend * last, steps.maximum(1)


def by_sizes(lengths: Shape, sizes: Sequence[Size], policy: str) -> list[Stretch]:
    pairs = list(zip(lengths, sizes, strict=True))
    if any(guards.is_less(n, 0) or (have == 0 and guards.is_less(0, n)) for have, n in pairs):
        raise InvalidArgument(
            f"cannot resize {guards.describe(lengths)} to {guards.describe(sizes)}"
        )
    if policy == "stretch" or 0 in lengths or not pairs:
        return [Stretch(have, want, _cancelled(want, have)) for have, want in pairs]
    down, up = pairs[0]
    for have, want in pairs[1:]:
        if guards.is_less(want * down, up * have) == (policy == "not_larger"):
            down, up = have, want
    return [Stretch(n, (2 * n * up + down) // (2 * down), _cancelled(up, down)) for n in lengths]


def _cancelled(up: Size, down: Size) -> tuple[Size, Size]:
    """A fraction as two numbers, if it is the same in every run."""
    ratio = Fraction(guards.hint(up), guards.hint(down) or 1)
    if up * ratio.denominator == down * ratio.numerator:
        return ratio.numerator, ratio.denominator
    return up, down


def by_scales(lengths: Shape, scales: Tensor) -> list[Stretch]:
    """A length is the product in float32, rounded down, as in onnxruntime: 10 by 0.7 is 7."""
    if is_static(scales):
        values = interpret([scales])[0].tolist()
        exact = [_by_formula(have, scale) for have, scale in zip(lengths, values, strict=True)]
        if None not in exact:
            return [stretch for stretch in exact if stretch]
    products = (from_sizes(lengths).cast(F32) * scales).cast(I64)
    found = sizes_of(concatenate([where(scales > 0, products, -1), scales.equals(1).cast(I64)], 0))
    wanted, units = found[: len(lengths)], found[len(lengths) :]
    if any(guards.is_less(want, 0) for want in wanted):
        raise InvalidArgument("its scales have to be positive and finite")
    return [
        Stretch(have, want, scales[(n,)])
        if guards.is_equal(unit, 0)
        else Stretch(have, have, (1, 1))
        for n, (have, want, unit) in enumerate(zip(lengths, wanted, units, strict=True))
    ]


def _by_formula(have: Size, scale: float) -> Stretch | None:
    if not 1 / _LARGEST_DENOMINATOR <= scale < 2**24:
        return None
    ratio = Fraction(scale).limit_denominator(_LARGEST_DENOMINATOR)
    up, down = ratio.as_integer_ratio()
    error = Fraction(scale) / ratio - 1
    # Within these bounds, rounding restores a whole product, and makes no other one whole.
    if error == 0 or (-(2**-25) < error < 2**-23 and guards.is_less(have * up, 2**22)):
        return Stretch(have, have * up // down, (up, down))
    return None
