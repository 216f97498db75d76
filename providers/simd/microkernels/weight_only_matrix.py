"""Weight-only quantisation with a matrix instruction, for which A is packed in pairs of rows.

a step of a pair:   8 values of row 0,  8 of row 1, ...  scale and offset of row 0,  of row 1
"""

from dataclasses import dataclass
from typing import Self

from mortise.compiler.dtypes import F32, I8, I32, U8
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.providers.simd.microkernels.dot_instruction import MatrixInstruction
from mortise.providers.simd.microkernels.instructions import matrix_instruction
from mortise.providers.simd.microkernels.weight_only import WeightOnlyMicroKernel
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.target import Target

_WORD = MatrixInstruction.word.itemsize


@dataclass(frozen=True)
class WeightOnlyMatrixKernel(WeightOnlyMicroKernel):
    dot: MatrixInstruction

    @classmethod
    def where_fast(cls, target: Target, bits: int, block: int) -> Self | None:
        """With two bits, one word would hold more weights than the smallest block."""
        dot = matrix_instruction(target, I8 if bits < 8 else U8)
        return cls(target, 8, 2, target.lanes, bits, block, dot) if dot and bits > 2 else None

    def rows_of(self, step_of_a: Memory, rows: int) -> list[Memory]:
        return [step_of_a.at(n // 2 * 2 * self.a_step_bytes + n % 2 * _WORD) for n in range(rows)]

    def scale_and_offset(self, step_of_a: Memory) -> Memory:
        return step_of_a.at(2 * self.block).viewed(F32)

    def pack_a(self, k: NativeFunction, elements: Memory, to: Memory, row: Int) -> None:
        super().pack_a(k, elements, to.at((row & 1) * (_WORD - self.a_step_bytes)), row)

    def store_quantised(self, to: Memory, done: Value, quantised: Value) -> None:
        for n in range(0, quantised.lanes, _WORD):
            to.viewed(I8).store((done + n) * 2, quantised.shuffle(range(n, n + _WORD)))

    def multiply_block(self, k: NativeFunction, a: list[Memory], b: Memory) -> list[list[Value]]:
        pairs, dot, lanes = a[::2], self.dot, self.lanes
        sums = [[k.variable(k.value(0, I32, lanes)) for _ in range(self.nr // 2)] for _ in pairs]
        for first, number, columns in self.each_field(k, b, len(a)):
            for pair, own in zip(pairs, sums, strict=True):
                words = pair.viewed(I32).at(first * lanes).load(number * lanes, lanes)
                for total, column in zip(own, columns, strict=True):
                    total.value = dot.accumulate(total.value, column, dot.prepare_b(words))
                if len(pairs) > 1:
                    k.hold(*(total.value for total in own))
        # The weights were the first operand, so the two rows' sums alternate.
        return [
            [
                x.value.shuffle(range(row % 2, 2 * lanes, 2), y.value)
                for x, y in zip(sums[row // 2][::2], sums[row // 2][1::2], strict=True)
            ]
            for row in range(len(a))
        ]
