"""Arm's extension I8MM: products of 2x8 matrices of bytes, and dot products of mixed signs."""

from mortise.compiler.dtypes import I8, I32
from mortise.compiler.kernel.builder import Value
from mortise.providers.simd.microkernels.dot_instruction import (
    DotInstruction,
    MatrixInstruction,
    Operand,
)
from mortise.providers.simd.native.target import Target


class Usdot(DotInstruction):
    name = "usdot"

    @staticmethod
    def runs_on(target: Target) -> bool:
        return "i8mm" in target.features

    def accumulate(self, sums: Value, a: Operand, b: Operand) -> Value:
        name = "llvm.aarch64.neon.usdot.v4i32.v16i8"
        return sums.kernel.intrinsic(name, I32, sums.lanes, sums, *a, *b)


class Usmmla(MatrixInstruction):
    name = "usmmla"
    intrinsic = "llvm.aarch64.neon.usmmla.v4i32.v16i8"
    runs_on = staticmethod(Usdot.runs_on)


class Smmla(Usmmla):
    """For weight-only quantisation, which rounds A to signed bytes."""

    name = "smmla"
    intrinsic = "llvm.aarch64.neon.smmla.v4i32.v16i8"
    a_type = I8
