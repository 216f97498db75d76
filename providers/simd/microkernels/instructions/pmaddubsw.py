"""`pmaddubsw`, for AVX2 and AVX-512 without VNNI. It sums pairs of products in 16 bits."""

from mortise.compiler.dtypes import I16, highest
from mortise.compiler.kernel.builder import Value
from mortise.providers.simd.microkernels.dot_instruction import DotInstruction, Operand
from mortise.providers.simd.microkernels.instructions.widening import pmaddwd
from mortise.providers.simd.native.target import Target

_NAMES = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}


class Pmaddubsw(DotInstruction):
    name = "pmaddubsw"
    temporaries = 2
    saturates = True

    @staticmethod
    def runs_on(target: Target) -> bool:
        return target.lanes in _NAMES

    def accumulate(self, sums: Value, a: Operand, b: Operand) -> Value:
        return sums + self.widened(self.narrow_step(a, b))

    def most_narrow_steps(self, largest_product: int) -> int:
        return int(highest(I16)) // (2 * largest_product)

    def narrow_step(self, a: Operand, b: Operand) -> Value:
        lanes = a[0].lanes // 2
        return a[0].kernel.intrinsic(_NAMES[lanes // 2], I16, lanes, *a, *b)

    def widened(self, narrow_sums: Value) -> Value:
        return pmaddwd(narrow_sums, narrow_sums.kernel.value(1, I16, narrow_sums.lanes))
