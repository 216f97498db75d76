"""Changes of element type."""

import math

import ml_dtypes

from mortise.compiler.dtypes import (
    E8M0,
    F16,
    F32,
    F64,
    I32,
    MINIFLOATS,
    SUB_BYTE_INTEGERS,
    U8,
    U16,
    DType,
    bit_width,
    working_type,
)
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Expr
from mortise.compiler.ir.tensor import Tensor, elementwise
from mortise.ops.arguments import dtype_of
from mortise.ops.interpolation import rounded_away
from mortise.ops.table import op

_ROUNDING_INCREMENTS = {"down": 0, "nearest": 0x400000, "up": 0x7FFFFF}
"""Added to a float32's bits before its fraction is dropped."""
_ROUND_MODES = {"round_mode": tuple(_ROUNDING_INCREMENTS)}


def converted(x: Expr, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Expr:
    """ONNX's conversion of one number."""
    if working_type(dtype) != F32 or dtype == F32:
        return x.cast(dtype)
    if dtype in MINIFLOATS and saturate:
        limit = float(ml_dtypes.finfo(dtype).max)
        return _single(x).maximum(-limit).minimum(limit).cast(dtype)
    if dtype == E8M0:
        return _power_of_two(_single(x), saturate, round_mode)
    if x.dtype == dtype:
        return x
    y = _single(x).cast(dtype)
    return y.bitcast(U16).bitcast(F16) if dtype == F16 else y  # The bits force the rounding.


def _single(x: Expr) -> Expr:
    """A float32 that rounds to any shorter float as `x` does: if inexact, it is made odd."""
    nearest = x.cast(F32)
    if x.dtype != F64:
        return nearest
    back = nearest.cast(F64)
    truncated = nearest.bitcast(I32) - (abs(back) > abs(x)).cast(I32)
    return (truncated | (abs(back - x) > 0).cast(I32)).bitcast(F32)


def _power_of_two(x: Expr, saturate: int, round_mode: str) -> Expr:
    """ONNX leaves negative numbers open. In onnxruntime they are below the range."""
    # The least power, 2^-127, is a subnormal float32. Some GPUs take those for 0, so the bits
    # are compared, and its leading bit lies one place lower.
    least, most, given = 0x400000, 0x7F000000, x.bitcast(I32)
    bits = given.maximum(least).minimum(most)
    bits = where(bits < 0x800000, 2 * bits - 0x800000, bits)
    code = (bits + _ROUNDING_INCREMENTS[round_mode]) >> 23
    valid = x.equals(x) if saturate else (given >= least) & (given <= most)
    return where(valid, code, 0xFF).cast(U8).bitcast(E8M0)


def _register(since: int, infinity_saturates: bool) -> None:
    def convert(x: Tensor, dtype: DType, saturate: int, round_mode: str) -> Tensor:
        def element(value: Expr) -> Expr:
            if not infinity_saturates and dtype.name.endswith("fnuz"):
                value = value if value.dtype == F64 else value.cast(F32)
                value = where(abs(value).equals(math.inf), math.nan, value)
            # onnxruntime rounds a float to these, though it truncates one to other integer types.
            if dtype in SUB_BYTE_INTEGERS and working_type(value.dtype).kind == "f":
                value = rounded_away(value.cast(working_type(value.dtype)))
            return converted(value, dtype, saturate, round_mode)

        return x if dtype == x.dtype else elementwise(element, x)

    @op("Cast", since=since, choices=_ROUND_MODES)
    def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
        return convert(x, dtype_of(to), saturate, round_mode)

    @op("CastLike", since=since, choices=_ROUND_MODES)
    def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
        return convert(x, like.dtype, saturate, round_mode)


_register(1, infinity_saturates=False)
_register(24, infinity_saturates=True)


@op("BitCast")
def reinterpret(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    if bit_width(dtype) != bit_width(x.dtype):
        raise InvalidArgument(f"{x.dtype} and {dtype} differ in their number of bits")
    return x.bitcast(dtype)
