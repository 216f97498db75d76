"""Casts and storage formats, with the same results as `ir.numerics` for every value."""

from mortise.compiler.dtypes import (
    BF16,
    BOOL,
    F16,
    F32,
    FLOATS,
    FLOATS_16,
    INTEGERS,
    NARROW,
    U8,
    U16,
    U32,
    U64,
    DType,
    working_type,
)
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.numerics import conversion_type
from mortise.compiler.kernel import narrow
from mortise.compiler.kernel.builder import Value


def storage_type(dtype: DType) -> DType:
    return U8 if dtype == BOOL or dtype in NARROW else U16 if dtype in FLOATS_16 else dtype


def from_storage(bits: Value, dtype: DType) -> Value:
    if dtype == BOOL:
        return bits.differs(0)
    if dtype in NARROW:
        return narrow.decode(bits, dtype)
    if dtype == BF16:
        return (bits.cast(U32) << 16).bitcast(F32)
    return _from_half(bits) if dtype == F16 else bits


def to_storage(value: Value, dtype: DType) -> Value:
    if dtype in NARROW:
        return narrow.encode(value, dtype)
    if dtype == BF16:
        bits = value.bitcast(U32)
        to_even = bits + 0x7FFF + ((bits >> 16) & 1)
        return (where(value.is_nan(), bits | 0x400000, to_even) >> 16).cast(U16)
    return _to_half(value) if dtype == F16 else value.cast(storage_type(dtype))


def convert(value: Value, dtype: DType) -> Value:
    """The loop IR's cast. The result is in `dtype`'s working type."""
    if dtype == BOOL:
        return value if value.dtype == BOOL else value.differs(0)
    if dtype == F16:
        return convert(value, F32)
    if working_type(dtype) != dtype:
        return from_storage(to_storage(convert(value, working_type(dtype)), dtype), dtype)
    if value.dtype in FLOATS and dtype in INTEGERS:
        wide = conversion_type(dtype)
        limit = 2.0 ** (8 * wide.itemsize - 1)
        result = where(abs(value) < limit, value, -limit).cast(wide).cast(dtype)
        if dtype == U64:
            upper_half = (value >= limit) & (value < 2 * limit)
            return where(upper_half, where(upper_half, value, 0).cast(U64), result)
        return result
    return value.cast(dtype)


def _from_half(bits: Value) -> Value:
    if bits.kernel.has_half_conversion:
        return bits.apply("from_half", bits, dtype=F32)
    wide = bits.cast(U32)
    moved = (wide & 0x7FFF) << 13
    # The product corrects the exponent's bias and normalises subnormals.
    finite = (moved.bitcast(F32) * 2.0**112).bitcast(U32)
    magnitude = where(moved >= 0x7C00 << 13, moved | 0x7F800000, finite)
    return (magnitude | (wide & 0x8000) << 16).bitcast(F32)


def _to_half(value: Value) -> Value:
    if value.kernel.has_half_conversion:
        return value.apply("to_half", value, dtype=U16)
    size = abs(value)
    bits = size.bitcast(U32)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    # Next to 0.5, float32's last place is float16's smallest subnormal, so the sum rounds for us.
    subnormal = (size + 0.5).bitcast(U32) - 0x3F000000
    magnitude = where(size < 2.0**-14, subnormal, normal.minimum(0x7C00))
    sign = (value.bitcast(U32) >> 16) & 0x8000
    return (where(value.is_nan(), 0x7E00, magnitude) | sign).cast(U16)
