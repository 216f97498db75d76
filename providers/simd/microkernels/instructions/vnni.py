"""`vpdpbusd`, of AVX-512 VNNI and AVX-VNNI."""

from mortise.compiler.dtypes import I32
from mortise.compiler.kernel.builder import Value
from mortise.providers.simd.microkernels.dot_instruction import DotInstruction, Operand
from mortise.providers.simd.native.target import Target


class Vnni(DotInstruction):
    name = "vpdpbusd"

    @staticmethod
    def runs_on(target: Target) -> bool:
        has_avx_form = target.lanes == 8 and "avxvnni" in target.features
        return has_avx_form or "avx512vnni" in target.features

    def accumulate(self, sums: Value, a: Operand, b: Operand) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.lanes}"
        return sums.kernel.intrinsic(name, I32, sums.lanes, sums, *a, *b)
