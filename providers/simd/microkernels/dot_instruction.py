"""What a micro-kernel has to know about a multiply-accumulate instruction."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from mortise.compiler.dtypes import I8, I32, U8, U32, U64, DType
from mortise.compiler.kernel.builder import Value
from mortise.providers.simd.native.target import Target

EACH_BYTE = 0x01010101

Operand = tuple[Value, ...]
"""A vector of words in the registers that the instruction takes, prepared once for many uses."""


@dataclass(frozen=True)
class DotInstruction(ABC):
    """Adds to each 32-bit lane the dot product of a *word* of A and a word of B.

    A word is 32 bits and holds one K group. The defaults describe uint8 times int8.
    """

    name: ClassVar[str]
    """Micro-kernels have this name in a dump."""
    a_type: ClassVar[DType] = U8
    """float32, bfloat16 or uint8. No product has a left operand of any other type."""
    b_type: ClassVar[DType] = I8
    sum_type: ClassVar[DType] = I32
    """Words are loaded as this type too."""
    word: ClassVar[DType] = U32
    """An integer as long as a word."""
    operand_registers: ClassVar[int] = 1
    """How many vectors `prepare_a` and `prepare_b` each give."""
    temporaries: ClassVar[int] = 0
    """How many registers `accumulate` needs beside its operands."""
    a_bias: ClassVar[int] = 0
    """How much `prepare_a` subtracts from each element. Kernels make up for it."""
    saturates: ClassVar[bool] = False
    """Whether it is wrong if two neighbouring products add up to more than 16 bits hold."""

    @staticmethod
    @abstractmethod
    def runs_on(target: Target) -> bool: ...

    @abstractmethod
    def accumulate(self, sums: Value, a: Operand, b: Operand) -> Value:
        """The sums, with the dot product of each lane's two words added."""

    def most_narrow_steps(self, largest_product: int) -> int:
        """How many steps `narrow_step` can add up, if it is quicker than `accumulate`, or 0."""
        return 0

    def narrow_step(self, a: Operand, b: Operand) -> Value:
        """The products, in narrower lanes than the sums have."""
        raise NotImplementedError

    def widened(self, narrow_sums: Value) -> Value:
        raise NotImplementedError

    def prepare_a(self, words: Value) -> Operand:
        """Takes a word of A in each lane. `prepare_b` takes one word of each column."""
        return (words.reinterpret(self.a_type),)

    def prepare_b(self, words: Value) -> Operand:
        return (words.reinterpret(self.b_type),)

    def broadcast_a(self, words: Value) -> Operand:
        """`prepare_a`, where all lanes are known to hold the same word."""
        return self.prepare_a(words)

    def initial_sums(self, lanes: int, bs: Sequence[Operand]) -> Value:
        """What a sum over these words of B has to start from, to make up for `a_bias`."""
        total = zero = bs[0][0].kernel.value(0, self.sum_type, lanes)
        for b in bs if self.a_bias else ():
            total = self.accumulate(total, self.prepare_a(zero), b)
        return -total


class MatrixInstruction(DotInstruction):
    """Adds the product of two rows of A and two columns of B to the sums `c00 c01 c10 c11`.

    An operand holds two words of 64 bits.
    """

    word = U64
    intrinsic: ClassVar[str]

    def accumulate(self, sums: Value, a: Operand, b: Operand) -> Value:
        return sums.kernel.intrinsic(self.intrinsic, self.sum_type, sums.lanes, sums, *a, *b)
