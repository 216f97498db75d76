"""The base of micro-kernels that take both operands packed, in steps of any length.

    a step of A:   [row of the tile: MR][k_group]      `given.a_rows[0]` is the tile's first step
    a step of B:   [column: NR][k_group]

The last step is filled up with zeros, and so are the columns of the last panel.
"""

from abc import abstractmethod
from typing import ClassVar, Self

from mortise.compiler.dtypes import DType
from mortise.compiler.kernel.builder import Int, Memory
from mortise.compiler.kernel.conversions import to_storage
from mortise.providers.simd.microkernels.interface import MicroKernel
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.target import Target


class PackedMicroKernel(MicroKernel):
    a_type: ClassVar[DType]
    """float32, bfloat16 or uint8. B has the same type, except that it is int8 beside uint8."""

    @classmethod
    @abstractmethod
    def for_target(cls, target: Target) -> Self | None:
        """The kernel with its tile's shape, or None if the target cannot run it."""

    @property
    def a_step_bytes(self) -> int:
        return self.k_group * self.a_type.itemsize

    @property
    def b_step_bytes(self) -> int:
        return self.nr * self.a_step_bytes

    def pack_a(self, k: NativeFunction, elements: Memory, to: Memory, row: Int) -> None:
        step = to_storage(elements.load(0, self.k_group), self.a_type)
        to.viewed(step.dtype).store(0, step)
