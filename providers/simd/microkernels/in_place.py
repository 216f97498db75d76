"""The base of micro-kernels that read the rows of A where they lie, so that A is never packed.

Floats are summed in registers for one block of steps at a time, and then added to C, which loses
far less to rounding than one long sum.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import cast

from mortise.compiler.dtypes import F32, U8, DType
from mortise.compiler.kernel.builder import Int, Memory, Value, Variable
from mortise.compiler.kernel.summation import BLOCK
from mortise.providers.simd.microkernels.dot_instruction import DotInstruction
from mortise.providers.simd.microkernels.interface import MicroKernel, MicroKernelArguments
from mortise.providers.simd.native.caches import CACHE_LINE
from mortise.providers.simd.native.function import NativeFunction


@dataclass(frozen=True)
class InPlaceMicroKernel(MicroKernel):
    dot: DotInstruction
    indirect: bool = False
    """Whether a table gives the offset of each step of a row. Otherwise the steps are adjacent."""

    @abstractmethod
    def tile(self, k: NativeFunction, given: MicroKernelArguments, rows: int) -> "RegisterTile": ...

    @property
    @abstractmethod
    def unroll(self) -> int:
        """The steps in one pass of the main loop."""

    @property
    def name(self) -> str:
        return f"{self.dot.name}-{self.mr}x{self.nr}" + "-indirect" * self.indirect

    @property
    def k_group(self) -> int:
        return self.dot.word.itemsize // self.dot.a_type.itemsize

    @property
    def sum_type(self) -> DType:
        return self.dot.sum_type

    @property
    def a_step_bytes(self) -> int:
        return self.dot.word.itemsize

    @property
    def b_step_bytes(self) -> int:
        return self.nr * self.a_step_bytes

    @property
    def can_accumulate(self) -> bool:
        return self.sum_type == F32

    def prefetches_in(self, steps: Int) -> Int:
        """Enough to fetch a panel of the same size in two calls."""
        nbytes = self.unroll * self.nr * self.a_step_bytes
        return steps // self.unroll * -(-nbytes // (2 * CACHE_LINE))

    def emit(self, k: NativeFunction, given: MicroKernelArguments, rows: int) -> None:
        tile, steps, unroll = self.tile(k, given, rows), given.steps, self.unroll
        # The first block takes the single steps, so that all others are whole unrolled passes.
        # Each single step also prefetches one line of the queue.
        first_block = steps
        if self.can_accumulate:
            first_block = steps.minimum(BLOCK - (-steps & (unroll - 1)))
        singles = first_block - (first_block - given.queue_length).maximum(0) // unroll * unroll
        with k.loop(first_block, given.queue_length) as number:
            k.prefetch(k.memory(given.queue.load(number)), level=2)
        with k.loop(0, singles) as number:
            k.prefetch(k.memory(given.queue.load(number)), level=2)
            tile.multiply(number, 1)
        start = k.variable(singles)
        with k.loop(first_block, steps + BLOCK, BLOCK) as bound:
            with k.loop(start.value, bound.minimum(steps), unroll) as number:
                tile.multiply(number, unroll)
            tile.flush(adds=bound + given.accumulate > first_block)
            start.value = bound


class RegisterTile(ABC):
    """The sums of one call."""

    def __init__(
        self, k: NativeFunction, micro: InPlaceMicroKernel, given: MicroKernelArguments, rows: int
    ) -> None:
        self.k, self.micro, self.given = k, micro, given
        self.a = [k.memory(given.a_rows.load(row), U8) for row in range(rows)]
        self.zero = k.value(0, micro.sum_type, micro.lanes)
        self.sums = self.new_sums()
        self._prefetched = k.variable(k.address(given.stream))

    @abstractmethod
    def new_sums(self) -> list[list[Variable]]: ...

    @abstractmethod
    def multiply(self, first: Value, count: int) -> None:
        """Add so many steps to the sums."""

    @abstractmethod
    def results(self) -> list[list[Value]]:
        """The vectors of each row of C."""

    def words(self, first: Value, offset: int) -> list[Memory]:
        """Where each row has its word of the step `first + offset`."""
        if self.micro.indirect:
            first, offset = self.given.a_offsets.at(first).load(offset), 0
        else:
            first = first * self.micro.a_step_bytes
        sum_type = self.micro.sum_type
        offset *= self.micro.a_step_bytes // sum_type.itemsize
        return [row.at(first).viewed(sum_type).at(offset) for row in self.a]

    def prefetch(self, offset: int) -> None:
        """This step's share of the stream."""
        k, micro = self.k, self.micro
        for _ in range(offset, cast(int, micro.prefetches_in(micro.unroll)), micro.unroll):
            k.prefetch(k.memory(self._prefetched.value), level=2)
            self._prefetched.value = k.opaque(self._prefetched.value + self.given.stream_stride)

    def flush(self, adds: Value) -> None:
        """Store the sums in C, or add them to it, and start again from zero."""
        k, c, lanes = self.k, self.given.c, self.micro.lanes
        places = [
            (total, self.given.c_pitch * row + vector * lanes)
            for row, totals in enumerate(self.results())
            for vector, total in enumerate(totals)
        ]
        if self.micro.can_accumulate:
            totals = [(k.variable(total), place) for total, place in places]
            with k.when(adds):
                for variable, place in totals:
                    variable.value += c.load(place, lanes)
            places = [(variable.value, place) for variable, place in totals]
        for total, place in places:
            c.store(place, total)
        for variable in (x for sums in self.sums for x in sums):
            variable.value = 0
