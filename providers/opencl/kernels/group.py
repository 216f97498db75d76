"""What all OpenCL kernels have in common: they are the work of one work-group, in a 1-D launch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import reduce
from typing import NamedTuple

from mortise.compiler.dtypes import I32, I64, U64, DType
from mortise.compiler.ir.arithmetic import LIBRARY_FUNCTIONS
from mortise.compiler.ir.scalar import Expr, Read, find, walk
from mortise.compiler.kernel.builder import Instruction, Int, KernelBuilder, Memory, Value
from mortise.compiler.kernel.opencl import HALF_SPACE, IMAGE_SPACE, PARKED_SPACE, VECTOR_BYTES
from mortise.compiler.kernel.parameters import BufferAddress, CheckNumber, Parameter
from mortise.compiler.routines.work_group import unravel
from mortise.compiler.schedule.layout import typical_stride
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import stride_along
from mortise.compiler.sizes.symbolic import Index, Size, product, terms_of
from mortise.providers.opencl.kernels.configs import Config

LANES = 4
"""Four floats are the widest load that GPUs have."""


class Dialect(NamedTuple):
    general: bool
    """64-bit indices, and no trust in the alignment of buffers. Few runs need either."""
    fp16_slots: frozenset[int] = frozenset()
    """The slots that store float32 in 16 bits."""
    image_slots: frozenset[int] = frozenset()
    """The slots that are read as images."""
    features: frozenset[str] = frozenset()
    """The names of the device's optional features."""
    controls_unrolling: bool = False
    """Whether each loop says if it is to be unrolled. A CPU's compiler does well enough without
    being told, and is far quicker."""
    is_pocl: bool = False


class WorkGroupBuilder(KernelBuilder):
    """Sizes and offsets come from one buffer, so that a launch's arguments rarely change."""

    has_half_conversion = True

    def __init__(self, size: int, dialect: Dialect) -> None:
        super().__init__()
        self.group_size = size
        self.index_type = I64 if dialect.general else I32
        self.parameters: dict[Parameter, int] = {}
        self.slots: list[int] = []
        """The buffers that it takes as arguments."""
        self.keeps_loops_rolled = False
        """Whether the compiler is told to unroll no other loops than the `unrolled` ones. In a
        loop with many sums, it would otherwise run out of registers."""
        self._dialect = dialect
        self._sizes: dict[Parameter, Value] = {}
        self._memories: dict[tuple[int, DType], Memory] = {}
        self.local_id = self.compute("work_item", self.index_type, 1, detail="get_local_id")
        own = self.compute("work_item", U64, 1, detail="get_group_id")
        skipped = self.compute("work_item", U64, 1, detail="get_global_offset")
        self.group_id = (own + skipped // size).cast(self.index_type)
        """Among the launch's groups, which a long launch enqueues in several slices."""

    def _place(self, parameter: Parameter) -> int:
        return self.parameters.setdefault(parameter, len(self.parameters))

    def _parameter(self, parameter: Parameter, multiple: int) -> Value:
        if parameter not in self._sizes:
            detail = self._place(parameter), multiple
            with self.at_entry():
                self._sizes[parameter] = self.compute("size", self.index_type, 1, detail=detail)
        return self._sizes[parameter]

    def size(self, size: Size) -> Int:
        if isinstance(size, int):
            self.integers.computed[size] = None
            return size
        return self._parameter(size, math.gcd(*(factor for _, factor in terms_of(size))))

    def buffer(self, slot: int, dtype: DType) -> Memory:
        if (slot, dtype) not in self._memories:
            if slot not in self.slots:
                self.slots.append(slot)
            space = HALF_SPACE if slot in self._dialect.fp16_slots else "global"
            memory = Memory(
                self, dtype, IMAGE_SPACE if slot in self._dialect.image_slots else space
            )
            alignment = 1 if self._dialect.general else VECTOR_BYTES
            detail = self.slots.index(slot), self._place(BufferAddress(slot)), alignment
            self.prologue.append(Instruction("buffer", memory, (), detail))
            self._memories[slot, dtype] = memory
        return self._memories[slot, dtype]

    def fail_check(self, check: int, value: Value, bound: Value) -> None:
        self.do("fail_check", self._parameter(CheckNumber(check), 1), value, bound)

    def has(self, feature: str) -> bool:
        return feature in self._dialect.features

    def group_position(self, grid: Sequence[Size]) -> list[Int]:
        return unravel(self.group_id, [self.size(count) for count in grid])

    def local(self, dtype: DType, count: int) -> Memory:
        """Memory that the group shares."""
        return self._array(dtype, count, "local")

    def private(self, dtype: DType, count: int) -> Memory:
        """Registers, provided that only `unrolled` loops index them."""
        return self._array(dtype, count, "private")

    def parked(self, dtype: DType, count: int) -> Memory:
        """The work-item's own memory, which takes no registers."""
        return self._array(dtype, count, PARKED_SPACE)

    def _array(self, dtype: DType, count: int, space: str) -> Memory:
        memory = Memory(self, dtype, space)
        self.prologue.append(Instruction("array", memory, (), count))
        return memory

    def barrier(self, *, and_global: bool = False) -> None:
        """Wait for the whole group, all of which has to get here."""
        self.do("barrier", detail="CLK_LOCAL_MEM_FENCE" + " | CLK_GLOBAL_MEM_FENCE" * and_global)

    def out_of_step(self) -> AbstractContextManager[None]:
        """For loops that each work-item should finish before the next begins, on a CPU.

        PoCL runs a loop that all work-items reach one step at a time for all of them, and moves
        their variables through memory at each step. It cannot tell that this test always passes.
        """
        return self.below(self.local_id, self.group_size, needed=self._dialect.is_pocl)

    @contextmanager
    def loop(self, start: Int, stop: Int, step: Int = 1) -> Iterator[Value]:
        outer = self._block
        with super().loop(start, stop, step) as counter:
            outer[-1].detail = "unroll 1" if self.keeps_loops_rolled else None
            yield counter

    @contextmanager
    def unrolled(self, count: int) -> Iterator[Int]:
        """A loop that the driver unrolls, which keeps the source short."""
        if count == 1:
            yield 0
            return
        outer = self._block
        with self.loop(0, count) as counter:
            outer[-1].detail = "unroll"
            yield counter

    @contextmanager
    def below(self, position: Int, end: Int, *, needed: bool = True) -> Iterator[None]:
        """A block for positions before the end. Without `needed`, all are known to be."""
        with self.when(self.value(position) < end) if needed else nullcontext():
            yield


class OpenCLKernel(ABC):
    """A kernel. Subclasses are frozen dataclasses, so that equal ones share their source."""

    config: Config

    @property
    @abstractmethod
    def grid(self) -> Sequence[Size]:
        """How many work-groups there are along each axis. Their numbers are row-major."""

    @property
    @abstractmethod
    def group_cost(self) -> Size:
        """Roughly the operations of one group. A long launch is cut up, so that it can be ended."""

    @abstractmethod
    def emit(self, k: WorkGroupBuilder) -> None: ...


def lane(value: Value, number: int) -> Value:
    return value if value.lanes == 1 else value.shuffle([number])


def joined(values: Sequence[Value]) -> Value:
    """One vector with the lanes of all."""
    return reduce(lambda a, b: a.shuffle(range(a.lanes + b.lanes), b), values)


def cost_of(*exprs: Expr) -> int:
    """Roughly the instructions for one element of these expressions."""
    weights = {"constant": 0, "read": 8} | dict.fromkeys(LIBRARY_FUNCTIONS, 20)
    return sum(weights.get(expr.operation, 1) for expr in walk(*exprs))


def reads_of(*exprs: Expr) -> list[Read]:
    """The reads, those that cover the most memory first."""
    reads = find(Read, *exprs)
    return sorted(reads, key=lambda read: -estimate(product(i.extent for i in read.indices)))


def step_along(read: Read, index: Index) -> float:
    """About how far a read moves with an index; without end if it does not depend on it."""
    return typical_stride(read.offset, index) or math.inf


def has_vectors(reads: Sequence[Read], index: Index) -> bool:
    """Whether an index falls into whole vectors, which each read finds in one piece or place."""
    strides = {stride_along(read.offset, index) for read in reads}
    return index.extent % LANES == 0 and 1 in strides and strides <= {0, 1}
