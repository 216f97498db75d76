"""Between the bytes of the narrow types and the values of their working types."""

from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from mortise.compiler import dtypes
from mortise.compiler.dtypes import E8M0, F32, I8, I32, SUB_BYTE_INTEGERS, U8, DType
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.kernel.builder import Value

_FRACTION_BITS = 23
_BIAS = 127
_INFINITY = 0x7F800000
_NAN = 0x7FC00000


@dataclass(frozen=True)
class _Minifloat:
    """A format's layout, and the codes that it gives to float32's special values."""

    sign: int
    fraction_bits: int
    least_exponent: int
    """That of the smallest normal number."""
    largest: int
    overflow: int
    nan: int

    @property
    def dropped_bits(self) -> int:
        return _FRACTION_BITS - self.fraction_bits

    @property
    def rebias(self) -> int:
        """What the bits of a normal float32 exceed its code by, once both are aligned."""
        return (_BIAS - 1 + self.least_exponent) << _FRACTION_BITS

    @property
    def has_infinity(self) -> bool:
        return self.largest < self.overflow < self.nan < self.sign

    @property
    def nan_is_minus_zero(self) -> bool:
        return self.overflow == self.sign


@cache
def _layout(dtype: DType) -> _Minifloat:
    info = ml_dtypes.finfo(dtype)
    with np.errstate(all="ignore"):
        codes = np.array([info.max, np.inf, np.nan], F32).astype(dtype).view(U8).tolist()
    return _Minifloat(1 << (info.bits - 1), info.nmant, info.minexp, *codes)


def decode(byte: Value, dtype: DType) -> Value:
    if dtype in SUB_BYTE_INTEGERS:
        low = int(dtypes.lowest(dtype))
        return ((byte.cast(I8) - low) & _mask(dtype)) + low
    code = byte.cast(I32)
    if dtype == E8M0:
        power = (code << _FRACTION_BITS).maximum(1 << (_FRACTION_BITS - 1))
        return where(code.equals(0xFF), _NAN, power).bitcast(F32)
    layout = _layout(dtype)
    size = code & (layout.sign - 1)
    aligned = size << layout.dropped_bits
    subnormal = size.cast(F32) * 2.0 ** (layout.least_exponent - layout.fraction_bits)
    bits = where(size < 1 << layout.fraction_bits, subnormal.bitcast(I32), aligned + layout.rebias)
    if layout.nan_is_minus_zero:
        bits = where(code.equals(layout.nan), _NAN, bits)
    elif layout.largest < layout.sign - 1:
        bits = where(size > layout.largest, aligned | _INFINITY, bits)
    return (bits | (code & layout.sign) << (32 - dtypes.bit_width(dtype))).bitcast(F32)


def encode(value: Value, dtype: DType) -> Value:
    """Integers wrap round. Floats round to even, and saturate only if they have no NaN."""
    if dtype in SUB_BYTE_INTEGERS:
        return (value & _mask(dtype)).cast(U8)
    if dtype == E8M0:  # It has several roundings, so the operator has already chosen one.
        return (value.bitcast(I32) >> _FRACTION_BITS).cast(U8)
    layout = _layout(dtype)
    dropped, size = layout.dropped_bits, abs(value)
    bits = size.bitcast(I32)
    to_even = ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)
    normal = (bits - layout.rebias + to_even) >> dropped
    # This number's last place is the format's smallest subnormal, so the sum rounds for us.
    exponent = layout.least_exponent + dropped
    subnormal = (size + 2.0**exponent).bitcast(I32) - ((_BIAS + exponent) << _FRACTION_BITS)
    code = where(size < 2.0**layout.least_exponent, subnormal, normal.minimum(layout.overflow))
    sign = (value.bitcast(I32) >> 31) & layout.sign
    if layout.nan_is_minus_zero:
        sign = where(code.equals(0), 0, sign)
    elif layout.has_infinity:
        kept = (bits >> dropped) & (layout.sign - 1)  # Moving a NaN must not change its bits.
        code = where(value.is_nan(), where(kept > layout.overflow, kept, layout.nan), code)
    elif layout.overflow == layout.largest:
        return where(value.is_nan(), sign ^ layout.sign, code | sign).cast(U8)
    return (code | sign).cast(U8)


def _mask(dtype: DType) -> int:
    return (1 << dtypes.bit_width(dtype)) - 1
