"""What the operators that read between a tensor's elements share."""

from mortise.compiler.dtypes import F32, F64, FLOATS, I64, DType, working_type
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Expr, size_value
from mortise.compiler.sizes.formula import Size

RADIUS = {"linear": 1, "cubic": 2}
"""How many elements on each side of a point have a share in it."""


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
    near = (d - 1) * (((a + 2) * d - 1) * d - 1)
    far = a * (d - 1) * (d - 2) * (d - 2)
    return where(d >= 2, 0, where(d <= 1, near, far))


def clamped(position: Expr, low: Size, high: Size) -> Expr:
    """A whole number held to a range. It is compared as an integer, so NaN lands inside too."""
    return position.cast(I64).minimum(size_value(high)).maximum(size_value(low))
