"""Arm's extension BF16. Its sums are float32, but are rounded to odd and have no subnormals."""

from mortise.compiler.dtypes import BF16, F32
from mortise.compiler.kernel.builder import Value
from mortise.providers.simd.microkernels.dot_instruction import (
    DotInstruction,
    MatrixInstruction,
    Operand,
)
from mortise.providers.simd.native.target import Target


class Bfdot(DotInstruction):
    name = "bfdot"
    a_type = b_type = BF16
    sum_type = F32

    @staticmethod
    def runs_on(target: Target) -> bool:
        return "bf16" in target.features

    def accumulate(self, sums: Value, a: Operand, b: Operand) -> Value:
        name = "llvm.aarch64.neon.bfdot.v4f32.v8bf16"
        return sums.kernel.intrinsic(name, F32, sums.lanes, sums, *a, *b)


class Bfmmla(MatrixInstruction, Bfdot):
    name = "bfmmla"
    intrinsic = "llvm.aarch64.neon.bfmmla"
