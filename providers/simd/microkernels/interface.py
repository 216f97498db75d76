"""A micro-kernel multiplies MR rows of A by a panel of B, and keeps the sums in registers.

                       panel of B: for each step, NR columns
                     +---------------+
                step | b0  b1  b2  b3|      A *step* covers one K group: the elements of the sum
                     +---------------+      that are multiplied together, such as one float32,
    row 0  ... a0    | c00 c01 c02 c03|     two bfloat16 values or four bytes.
    row 1  ... a1    | c10 c11 c12 c13|
    ...                tile of C

Each is a set of functions, one for each number of rows up to MR, with the same arguments. They are
compiled once for all layers of all models, and a kernel calls them through a table.

To add one, subclass `DotInstruction`, `MatrixInstruction` or `PackedMicroKernel`. The planner
prepares their operands.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from mortise.compiler.dtypes import I64, U8, DType
from mortise.compiler.kernel.builder import Int, Memory
from mortise.compiler.schedule.layout import Buffer
from mortise.providers.simd.native.caches import Caches
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.target import Target

MOST_ROWS = 8
"""Each row of A needs a general register for its address."""


class MicroKernelArguments:
    """What a micro-kernel's function receives. `MicroKernel.call` explains each."""

    def __init__(self, k: NativeFunction, sum_type: DType) -> None:
        self.a_rows, self.a_offsets = k.pointer_argument(I64), k.pointer_argument(I64)
        self.b, self.steps = k.pointer_argument(U8), k.integer_argument()
        self.c, self.c_pitch = k.pointer_argument(sum_type), k.integer_argument()
        self.accumulate, self.extra = k.integer_argument(), k.pointer_argument(U8)
        self.stream, self.stream_stride = k.pointer_argument(U8), k.integer_argument()
        self.queue, self.queue_length = k.pointer_argument(I64), k.integer_argument()


@dataclass(frozen=True)
class MicroKernel(Buffer, ABC):
    """As a launch's buffer, it is the table of its functions' addresses, which the loader fills."""

    target: Target
    mr: int
    vectors: int
    lanes: int

    @property
    def caches(self) -> Caches:
        return self.target.caches

    @property
    def nr(self) -> int:
        return self.vectors * self.lanes

    @property
    @abstractmethod
    def name(self) -> str:
        """The stem of its files in a dump, such as "fma-6x64". Unequal kernels differ in it."""

    @property
    @abstractmethod
    def k_group(self) -> int:
        """How many elements of the sum one step covers."""

    @property
    @abstractmethod
    def sum_type(self) -> DType: ...

    @property
    @abstractmethod
    def a_step_bytes(self) -> int:
        """The size of one step of one row of A."""

    @property
    @abstractmethod
    def b_step_bytes(self) -> int:
        """The size of one step of a panel."""

    @abstractmethod
    def emit(self, k: NativeFunction, given: MicroKernelArguments, rows: int) -> None: ...

    @property
    def can_accumulate(self) -> bool:
        """Whether a deep panel may be cut into slices, each of which adds to C."""
        return False

    @property
    def widens_b(self) -> bool:
        """Whether a call with MR rows also stores its 16-bit panel as float32, at `extra`.

        The table then goes on with the functions that take such a float32 panel.
        """
        return False

    @property
    def corrections_pitch(self) -> int:
        """How far apart the panels' entries are, if B has a table of int32 for `extra`."""
        return 0

    def prefetches_in(self, steps: Int) -> Int:
        """How many lines of the `stream` a call fetches."""
        return 0

    def pack_a(self, k: NativeFunction, elements: Memory, to: Memory, row: Int) -> None:
        """Pack the `k_group` elements of a step. Only a kernel that cannot read A in place does.

        The kernel `PackA` then stores A as `[batch, tile, step, row of the tile, a_step_bytes]`.
        `to` is the place of this `row` of the tile.
        """
        raise NotImplementedError

    @property
    def packs_a(self) -> bool:
        return type(self).pack_a is not MicroKernel.pack_a

    def functions(self) -> list[NativeFunction]:
        """The table's entries. Entry n multiplies n + 1 rows."""
        return [self.function(rows) for rows in range(1, self.mr + 1)]

    def function(self, rows: int) -> NativeFunction:
        k = NativeFunction(self.target)
        self.emit(k, MicroKernelArguments(k, self.sum_type), rows)
        return k

    @staticmethod
    def call(
        k: NativeFunction,
        table: Memory,
        rows: Int,
        steps: Int,
        *,
        a_rows: Memory,
        b: Memory,
        c: Memory,
        c_pitch: Int,
        a_offsets: Memory | None = None,
        accumulate: Int = 0,
        extra: Memory | None = None,
        stream: tuple[Memory, Int] | None = None,
        queue: tuple[Memory, Int] | None = None,
    ) -> None:
        """Multiply the rows whose addresses are in `a_rows` by the panel `b`, into `c`.

        An indirect kernel finds each step of a row through `a_offsets`, which are in bytes. With a
        positive `accumulate`, the sums are added to `c`. Meanwhile the kernel may prefetch along a
        `stream`, which is a start and a stride in bytes, and the lines of a `PrefetchQueue`.
        """
        operands = a_rows, a_offsets or a_rows, b, steps, c, c_pitch, accumulate, extra or c
        k.call(table.load(rows - 1), *operands, *(stream or (c, 0)), *(queue or (c, 0)))
