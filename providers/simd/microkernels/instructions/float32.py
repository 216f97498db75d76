"""float32, with a fused multiply-add or without."""

from typing import cast

from mortise.compiler.dtypes import F32
from mortise.compiler.kernel.builder import Value
from mortise.providers.simd.microkernels.dot_instruction import DotInstruction, Operand
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.target import Target


class Fma(DotInstruction):
    name = "fma"
    a_type = b_type = sum_type = F32

    @staticmethod
    def runs_on(target: Target) -> bool:
        return target.isa != "sse"

    def accumulate(self, sums: Value, a: Operand, b: Operand) -> Value:
        return a[0].multiply_add(b[0], sums)


class MultiplyThenAdd(Fma):
    name = "mulps"
    temporaries = 2

    @staticmethod
    def runs_on(target: Target) -> bool:
        return target.is_x86

    def accumulate(self, sums: Value, a: Operand, b: Operand) -> Value:
        product = a[0] * b[0]
        sums += product
        # Without this, LLVM moves the sum into the product's register.
        cast(NativeFunction, sums.kernel).hold(product, sums)
        return sums
