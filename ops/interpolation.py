"""What the operators that read between a tensor's elements share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mortise.compiler.dtypes import BOOL, F32, F64, FLOATS, I32, I64, DType, working_type
from mortise.compiler.ir.arithmetic import A, where
from mortise.compiler.ir.scalar import Expr, constant, size_value, trusted_position, when
from mortise.compiler.ir.tensor import Tensor, tabulate
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size

RADIUS = {"linear": 1, "cubic": 2}
"""How many elements on each side of a point have a share in it."""

Boundary = Callable[[Expr, Size], Expr]
"""From a whole coordinate and its axis's length to a position, or to -1 where a zero is read."""


def blending_type(dtype: DType) -> DType:
    """The type in which elements are weighted and summed."""
    if dtype in FLOATS:
        return working_type(dtype)
    return F32 if dtype.itemsize < 4 else F64


def weight_at(distance: Expr, mode: str, cubic_slope: float = -0.75) -> Expr:
    """The share of an element at some distance from a point. The cubic is Keys's."""
    d, a = abs(distance), cubic_slope
    if mode == "linear":
        return (1 - d).maximum(0)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = (((d - 5) * d + 8) * d - 4) * a
    return where(d >= 2, 0, where(d < 1, near, far))


def rounded_away(x: A) -> A:
    """The nearest whole number, with ties away from 0, as C's `round`."""
    whole = x.call("trunc")
    return whole + ((x - whole) * 2).call("trunc")


def clamped(position: Expr, low: Size, high: Size) -> Expr:
    """A whole number held to a range. It is compared as an integer, so NaN lands inside too."""
    return position.cast(I64).minimum(size_value(high)).maximum(size_value(low))


def zeros_outside(whole: Expr, length: Size) -> Expr:
    inside = (whole >= 0) & (whole < size_value(length).cast(whole.dtype))
    return where(inside, clamped(whole, 0, length - 1), -1)


class Taps(NamedTuple):
    """Along one axis, the elements round each of some points. Both are `[taps, *points]`."""

    positions: Tensor
    weights: Tensor | None
    """None where the nearest element is taken as it is."""


def taps_around(points: Tensor, length: Size, mode: str, boundary: Boundary) -> Taps:
    radius = RADIUS.get(mode, 0)

    def whole(at: Shape) -> Expr:
        if mode == "nearest":
            return points[at[1:]].call("rint")
        return points[at[1:]].call("floor") + size_value(at[0] + 1 - radius).cast(points.dtype)

    shape = (2 * radius or 1, *points.shape)
    positions = tabulate(shape, lambda at: boundary(whole(at), length).cast(I32))
    if mode == "nearest":
        return Taps(positions, None)

    def weight(at: Shape) -> Expr:
        # Far out, neighbouring whole numbers are the same float, so start from the fraction.
        rest = points[at[1:]] - points[at[1:]].call("floor")
        return weight_at(rest - size_value(at[0] + 1 - radius).cast(rest.dtype), mode)

    return Taps(positions, tabulate(shape, weight))


def tapped(x: Tensor, plane: Shape, axes: Sequence[Taps], entries: Sequence[Shape]) -> Expr:
    """One weighted element of `x[*plane]`, given an entry in each spatial axis's taps."""
    inside, position, weights = constant(True, BOOL), [], []
    for taps, entry, length in zip(axes, entries, x.shape[len(plane) :], strict=True):
        inside &= taps.positions[entry] >= 0
        position.append(trusted_position(taps.positions[entry], length))
        if taps.weights is not None:
            weights.append(taps.weights[entry].cast(x.dtype))
    value = x[*plane, *position]
    for weight in weights:
        value *= weight
    return when(inside, value, 0)
