"""float32 exp, log, tanh and erf from multiplies and adds, for any number of lanes.

The coefficients minimise the greatest relative error on each reduced range; they were fitted by
reweighted least squares. `ERROR_BOUNDS` holds over all inputs, with or without fused multiply-add.
"""

import math
from collections.abc import Callable, Sequence

from mortise.compiler.dtypes import F32, I32
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.quantisation import ROUNDER
from mortise.compiler.kernel.builder import Value

ERROR_BOUNDS = {"exp": 2, "log": 2, "tanh": 7, "erf": 8}
"""In units in the last place."""

# ln 2 in two parts. The first has few bits, so its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH


_EXP = (1.0, 1.0, 0.5, 0.166665778, 0.0416668542, 0.00836316217, 0.00139012933)
_LOG = (
    *(-0.5, 0.333333313, -0.25000304, 0.200012058, -0.166415498),
    *(0.142097741, -0.129895061, 0.126573682, -0.0797571838),
)
_TANH_TOP = (1.0, 0.133797184, 0.00349403569, 2.05834986e-05, 1.3319096e-08)
_TANH_BOTTOM = (1.0, 0.467130333, 0.0258710776, 0.000328309456, 7.76202967e-07)
_ERF_TOP = (1.12837911, 0.190407425, 0.0527488589, 0.00376566034, 0.000284884038, 2.05008428e-06)
_ERF_BOTTOM = (1.0, 0.502076924, 0.114109516, 0.0149693042, 0.00116254669, 3.80917518e-05)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.multiply_add(coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = result.multiply_add(x, coefficient)
    return result


def exp(x: Value, *, subnormals: bool = True) -> Value:
    # Masked scores are common, and Intel's cores take a hundred cycles for each underflow.
    vanishes = x < (-104.0 if subnormals else -87.3)
    if x.kernel.has_scale(x.lanes):
        fraction, shifted = _reduced_exp(x.minimum(89.0))
        return x.kernel.compute("scale", x.dtype, x.lanes, fraction, shifted - ROUNDER, ~vanishes)
    fraction, shifted = _reduced_exp(where(vanishes, 0, x.minimum(89.0)))
    # In two factors, because 2 to the whole power may itself be subnormal or infinite.
    whole = shifted.bitcast(I32) - 0x4B400000
    for part in (whole >> 1, whole - (whole >> 1)):
        fraction = fraction * ((part + 127) << 23).bitcast(F32)
    return where(vanishes, 0, fraction)


def exp_of_nonpositive(x: Value) -> Value:
    """exp(x) for x <= 0, as in a softmax, in fewer instructions. A subnormal result becomes 0."""
    if x.kernel.has_scale(x.lanes):
        return exp(x, subnormals=False)
    fraction, shifted = _reduced_exp(x)
    power = ((shifted.bitcast(I32) + 127) << 23).bitcast(F32)
    return where(x < -87.3, 0, fraction * power)


def _reduced_exp(x: Value) -> tuple[Value, Value]:
    """exp(x) over a power of two, and that power's exponent plus `ROUNDER`."""
    shifted = x.multiply_add(1 / math.log(2), ROUNDER)
    power = shifted - ROUNDER
    rest = power.multiply_add(-_LN2_LOW, power.multiply_add(-_LN2_HIGH, x))
    return polynomial(rest, _EXP), shifted


def log(x: Value) -> Value:
    subnormal = x < 2.0**-126
    bits = where(subnormal, x * 2.0**23, x).bitcast(I32)
    # Splits x into 2^exponent * (1 + f), with 1 + f between the square roots of 1/2 and 2.
    exponent = (bits - 0x3F3504F3) >> 23
    f = (bits - (exponent << 23)).bitcast(F32) - 1
    power = where(subnormal, exponent - 23, exponent).cast(F32)
    small = (f * f).multiply_add(polynomial(f, _LOG), power * _LN2_LOW)
    result = where(x < math.inf, power.multiply_add(_LN2_HIGH, small + f), x)
    return where(x.equals(0), -math.inf, where(x < 0, math.nan, result))


def _saturating(x: Value, edge: float, top: Sequence[float], bottom: Sequence[float]) -> Value:
    """An odd function that is 1, to float32's precision, from `edge` on."""
    held = x.maximum(-edge).minimum(edge)
    square = held * held
    # The outer factor is not held to the range, so large arguments reach exactly 1.
    return (x * (polynomial(square, top) / polynomial(square, bottom))).maximum(-1).minimum(1)


def tanh(x: Value) -> Value:
    return _saturating(x, 9.02, _TANH_TOP, _TANH_BOTTOM)


def erf(x: Value) -> Value:
    return _saturating(x, 3.92, _ERF_TOP, _ERF_BOTTOM)


FUNCTIONS: dict[str, Callable[[Value], Value]] = {"exp": exp, "log": log, "tanh": tanh, "erf": erf}
