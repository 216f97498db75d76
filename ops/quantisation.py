"""Between real numbers and quantised values."""

from dataclasses import dataclass

from mortise.compiler.dtypes import F32, FLOATS, I32, U8, DType, highest, is_integer
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import reduce, replaced, reshape
from mortise.compiler.ir.quantisation import dequantise, parameter, quantise, rounded
from mortise.compiler.ir.scalar import Expr, size_value
from mortise.compiler.ir.tensor import Tensor, elementwise, fold, full, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import ceil_div
from mortise.ops.arguments import axis_of, dtype_of, widened
from mortise.ops.casts import converted
from mortise.ops.table import op


@dataclass(frozen=True, kw_only=True)
class Granularity:
    """Which elements share a scale: all, those at one place along an axis, or a block along it."""

    axis: int = 1
    block_size: int = 0

    def expand(self, values: Tensor, x: Tensor, what: str) -> Tensor:
        """Scales or zero points, shaped to broadcast against `x`."""
        blocked = self.block_size > 0 and values.rank > 0
        if (values.rank <= 1 or not blocked) and guards.is_equal(values.size, 1):
            return reshape(values, ())
        axis = axis_of(self.axis, x.rank)
        length = x.shape[axis]
        wanted: Shape = (length,)
        if blocked:
            wanted = replaced(x.shape, axis, ceil_div(length, self.block_size))
        if values.rank != len(wanted) or not all(map(guards.is_equal, values.shape, wanted)):
            raise InvalidArgument(
                f"{what} has the shape {guards.describe(values.shape)}, but an input of "
                f"{guards.describe(x.shape)} needs {guards.describe(wanted)}"
            )
        if not blocked:
            return reshape(values, (length, *[1] * (x.rank - 1 - axis)))
        return tabulate(x.shape, lambda at: values[replaced(at, axis, at[axis] // self.block_size)])


@dataclass(frozen=True, kw_only=True)
class _QuantiseAttributes(Granularity):
    output_dtype: int = 0
    saturate: int = 1


def centred(q: Tensor, zero_point: Tensor) -> Tensor:
    """The values less their zero point, exactly: as int32, or as float32 if they are floats."""
    dtype = I32 if is_integer(q.dtype) else F32
    return elementwise(lambda value, zero: value.cast(dtype) - zero.cast(dtype), q, zero_point)


def zero_for(q: Tensor, zero_point: Tensor | None) -> Tensor:
    return full((), 0, q.dtype) if zero_point is None else zero_point


def round_to_type(steps: Tensor, zero_point: Tensor, saturate: int = 1) -> Tensor:
    """The nearest values of the zero point's type, for real numbers divided by their scale."""
    if is_integer(zero_point.dtype):
        return rounded(steps, zero_point)

    def element(value: Expr, zero: Expr) -> Expr:
        zero = zero.cast(value.dtype)
        return converted(where(zero.equals(0), value, value + zero), zero_point.dtype, saturate)

    return elementwise(element, steps, zero_point)


def _quotient(x: Tensor, scale: Tensor, precision: DType) -> Tensor:
    def held(value: Tensor) -> Tensor:
        wide = widened(value)
        return widened(elementwise(lambda number: converted(number, precision), wide))

    return held(held(x) / held(scale))


@op("QuantizeLinear", since=23)
def quantise_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    given: _QuantiseAttributes,
    precision: int = 0,
) -> Tensor:
    if zero_point is None:
        zero_point = full((), 0, dtype_of(given.output_dtype, U8))
    expand, working = given.expand, dtype_of(precision, scale.dtype)
    scale, zero_point = expand(scale, x, "the scale"), expand(zero_point, x, "the zero point")
    if working in FLOATS - {F32} or not is_integer(zero_point.dtype):
        steps = _quotient(x, scale, working if working in FLOATS else F32)
        return round_to_type(steps, zero_point, given.saturate)
    return quantise(x.cast(F32), scale.cast(F32), zero_point)


@op("QuantizeLinear")
def quantise_in_float32(
    x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, given: _QuantiseAttributes
) -> Tensor:
    """Before opset 23, onnxruntime does not round the quotient to a half-precision scale's type."""
    return quantise_linear(x, widened(scale), zero_point, given=given)


@op("DequantizeLinear", folds=False)
def dequantise_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    granularity: Granularity,
    output_dtype: int = 0,
) -> Tensor:
    expand = granularity.expand
    zero_point = expand(zero_for(x, zero_point), x, "the zero point")
    y = dequantise(x, expand(scale, x, "the scale"), zero_point)
    y = y.cast(dtype_of(output_dtype, scale.dtype))
    # Constant matrices and filters stay quantised, for the integer kernels. A bias need not.
    return parameter(y) if y.rank <= 1 else y


def _reach(x: Tensor) -> Tensor:
    """How far `x` reaches above zero and below it, as a vector of two.

    Floats that are not negative are ordered as their bits are, and integers compare in one
    instruction. Rows come first, so that threads can share the work.
    """

    def bits(at: Shape, inner: Shape) -> Expr:
        return x[*at[:-1], *inner].bitcast(I32) ^ (size_value(at[-1]).cast(I32) << 31)

    rows = fold("maximum", (*x.shape[:-1], 2), x.shape[-1:], bits)
    return reduce("maximum", rows, range(rows.rank - 1), keep=False)


@op("DynamicQuantizeLinear", outputs=3)
def quantise_by_range(x: Tensor) -> list[Tensor]:
    reach = _reach(x)

    def unit(_: Shape = ()) -> Expr:
        span = side(0) + side(1)
        return where(span.equals(0), 1, span / highest(U8))

    def side(number: int) -> Expr:
        return reach[number,].maximum(0).bitcast(F32)

    scale = tabulate((), unit)
    zero_point = rounded(tabulate((), lambda _: side(1) / unit()), full((), 0, U8))
    return [rounded(x / scale, zero_point), scale, zero_point]
