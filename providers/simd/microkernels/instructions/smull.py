"""Bytes on any NEON: `smull` gives eight products in 16 bits, and `sadalp` adds up neighbours."""

from typing import cast

from mortise.compiler.dtypes import I8, I16, I32
from mortise.compiler.kernel.builder import Value
from mortise.providers.simd.microkernels.dot_instruction import EACH_BYTE, DotInstruction, Operand
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.target import Target


class Smull(DotInstruction):
    """An operand is the first two bytes of each word, and the last two. Each fills the four sums.

    Both factors are signed, so A is taken less 128.
    """

    name = "smull"
    temporaries = 6
    a_bias = 128

    @staticmethod
    def runs_on(target: Target) -> bool:
        return not target.is_x86

    def prepare_a(self, words: Value) -> Operand:
        return self.prepare_b(words ^ (self.a_bias * EACH_BYTE))

    def prepare_b(self, words: Value) -> Operand:
        both = words.reinterpret(I16).shuffle((0, 2, 4, 6, 1, 3, 5, 7))
        return _halves(both, both)

    def broadcast_a(self, words: Value) -> Operand:
        """Two broadcasts from general registers save the shuffle."""
        signed = words.shuffle([0]) ^ (self.a_bias * EACH_BYTE)
        low, high = (x.cast(I16).splat(8) for x in (signed, signed >> 16))
        # LLVM would broadcast to half a register only, and then move B's upper half down.
        return _halves(low, cast(NativeFunction, words.kernel).in_low_lanes(high.reinterpret(I32)))

    def accumulate(self, sums: Value, a: Operand, b: Operand) -> Value:
        k = sums.kernel
        for x, y in zip(a, b, strict=True):
            products = k.intrinsic("llvm.aarch64.neon.smull.v8i16", I16, 8, x, y)
            sums += k.intrinsic("llvm.aarch64.neon.saddlp.v4i32.v8i16", I32, 4, products)
        return sums


def _halves(low: Value, high: Value) -> Operand:
    return low.reinterpret(I8).shuffle(range(8)), high.reinterpret(I8).shuffle(range(8, 16))
