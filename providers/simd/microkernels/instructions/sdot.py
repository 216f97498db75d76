"""Arm's `sdot`. Both of its operands are signed, so A is taken less 128."""

from mortise.compiler.dtypes import I8, I32
from mortise.compiler.kernel.builder import Value
from mortise.providers.simd.microkernels.dot_instruction import EACH_BYTE, DotInstruction, Operand
from mortise.providers.simd.native.target import Target


class Sdot(DotInstruction):
    name = "sdot"
    a_bias = 128

    @staticmethod
    def runs_on(target: Target) -> bool:
        return "dotprod" in target.features

    def prepare_a(self, words: Value) -> Operand:
        return ((words ^ (self.a_bias * EACH_BYTE)).reinterpret(I8),)

    def accumulate(self, sums: Value, a: Operand, b: Operand) -> Value:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return sums.kernel.intrinsic(name, I32, sums.lanes, sums, *a, *b)
