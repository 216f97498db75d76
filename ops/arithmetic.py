"""Elementwise arithmetic, comparisons and logic."""

import math
from collections.abc import Callable
from functools import reduce

import ml_dtypes

from mortise.compiler.dtypes import BOOL, F32, F64, FLOATS, I32, I64, DType
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Const, Expr, constant
from mortise.compiler.ir.tensor import Tensor, elementwise
from mortise.ops.arguments import as_scalar, widened
from mortise.ops.checks import checked_values, require_shape
from mortise.ops.table import op

_UNARY = {
    "Neg": "negate",
    "Round": "rint",
    **{
        name: name.lower()
        for names in (
            "Abs Sqrt Floor Ceil Exp Expm1 Log Log1p Tanh",
            "Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh",
        )
        for name in names.split()
    },
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Equal": lambda a, b: a.equals(b),
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    **dict.fromkeys(("And", "BitwiseAnd"), lambda a, b: a & b),
    **dict.fromkeys(("Or", "BitwiseOr"), lambda a, b: a | b),
    **dict.fromkeys(("Xor", "BitwiseXor"), lambda a, b: a ^ b),
}
_LARGEST_UNROLLED_POWER = 4


def _unary(operation: str) -> Callable[[Tensor], Tensor]:
    return lambda x: x.call(operation)


def _variadic(operation: str) -> Callable[..., Tensor]:
    return lambda first, *others: reduce(lambda a, b: a.call(operation, b), others, first)


def _mean(first: Tensor, *others: Tensor) -> Tensor:
    return (sum(map(widened, others), widened(first)) / (1 + len(others))).cast(first.dtype)


def _without_broadcasting(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lower(first: Tensor, *others: Tensor) -> Tensor:
        for other in others:
            require_shape(other, first.shape, "an input, which only opset 8 would broadcast,")
        return function(first, *others)

    return lower


_VARIADIC = {
    "Sum": _variadic("add"),
    "Max": _variadic("maximum"),
    "Min": _variadic("minimum"),
    "Mean": _mean,
}

for _name, _operation in _UNARY.items():
    op(_name)(_unary(_operation))
for _name, _function in _BINARY.items():
    op(_name)(_function)
for _name, _function in _VARIADIC.items():
    op(_name, since=8)(_function)
    op(_name)(_without_broadcasting(_function))


@op("Not")
@op("BitwiseNot")
def invert(x: Tensor) -> Tensor:
    return ~x


@op("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@op("Erf")
def erf(x: Tensor) -> Tensor:
    return (x if x.dtype in FLOATS else x.cast(F64)).call("erf").cast(x.dtype)


@op("Sign")
def sign(x: Tensor) -> Tensor:
    return elementwise(lambda v: where(v > 0, 1, where(v < 0, -1, v)), x)


def _divisor(x: Tensor) -> Tensor:
    problem = "an integer is divided by zero"
    return x if x.dtype in FLOATS else checked_values(x, lambda v: v.equals(0), problem)


@op("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return a / _divisor(b)


@op("Mod", since=28, choices={"fmod": (0, 1)})
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    def floored(x: Expr, y: Expr) -> Expr:
        rest = x % y
        rest = where((rest < 0) ^ (y < 0), where(rest.differs(0), rest + y, rest), rest)
        if x.dtype in FLOATS:  # A zero takes the divisor's sign too.
            return where(rest.equals(0), where(y < 0, -abs(rest), abs(rest)), rest)
        return rest

    return a % _divisor(b) if fmod else elementwise(floored, a, _divisor(b))


@op("Mod", choices={"fmod": (0, 1)})
def modulo_that_floors_only_integers(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if a.dtype in FLOATS and not fmod:
        raise InvalidArgument(f"before opset 28, {a.dtype} needs fmod=1")
    return modulo(a, b, fmod=fmod)


@op("BitShift", choices={"direction": ("LEFT", "RIGHT")})
def shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    return x << amount if direction == "LEFT" else x >> amount


@op("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    def element(x: Expr, y: Expr) -> Expr:
        if isinstance(y, Const) and y.value in range(1, _LARGEST_UNROLLED_POWER + 1):
            return reduce(Expr.__mul__, [x] * int(y.value))
        if x.dtype not in FLOATS and y.dtype not in FLOATS:
            return _integer_power(x, y)
        if x.dtype not in FLOATS or F64 in (x.dtype, y.dtype):
            return x.cast(F64).call("pow", y.cast(F64)).cast(x.dtype)
        return _single_power(x.cast(F32), y).cast(x.dtype)

    return elementwise(element, base, exponent)


def _single_power(x: Expr, y: Expr) -> Expr:
    """Without float64, which many GPUs lack."""
    if y.dtype in FLOATS or y.dtype.itemsize < 4:
        return x.call("pow", y.cast(F32))
    # float32 rounds an exponent beyond 2^24, even an odd one to an even one. Only a base next to
    # 1 or -1 then has a finite power, and there the lost part is a factor of 1 + lost * (|x| - 1).
    lost = where(abs(y.cast(F32)) < 2.0**24, 0, y & 0xFF)
    step = where(abs(abs(x) - 1) < 2.0**-10, abs(x) - 1, 0)
    power = abs(x).call("pow", (y - lost).cast(F32)) * (1 + lost.cast(F32) * step)
    return where((x.bitcast(I32) < 0) & (y & 1).differs(0), -power, power)


def _integer_power(x: Expr, y: Expr) -> Expr:
    """By squaring, since doubles lose the low bits. Past 63, only 0, 1 and -1 do not overflow."""
    y = y.cast(I64)
    bits = where(y > 63, 62 + (y & 1), abs(y))
    result, square = constant(1, x.dtype), x
    for bit in range(6):
        result = where((bits & (1 << bit)).differs(0), result * square, result)
        square = square * square
    return where((y < 0) & abs(x).differs(1), 0, result)


@op("Where")
def choose(condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    return where(condition, chosen, otherwise)


@op("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return x.is_nan()


@op("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    def element(v: Expr) -> Expr:
        negative = v.equals(-math.inf) & constant(detect_negative, BOOL)
        return negative | (v.equals(math.inf) & constant(detect_positive, BOOL))

    return elementwise(element, x)


@op("Clip", since=11)
def clip(
    x: Tensor, low: Tensor | float | None = None, high: Tensor | float | None = None
) -> Tensor:
    if x.dtype in FLOATS:
        largest = float(ml_dtypes.finfo(x.dtype).max)
        low, high = _bound(low, -largest, x.dtype), _bound(high, largest, x.dtype)
    if low is not None:
        x = x.maximum(as_scalar(low, x.dtype))
    return x if high is None else x.minimum(as_scalar(high, x.dtype))


def _bound(given: Tensor | float | None, default: float, dtype: DType) -> Tensor:
    """A missing bound still clips an infinity. One that is NaN clips nothing, as in onnxruntime."""
    value = as_scalar(default if given is None else given, dtype)
    return elementwise(lambda v: where(v.is_nan(), default * math.inf, v), value)


@op("Clip")
def clip_by_attributes(
    x: Tensor, *, min: float = -3.4028235e38, max: float = 3.4028235e38
) -> Tensor:
    if not min <= max:
        raise InvalidArgument(f"its min, {min}, is above its max, {max}")
    return clip(x, min, max)
