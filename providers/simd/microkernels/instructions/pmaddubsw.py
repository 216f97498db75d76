"""`pmaddubsw`, for AVX2 and AVX-512 without VNNI. It sums pairs of products in 16 bits."""

from mortise.compiler.dtypes import I16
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
        k, lanes = sums.kernel, sums.lanes
        pairs = k.intrinsic(_NAMES[lanes], I16, 2 * lanes, *a, *b)
        return sums + pmaddwd(pairs, k.value(1, I16, 2 * lanes))
