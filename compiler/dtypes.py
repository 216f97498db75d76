"""Element types. They are NumPy's, with ml_dtypes for those that NumPy lacks."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]
Number: TypeAlias = bool | int | float

BOOL: DType = np.dtype(np.bool_)
I8: DType = np.dtype(np.int8)
I16: DType = np.dtype(np.int16)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
U8: DType = np.dtype(np.uint8)
U16: DType = np.dtype(np.uint16)
U32: DType = np.dtype(np.uint32)
U64: DType = np.dtype(np.uint64)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)

INTEGERS = frozenset({I8, I16, I32, I64, U8, U16, U32, U64})
HALVES = frozenset({F16, BF16})
FLOATS = HALVES | {F32, F64}
COMPUTABLE = INTEGERS | FLOATS | {BOOL}


def working_type(dtype: DType) -> DType:
    """The type that arithmetic happens in: halves are a storage format only."""
    return F32 if dtype in HALVES else dtype


def lowest(dtype: DType) -> Number:
    if dtype in FLOATS:
        return -np.inf
    return False if dtype == BOOL else int(np.iinfo(dtype).min)


def highest(dtype: DType) -> Number:
    if dtype in FLOATS:
        return np.inf
    return True if dtype == BOOL else int(np.iinfo(dtype).max)


def representable(value: Number, dtype: DType) -> Number:
    """The Python number that `value` becomes in `dtype`: rounded, or wrapped round."""
    if dtype == BOOL:
        return bool(value)
    if dtype in INTEGERS:
        low = int(lowest(dtype))
        return (int(value) - low) % (1 << 8 * dtype.itemsize) + low
    with np.errstate(over="ignore"):
        return float(working_type(dtype).type(value))
