"""Between real numbers and their quantised codes."""

from typing import NamedTuple

from mortise.compiler.dtypes import F32, FLOATS, I32, U8, DType, highest, is_integer, lowest
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import reduce, replaced, reshape
from mortise.compiler.ir.scalar import Expr
from mortise.compiler.ir.tensor import Tensor, elementwise, full, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.formula import ceil_div
from mortise.ops.arguments import axis_of, dtype_of, widened
from mortise.ops.casts import converted
from mortise.ops.table import op


class Granularity(NamedTuple):
    """Which elements share a scale: all, those at one place along an axis, or a block along it."""

    axis: int = 1
    block_size: int = 0

    def spread(self, values: Tensor, x: Tensor, what: str) -> Tensor:
        """Scales or zero points, shaped to broadcast against `x`."""
        blocked = self.block_size > 0 and values.rank > 0
        if (values.rank <= 1 or not blocked) and guards.is_equal(values.size, 1):
            return reshape(values, ())
        axis = axis_of(self.axis, x.rank)
        length = x.shape[axis]
        wanted = (
            replaced(x.shape, axis, ceil_div(length, self.block_size)) if blocked else (length,)
        )
        if values.rank != len(wanted) or not all(map(guards.is_equal, values.shape, wanted)):
            raise InvalidArgument(
                f"{what} has the shape {guards.describe(values.shape)}, but an input of "
                f"{guards.describe(x.shape)} needs {guards.describe(wanted)}"
            )
        if not blocked:
            return reshape(values, (length, *[1] * (x.rank - 1 - axis)))
        return tabulate(x.shape, lambda at: values[replaced(at, axis, at[axis] // self.block_size)])


def centred(codes: Tensor, zero_point: Tensor | None) -> Tensor:
    """The codes less their zero point, exactly: as int32, or as float32 if they are floats."""
    dtype = I32 if is_integer(codes.dtype) else F32
    if zero_point is None:
        return codes.cast(dtype)
    return elementwise(lambda code, zero: code.cast(dtype) - zero.cast(dtype), codes, zero_point)


def coded(steps: Tensor, zero_point: Tensor, saturate: int = 1) -> Tensor:
    """The nearest codes, of the zero point's type, for real numbers divided by their scale."""
    dtype = zero_point.dtype

    def element(value: Expr, zero: Expr) -> Expr:
        zero = zero.cast(value.dtype)
        if not is_integer(dtype):
            return converted(where(zero.equals(0), value, value + zero), dtype, saturate)
        # Ties go to even before the zero point is added, which may be odd.
        return (
            (value.call("rint") + zero).maximum(lowest(dtype)).minimum(highest(dtype)).cast(dtype)
        )

    return elementwise(element, steps, zero_point)


def _quotient(x: Tensor, scale: Tensor, precision: DType) -> Tensor:
    x, scale = (widened(value.cast(precision)) for value in (x, scale))
    return widened((x / scale).cast(precision))


@op("QuantizeLinear")
def quantise(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    if zero_point is None:
        zero_point = full((), 0, dtype_of(output_dtype) if output_dtype else U8)
    spread = Granularity(axis, block_size).spread
    working = dtype_of(precision) if precision else scale.dtype
    steps = _quotient(x, spread(scale, x, "the scale"), working if working in FLOATS else F32)
    return coded(steps, spread(zero_point, x, "the zero point"), saturate)


@op("DequantizeLinear")
def dequantise(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    spread = Granularity(axis, block_size).spread
    steps = centred(x, None if zero_point is None else spread(zero_point, x, "the zero point"))
    y = steps.cast(F32) * spread(scale, x, "the scale").cast(F32)
    return y.cast(dtype_of(output_dtype) if output_dtype else scale.dtype)


@op("DynamicQuantizeLinear", outputs=3)
def quantise_by_range(x: Tensor) -> list[Tensor]:
    least = reduce("minimum", x, range(x.rank), keep=False).minimum(0)
    most = reduce("maximum", x, range(x.rank), keep=False).maximum(0)
    scale = where(most.equals(least), 1, (most - least) / highest(U8))
    zero_point = coded(-least / scale, full((), 0, U8))
    return [coded(x / scale, zero_point), scale, zero_point]
