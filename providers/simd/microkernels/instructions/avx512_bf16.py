"""`vdpbf16ps`: two products of bfloat16 values, summed in float32."""

from mortise.compiler.dtypes import BF16, F32
from mortise.compiler.kernel.builder import Value
from mortise.providers.simd.microkernels.dot_instruction import DotInstruction, Operand
from mortise.providers.simd.native.target import Target


class Avx512Bf16(DotInstruction):
    name = "vdpbf16ps"
    a_type = b_type = BF16
    sum_type = F32

    @staticmethod
    def runs_on(target: Target) -> bool:
        return "avx512bf16" in target.features

    def accumulate(self, sums: Value, a: Operand, b: Operand) -> Value:
        name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * sums.lanes}"
        return sums.kernel.intrinsic(name, F32, sums.lanes, sums, *a, *b)
