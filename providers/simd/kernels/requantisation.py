"""Cheaper instructions for requantising, which is half of the work if the sum is short."""

from collections.abc import Sequence

from mortise.compiler.dtypes import F32, I16, I32, U8
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.quantisation import ROUNDER, rounding_of
from mortise.compiler.ir.scalar import Expr, Rewriter
from mortise.compiler.kernel.builder import Value

_PACKS = {
    4: ("sse2.cvtps2dq", "sse2.packssdw.128", "sse2.packuswb.128"),
    8: ("avx.cvt.ps2dq.256", "avx2.packssdw", "avx2.packuswb"),
    16: ("avx512.mask.cvtps2dq.512", "avx512.packssdw.512", "avx512.packuswb.512"),
}
_SEGMENT = 4
"""x86 packs each four lanes on their own."""
_BEYOND_ANY_BYTE = 1024.0
_CURRENT_ROUNDING = 4


def simplified_epilogue(body: Expr) -> Expr:
    """Skips a Quantize that is dequantised at once, and fuses multiplications with additions."""

    def visit(expr: Expr) -> Expr:
        if expr.dtype != F32:
            return expr
        if expr.operation == "cast" and (rounding := rounding_of(expr.operands[0])):
            return rounding.shifted - (ROUNDER - rounding.zero.cast(F32))
        if expr.operation == "add":
            for product, addend in (expr.operands[::-1], expr.operands):
                if product.operation == "multiply":
                    return Expr.interned("multiply_add", F32, (*product.operands, addend))
        return expr

    return Rewriter(visit=visit)(body)


def saturated_bytes(steps: Sequence[Value], zeros: Sequence[Value], count: int) -> Value:
    """The first `count` quantised bytes of up to four vectors, by x86's saturating packs."""
    k, lanes = steps[0].kernel, steps[0].lanes
    to_integers, to_shorts, to_bytes = (f"llvm.x86.{name}" for name in _PACKS[lanes])
    unmasked = k.value(0, I32, lanes), k.value(-1, I16), k.value(_CURRENT_ROUNDING, I32)
    numbers = []
    for x, zero in zip(steps, zeros, strict=True):
        # What is too low, or NaN, converts to the lowest integer and so saturates to 0.
        operands = where(x > _BEYOND_ANY_BYTE, _BEYOND_ANY_BYTE, x), *unmasked * (lanes == 16)
        numbers.append(k.intrinsic(to_integers, I32, lanes, *operands) + zero)
    a, b, c, d = (numbers * 4)[:4]
    shorts = (k.intrinsic(to_shorts, I16, 2 * lanes, *pair) for pair in ((a, b), (c, d)))
    words = k.intrinsic(to_bytes, U8, 4 * lanes, *shorts).reinterpret(I32)
    order = [first + n for n in range(4) for first in range(0, lanes, _SEGMENT)]
    return words.shuffle(order).reinterpret(U8).shuffle(range(count))
