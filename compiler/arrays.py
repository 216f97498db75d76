"""The few types that running a stored session needs. `dtypes` has all, and imports ml_dtypes."""

from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, DType]

I64: DType = np.dtype(np.int64)
U8: DType = np.dtype(np.uint8)
