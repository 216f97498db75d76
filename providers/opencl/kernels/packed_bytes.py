"""Four bytes as one uint32, which is how products of bytes are loaded, shared and multiplied."""

from functools import reduce
from operator import add

from mortise.compiler.dtypes import I32, U32, DType
from mortise.compiler.ir.arithmetic import A


def sum_type(factors: DType) -> DType:
    return I32 if factors == U32 else factors


def unpacked(factor: A, *, signed: bool) -> list[A]:
    """A word's bytes as int32. Any other factor is one term."""
    if factor.dtype != U32:
        return [factor]
    if signed:
        return [(factor << (24 - shift)).bitcast(I32) >> 24 for shift in range(0, 32, 8)]
    return [((factor >> shift) & 0xFF).bitcast(I32) for shift in range(0, 32, 8)]


def dot(left: A, right: A) -> A:
    """The product of two factors, of which a left word is unsigned and a right one signed."""
    pairs = zip(unpacked(left, signed=False), unpacked(right, signed=True), strict=True)
    total: A = reduce(add, (a * b for a, b in pairs))
    return total
