"""Bytes on any x86 CPU: the even and the odd ones are widened to 16 bits, and multiplied apart."""

from mortise.compiler.dtypes import I16, I32, U16
from mortise.compiler.kernel.builder import Value
from mortise.providers.simd.microkernels.dot_instruction import DotInstruction, Operand
from mortise.providers.simd.native.target import Target

_NAMES = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def pmaddwd(a: Value, b: Value) -> Value:
    return a.kernel.intrinsic(f"llvm.x86.{_NAMES[a.lanes // 2]}", I32, a.lanes // 2, a, b)


class Pmaddwd(DotInstruction):
    name = "pmaddwd"
    operand_registers = 2
    temporaries = 1

    @staticmethod
    def runs_on(target: Target) -> bool:
        return target.is_x86

    def prepare_a(self, words: Value) -> Operand:
        pairs = words.reinterpret(U16)
        return (pairs & 0xFF).bitcast(I16), (pairs >> 8).bitcast(I16)

    def prepare_b(self, words: Value) -> Operand:
        pairs = words.reinterpret(I16)
        return (pairs << 8) >> 8, pairs >> 8

    def accumulate(self, sums: Value, a: Operand, b: Operand) -> Value:
        return sum(map(pmaddwd, a, b), sums)
