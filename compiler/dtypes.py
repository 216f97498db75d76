"""Element types. They are NumPy's, with ml_dtypes for those that NumPy lacks."""

from functools import cache
from typing import TypeAlias

import ml_dtypes
import numpy as np

from mortise.compiler.arrays import I64 as I64
from mortise.compiler.arrays import U8 as U8
from mortise.compiler.arrays import Array as Array
from mortise.compiler.arrays import DType as DType

Number: TypeAlias = bool | int | float

BOOL: DType = np.dtype(np.bool_)
I8: DType = np.dtype(np.int8)
I16: DType = np.dtype(np.int16)
I32: DType = np.dtype(np.int32)
U16: DType = np.dtype(np.uint16)
U32: DType = np.dtype(np.uint32)
U64: DType = np.dtype(np.uint64)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)
E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
"""A power of two, or NaN: the scale of a block."""

INTEGERS = frozenset({I8, I16, I32, I64, U8, U16, U32, U64})
FLOATS_16 = frozenset({F16, BF16})
FLOATS = FLOATS_16 | {F32, F64}
COMPUTABLE = INTEGERS | FLOATS | {BOOL}

SUB_BYTE_INTEGERS: frozenset[DType] = frozenset(map(np.dtype, ("int4", "uint4", "int2", "uint2")))
MINIFLOATS: frozenset[DType] = frozenset(
    np.dtype(getattr(ml_dtypes, f"float{name}"))
    for names in ("8_e4m3fn 8_e4m3fnuz 8_e5m2 8_e5m2fnuz", "6_e2m3fn 6_e3m2fn 4_e2m1fn")
    for name in names.split()
)
NARROW = SUB_BYTE_INTEGERS | MINIFLOATS | {E8M0}
"""Formats for quantised data. An element takes a byte of memory, and fills it from the low end."""
STORABLE = COMPUTABLE | NARROW


def working_type(dtype: DType) -> DType:
    """The type that arithmetic happens in. Floats of 16 bits or fewer are only for storage."""
    if dtype in SUB_BYTE_INTEGERS:
        return I8
    return F32 if dtype in FLOATS_16 or dtype in NARROW else dtype


def is_integer(dtype: DType) -> bool:
    return dtype in INTEGERS or dtype in SUB_BYTE_INTEGERS


def bit_width(dtype: DType) -> int:
    if dtype not in NARROW:
        return 8 * dtype.itemsize
    return int((ml_dtypes.iinfo if is_integer(dtype) else ml_dtypes.finfo)(dtype).bits)


@cache
def lowest(dtype: DType) -> Number:
    if dtype in FLOATS:
        return -np.inf
    return False if dtype == BOOL else int(ml_dtypes.iinfo(dtype).min)


def highest(dtype: DType) -> Number:
    if dtype in FLOATS:
        return np.inf
    return True if dtype == BOOL else int(ml_dtypes.iinfo(dtype).max)


def representable(value: Number, dtype: DType) -> Number:
    """The Python number that `value` becomes in `dtype`: rounded, or wrapped round."""
    if dtype == BOOL:
        return bool(value)
    if is_integer(dtype):
        low = int(lowest(dtype))
        return (int(value) - low) % (1 << bit_width(dtype)) + low
    with np.errstate(over="ignore"):
        return float(working_type(dtype).type(value))
