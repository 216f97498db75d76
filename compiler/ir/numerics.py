"""What each scalar operation means, on NumPy arrays. Generated code has to agree with this."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mortise.compiler import dtypes
from mortise.compiler.dtypes import F16, F32, FLOATS, I32, I64, INTEGERS, U64, Array, DType


def _divide(a: Array, b: Array) -> Any:
    # Integer division by zero gives 0, and the lowest integer over -1 wraps round.
    return a / b if a.dtype in FLOATS else (a - np.fmod(a, b)) // b


def _erf(x: Array) -> Any:
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "divide": _divide,
    "remainder": np.fmod,
    "negate": np.negative,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "select": np.where,
    "erf": _erf,
    **{
        name: getattr(np, name)
        for names in (
            "add subtract multiply abs maximum minimum less less_equal equal not_equal",
            "sqrt floor ceil rint trunc exp log tanh pow expm1 log1p",
            "sin cos tan asin acos atan sinh cosh asinh acosh atanh",
        )
        for name in names.split()
    },
}


def conversion_type(dtype: DType) -> DType:
    """The integer type through which a float becomes `dtype`; narrower types then wrap round."""
    return I32 if dtype.itemsize < 4 or dtype == I32 else I64


def _cast(x: Array, dtype: DType) -> Array:
    if x.dtype in FLOATS and dtype in INTEGERS:
        # NumPy leaves floats out of range to the processor. This is what x86 gives.
        wide = conversion_type(dtype)
        limit = 2.0 ** (8 * wide.itemsize - 1)
        result = np.where(np.abs(x) < limit, x, -limit).astype(wide).astype(dtype)
        if dtype == U64:
            return np.where((x >= limit) & (x < 2 * limit), x.astype(U64), result)
        return result
    if dtype == F16:
        # Like any other float16 result, it is rounded only when it is stored or bitcast. Models
        # that spell a softmax or a norm out in float16 count on that, as onnxruntime allows them.
        return x.astype(F32)
    if dtypes.working_type(dtype) != dtype:
        x = _cast(x, dtypes.working_type(dtype))
    return x.astype(dtype).astype(dtypes.working_type(dtype))


def compute(operation: str, operands: list[Array], source: DType, result: DType) -> Array:
    """Operands and result are in their working types; `source` is the first operand's own."""
    with np.errstate(all="ignore"):
        if operation == "cast":
            return _cast(operands[0], result)
        if operation == "bitcast":
            return operands[0].astype(source).view(result).astype(dtypes.working_type(result))
        return np.asarray(_FUNCTIONS[operation](*operands))
