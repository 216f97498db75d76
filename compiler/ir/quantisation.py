"""Quantised values, and the maps between them and real numbers.

Kernels multiply unsigned bytes by signed ones, so computed values are stored unsigned. Signed ones
are a map over those, which whoever reads them takes off again.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mortise.compiler.dtypes import F32, I8, I32, U8, Array, DType, highest, is_integer, lowest
from mortise.compiler.ir import scalar
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.interpreter import interpret, is_static
from mortise.compiler.ir.scalar import Expr, Load
from mortise.compiler.ir.tensor import Map, Tensor, broadcast_position, elementwise, from_array
from mortise.compiler.sizes.indexing import Shape

BYTES = (U8, I8)

_SIGN = 0x80
ROUNDER = 1.5 * 2**23
"""The last place of this float is 1, so adding it rounds a small number into the low bits."""


@dataclass(eq=False)
class Dequantize(Map):
    """`(quantised - zero) * scale` in float32. The three broadcast against each other."""

    quantised: Tensor
    zero: Tensor
    scale: Tensor


@dataclass(eq=False)
class Quantize(Map):
    """The unsigned bytes nearest to `real / scale + zero`. The three broadcast."""

    real: Tensor
    zero: Tensor
    scale: Tensor


def element_of(part: Tensor, whole: Tensor, position: Shape) -> Expr:
    """The element of `part` that broadcasts to a position in `whole`."""
    return part[broadcast_position(position, whole.shape, part.shape)]


def definition(expr: Expr) -> Expr:
    """For a load from a map, what the map computes there."""
    if not isinstance(expr, Load) or not isinstance(expr.tensor.form, Map):
        return expr
    return scalar.substitute(expr.tensor.form.body, expr.tensor.position, expr.sizes)


def _signed(byte: Expr) -> Expr:
    return (byte ^ _SIGN).bitcast(I8)


def _unsigned(byte: Expr) -> Expr:
    match definition(byte):
        case Expr(operation="bitcast", operands=(Expr(operation="xor", operands=(source, mask)),)):
            if mask is scalar.constant(_SIGN, U8):
                return source
    return byte.bitcast(U8) ^ _SIGN


def as_unsigned(x: Tensor) -> Tensor:
    """Bytes as uint8. Signed ones go up by 128."""
    return x if x.dtype == U8 else elementwise(_unsigned, x)


def as_signed(x: Tensor) -> Tensor:
    """Bytes as int8. Unsigned ones go down by 128."""
    return x if x.dtype == I8 else elementwise(_signed, x)


def known_value(x: Tensor) -> Array | None:
    """The elements, if they are the same in every run."""
    return interpret([x])[0] if is_static(x) else None


def is_zero(x: Tensor) -> bool:
    value = known_value(x)
    return value is not None and not value.any()


def parameter(x: Tensor) -> Tensor:
    """`x`, computed now if it can be. Even a single number is read from memory, not written into
    the code, so that layers which differ only in their scales share a kernel."""
    value = known_value(x)
    if value is None or x.size == 0:
        return x
    if x.size != 1:
        return from_array(np.array(value, order="C"))
    number = from_array(np.array(value).reshape(()))
    return Tensor(x.shape, x.dtype, Map(Load(number)))


def rounded(steps: Tensor, zero: Tensor) -> Tensor:
    """The nearest integers, of the zero point's type, for real numbers over their scale."""
    dtype = zero.dtype
    if dtype == I8:
        return as_signed(rounded(steps, as_unsigned(zero)))
    if steps.dtype != F32 or dtype.itemsize > 2:
        moved = steps.call("rint") + zero.cast(steps.dtype)
        return moved.maximum(lowest(dtype)).minimum(highest(dtype)).cast(dtype)
    zero = zero if is_zero(zero) else parameter(zero)
    return elementwise(
        lambda x, offset: _round_and_saturate(x, offset.cast(I32), dtype), steps, zero
    )


def _round_and_saturate(steps: Expr, zero: Expr, dtype: DType) -> Expr:
    low, high = (limit(dtype) - zero.cast(F32) for limit in (lowest, highest))
    steps = where(steps > low, steps, low)  # So NaN becomes the lowest value, as in onnxruntime.
    steps = where(steps > high, high, steps)
    # Ties go to even before the zero point is added, which may be odd.
    return ((steps + ROUNDER).bitcast(I32) + zero).cast(dtype)


class Rounding(NamedTuple):
    """The parts of an element of `rounded`."""

    steps: Expr
    shifted: Expr
    """The steps, held to the quantised type's range, plus `ROUNDER`."""
    zero: Expr


def rounding_of(q: Expr) -> Rounding | None:
    """The parts, if this is how `rounded` computes an unsigned byte."""
    if q.operation != "cast" or q.dtype != U8 or q.operands[0].operation != "add":
        return None
    bits, zero = q.operands[0].operands
    steps = bits
    for operation, number in (("bitcast", 0), ("add", 0), ("select", 2), ("select", 1)):
        if steps.operation != operation:
            return None
        steps = steps.operands[number]
    if steps.dtype != F32 or zero.dtype != I32 or _round_and_saturate(steps, zero, U8) is not q:
        return None
    return Rounding(steps, bits.operands[0], zero)


def quantise(real: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """From float32 to integers of the zero point's type."""
    if zero.dtype == I8:
        return as_signed(quantise(real, scale, as_unsigned(zero)))
    quantised = rounded(real / scale, zero)
    if zero.dtype == U8 and isinstance(quantised.form, Map) and not quantised.is_view:
        quantised.form = Quantize(quantised.form.body, real, zero, scale)
    return quantised


def dequantise(quantised: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """From quantised values of any type to float32."""
    if quantised.dtype == zero.dtype == I8 and (unsigned := as_unsigned(quantised)).is_view:
        quantised, zero = unsigned, as_unsigned(zero)
    exact = I32 if is_integer(quantised.dtype) and is_integer(zero.dtype) else F32

    def element(q: Expr, unit: Expr, offset: Expr) -> Expr:
        return (q.cast(exact) - offset.cast(exact)).cast(F32) * unit.cast(F32)

    real = elementwise(element, quantised, scale, zero)
    if exact == I32 and isinstance(real.form, Map) and not real.is_view:
        real.form = Dequantize(real.form.body, quantised, zero, scale)
    return real
