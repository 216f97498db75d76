"""Vector forms of the elementary functions, for CPUs, whose C library takes one lane at a time.

Each reduces its argument to a short range and sums a Taylor series there, with as many terms as
the type needs. `vector_math` has the four float32 functions that networks use most.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from mortise.compiler.dtypes import F32, F64, I32, I64, DType
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.kernel import vector_math
from mortise.compiler.kernel.builder import Value
from mortise.compiler.kernel.vector_math import polynomial

ERROR_BOUND = 4
"""In units in the last place, for every function here, with or without fused multiply-add."""


class _Format(NamedTuple):
    integer: DType
    fraction_bits: int
    bias: int

    @property
    def rounder(self) -> float:
        """Adding it leaves the nearest integer in the low bits."""
        return 1.5 * 2.0**self.fraction_bits


_FORMATS = {F32: _Format(I32, 23, 127), F64: _Format(I64, 52, 1023)}

# Each constant is split into parts, all but the last of which have few enough bits that their
# products with an integer are exact.
_LN2 = {
    F32: (355 / 512, math.log(2) - 355 / 512),
    F64: (2977044471 / 2**32, 1.9082149292705877e-10),
}
_PI_HIGH = round(math.pi * 2**28) / 2**28
_PI = _PI_HIGH, math.pi - _PI_HIGH, math.sin(math.pi)
_LARGEST_ANGLE = 2.0**22
_LARGEST_QUOTIENT = 2.0**29
"""Times a float32, a smaller integer is exact in float64."""


def _terms(x: Value, single: int, double: int) -> range:
    return range(single if x.dtype == F32 else double)


def _with_sign_of(x: Value, magnitude: Value) -> Value:
    bits = _FORMATS[x.dtype].integer
    sign = x.bitcast(bits) ^ abs(x).bitcast(bits)
    return (magnitude.bitcast(bits) ^ sign).bitcast(x.dtype)


def _or_else(found: Value, is_rare: Value, slow: Callable[[], Value]) -> Value:
    """Only a vector with a rare lane pays for the slow way."""
    result = found.kernel.variable(found)
    with found.kernel.when(is_rare.reduce_lanes("or")):
        result.value = where(is_rare, slow(), found)
    return result.value


def _exponential(x: Value, terms: range) -> tuple[Value, Value]:
    """An integer n and a small m, such that exp(x) = 2^n * (1 + m)."""
    form, (high, low) = _FORMATS[x.dtype], _LN2[x.dtype]
    shifted = x.multiply_add(1 / math.log(2), form.rounder)
    n = shifted - form.rounder
    r = n.multiply_add(-low, n.multiply_add(-high, x))
    series = polynomial(r, [1 / math.factorial(k + 2) for k in terms])
    zero = x.kernel.value(form.rounder, x.dtype).bitcast(form.integer)
    return shifted.bitcast(form.integer) - zero, (r * r).multiply_add(series, r)


def _power_of_two(n: Value, dtype: DType) -> Value:
    form = _FORMATS[dtype]
    return ((n + form.bias) << form.fraction_bits).bitcast(dtype)


def _exp(x: Value, halvings: int = 0, terms: range | None = None) -> Value:
    limit = _FORMATS[x.dtype].bias * 0.9  # Beyond it, the result is 0 or infinite in any case.
    n, m = _exponential(x.maximum(-limit).minimum(limit), terms or _terms(x, 6, 12))
    # In two factors, because 2^n may itself be subnormal or infinite.
    first, second = (_power_of_two(part, x.dtype) for part in (n >> 1, n - (n >> 1) - halvings))
    return (m + 1) * first * second


def _expm1(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    held = x.maximum(-form.fraction_bits).minimum((form.bias + 1.25) * math.log(2))
    n, m = _exponential(held, _terms(x, 7, 13))
    half = _power_of_two(n - 1, x.dtype)  # The whole power may be infinite.
    return where(abs(x) < 2.0**-60, x, half.multiply_add(m, half - 0.5) * 2)


def _tanh(x: Value) -> Value:
    m = _expm1(2 * abs(x).minimum(20))
    return _with_sign_of(x, m / (m + 2))


def _log(x: Value, terms: int = 10) -> Value:
    if x.dtype == F32:
        return vector_math.log(x)
    is_subnormal = x < 2.0**-1022
    bits = where(is_subnormal, x * 2.0**52, x).bitcast(I64)
    # Splits x into 2^n * (1 + f), with 1 + f between the square roots of 1/2 and 2.
    n = (bits - 0x3FE6A09E667F3BCD) >> 52
    f = (bits - (n << 52)).bitcast(F64) - 1
    power, (high, low) = where(is_subnormal, n - 52, n).cast(I32).cast(F64), _LN2[F64]
    s = f / (f + 2)  # log(1 + f) = 2 atanh(s), and 2 s = f - s f.
    tail = s * s * polynomial(s * s, [2 / (2 * k + 3) for k in range(terms)])
    result = where(x < math.inf, power.multiply_add(high, f - (s * (f - tail) - power * low)), x)
    return where(x.equals(0), -math.inf, where(x < 0, math.nan, result))


def _log1p(x: Value) -> Value:
    rounded = x + 1
    lost = where((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    return where(x.equals(0), x, _log(rounded) + lost)


def _cosh(x: Value) -> Value:
    half = _exp(abs(x), halvings=1)
    return half + 0.25 / half


def _sinh(x: Value) -> Value:
    half = _exp(abs(x), halvings=1)
    series = polynomial(x * x, [1 / math.factorial(2 * k + 1) for k in _terms(x, 6, 10)])
    return where(abs(x) < 1, x * series, _with_sign_of(x, half - 0.25 / half))


def _area(x: Value, less_one: Value) -> Value:
    """log(1 + less_one), or log(2 x) for an x so large that its square might overflow."""
    is_large = x > 2.0 ** _FORMATS[x.dtype].fraction_bits * 2
    found = _log1p(where(is_large, x, less_one))
    return where(is_large, found + math.log(2), found)


def _asinh(x: Value) -> Value:
    return _with_sign_of(x, _area(abs(x), abs(x) + x * x / (1 + (1 + x * x).call("sqrt"))))


def _acosh(x: Value) -> Value:
    t = x - 1
    return where(x < 1, math.nan, _area(x, t + (t * (t + 2)).call("sqrt")))


def _atanh(x: Value) -> Value:
    return _with_sign_of(x, _log1p(2 * abs(x) / (1 - abs(x))) * 0.5)


def _angle(y: Value, x: Value) -> Value:
    """Of a point in the first quadrant, from the nearest multiple of 45 degrees."""
    is_low, is_high = y <= x * (math.sqrt(2) - 1), y * (math.sqrt(2) - 1) > x
    z = where(is_low, y, where(is_high, -x, y - x)) / where(is_low, x, where(is_high, y, y + x))
    series = polynomial(z * z, [(-1) ** (k + 1) / (2 * k + 3) for k in _terms(x, 8, 19)])
    small = (z * z * z).multiply_add(series, z)
    return where(is_low, small, where(is_high, small + math.pi / 2, small + math.pi / 4))


def _atan(x: Value) -> Value:
    return _with_sign_of(x, _angle(abs(x), x.kernel.value(1, x.dtype, x.lanes)))


def _asin(x: Value) -> Value:
    return _with_sign_of(x, _angle(abs(x), ((1 - x) * (1 + x)).call("sqrt")))


def _acos(x: Value) -> Value:
    angle = _angle(((1 - x) * (1 + x)).call("sqrt"), abs(x))
    return where(x < 0, math.pi - angle, angle)


def _sine(x: Value, phase: float) -> Value:
    """sin(x + phase * pi), in float64, where three parts of pi are enough."""
    rest, rounder = x.cast(F64), _FORMATS[F64].rounder
    shifted = rest.multiply_add(1 / math.pi, phase) + rounder
    half_turns = shifted - rounder - phase
    for part in _PI:
        rest = half_turns.multiply_add(-part, rest)
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in _terms(x, 7, 12)]
    value = rest * polynomial(rest * rest, series)
    return (value.bitcast(I64) ^ shifted.bitcast(I64) << 63).bitcast(F64)


def _periodic(name: str, wide: Callable[[Value], Value]) -> Callable[[Value], Value]:
    def function(x: Value) -> Value:
        found = wide(x).cast(x.dtype)
        found = found if name == "cos" else where(x.equals(0), x, found)
        is_rare = abs(x) > _LARGEST_ANGLE
        if x.dtype == F64:  # Right beside a zero or a pole, pi needs more bits.
            is_rare |= abs(found).minimum(abs(1 / found)) < abs(x) * 2.0**-45
        return _or_else(found, is_rare, lambda: x.call(name))

    return function


def _pow(x: Value, y: Value) -> Value:
    """For float32, whose logarithm has enough spare bits in float64."""
    k, size = x.kernel, abs(x)
    result = k.variable((x * x).splat(max(x.lanes, y.lanes)))
    with k.when(y.differs(2).reduce_lanes("or")):  # Models often feed the exponent of a square.
        logarithm = _log(size.cast(F64), terms=6) * y.cast(F64)
        power = where(size.equals(1) & y.equals(y), 1, _exp(logarithm, terms=range(7)).cast(F32))
        is_whole, is_even = y.call("trunc").equals(y), (y * 0.5).call("trunc").equals(y * 0.5)
        power = where(is_whole & ~is_even, _with_sign_of(x, power), power)
        power = where((x < 0) & (size < math.inf) & ~is_whole, math.nan, power)
        result.value = where(x.equals(1) | y.equals(0), 1, where(y.equals(2), x * x, power))
    return result.value


def _fmod(a: Value, b: Value) -> Value:
    top, bottom = abs(a).cast(F64), abs(b).cast(F64)
    quotient = (top / bottom).call("trunc")
    found = _with_sign_of(a, (top - quotient * bottom).cast(F32))
    is_usual = (quotient < _LARGEST_QUOTIENT) & (bottom < math.inf)
    return _or_else(found, ~is_usual, lambda: a % b)


def integer_quotient(a: Value, b: Value) -> Value:
    """No CPU divides vectors of integers, but a division of doubles is exact below 2^53."""
    if a.dtype.itemsize < 8:
        return (a.cast(F64) / b.cast(F64)).cast(a.dtype)
    top, bottom = a.cast(F64), b.cast(F64)
    is_large = abs(top).maximum(abs(bottom)) >= 2.0**53
    return _or_else(where(is_large, 0, top / bottom).cast(a.dtype), is_large, lambda: a / b)


_BOTH: dict[str, Callable[..., Value]] = {
    "sin": _periodic("sin", lambda x: _sine(x, 0)),
    "cos": _periodic("cos", lambda x: _sine(x, 0.5)),
    "tan": _periodic("tan", lambda x: _sine(x, 0) / _sine(x, 0.5)),
    **{f.__name__[1:]: f for f in (_expm1, _log1p, _asin, _acos, _atan)},
    **{f.__name__[1:]: f for f in (_sinh, _cosh, _asinh, _acosh, _atanh)},
}
_SINGLE: dict[str, Callable[..., Value]] = {"pow": _pow, "remainder": _fmod}
_DOUBLE: dict[str, Callable[..., Value]] = {"exp": _exp, "log": _log, "tanh": _tanh}
FUNCTIONS: dict[DType, dict[str, Callable[..., Value]]] = {
    F32: _BOTH | _SINGLE,
    F64: _BOTH | _DOUBLE,
}
"""In float64, `erf`, `pow` and `remainder` are left to the C library."""
