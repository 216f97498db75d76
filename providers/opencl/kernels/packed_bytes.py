"""Four bytes as one uint32, which is how products of bytes are loaded, shared and multiplied."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

from mortise.compiler.dtypes import I32, U32, DType
from mortise.compiler.ir.arithmetic import A
from mortise.compiler.ir.scalar import Expr
from mortise.compiler.kernel.builder import Value


def sum_type(factors: DType) -> DType:
    return I32 if factors == U32 else factors


class Multiplier(NamedTuple):
    """Multiplies two floats, or two words of four bytes. The right word's bytes are signed."""

    are_words: bool = False
    has_dot: bool = False
    """Whether the device multiplies words in one instruction."""
    is_left_signed: bool = False

    @property
    def unpacks(self) -> bool:
        return self.are_words and not self.has_dot

    @property
    def _dot(self) -> str:
        return "dot_signed_bytes" if self.is_left_signed else "dot_bytes"

    def left_parts(self, factor: A) -> list[A]:
        return _bytes_of(factor, signed=self.is_left_signed) if self.unpacks else [factor]

    def right_parts(self, factor: A) -> list[A]:
        return _bytes_of(factor, signed=True) if self.unpacks else [factor]

    def multiply_add(self, left: Sequence[Value], right: Sequence[Value], total: Value) -> Value:
        for a, b in zip(left, right, strict=True):
            if a.dtype == U32:
                operands = a.splat(total.lanes), b, total
                total = total.kernel.compute(self._dot, I32, total.lanes, *operands)
            else:
                total = a.multiply_add(b, total)
        return total

    def term(self, left: Expr, right: Expr) -> Expr:
        if self.are_words and self.has_dot:
            return left.apply(self._dot, left, right, 0).bitcast(I32)
        pairs = zip(self.left_parts(left), self.right_parts(right), strict=True)
        total: Expr = reduce(add, (a * b for a, b in pairs))
        return total


def _bytes_of(word: A, *, signed: bool) -> list[A]:
    if signed:
        return [(word << (24 - shift)).bitcast(I32) >> 24 for shift in range(0, 32, 8)]
    return [((word >> shift) & 0xFF).bitcast(I32) for shift in range(0, 32, 8)]
