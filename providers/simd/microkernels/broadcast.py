"""The micro-kernel for any `DotInstruction`: words of A are broadcast from where they lie.

A is therefore never packed. Floats are summed in registers for one block of steps at a time, and
then added to C, which loses far less to rounding than one long sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Self, cast

from mortise.compiler.dtypes import F32, I32, I64, U8, DType
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.kernel.builder import Int, Memory, Value, Variable
from mortise.compiler.kernel.conversions import from_storage, storage_type
from mortise.compiler.kernel.summation import BLOCK, MOST_PLAIN_CARRIES, kahan_add
from mortise.compiler.problems.k_groups import WORD, k_group_of
from mortise.providers.simd.microkernels import interface
from mortise.providers.simd.microkernels.dot_instruction import DotInstruction, Operand
from mortise.providers.simd.microkernels.instructions import best_instruction
from mortise.providers.simd.microkernels.interface import MicroKernel, MicroKernelArguments
from mortise.providers.simd.native.caches import CACHE_LINE
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.target import Target

LONGEST_PLAIN_DEPTH = BLOCK * MOST_PLAIN_CARRIES
"""A longer sum of floats has to be cut into slices, with `carry_slice` after each."""

_LOAD_COST = 0.3
"""Weighs a tile's loads per multiplication against the columns that padding wastes."""


@dataclass(frozen=True)
class BroadcastMicroKernel(MicroKernel):
    """If the instruction saturates, `extra` points to the panel's corrections."""

    dot: DotInstruction
    indirect: bool = False
    """Whether a table gives the offset of each step of a row. Otherwise the steps are adjacent."""
    b_storage: DType = F32
    """For float32, the panel may be float16 or bfloat16, and is widened as it is loaded."""

    @classmethod
    def with_vectors(cls, target: Target, dot: DotInstruction, vectors: int) -> Self:
        """With as many rows as the registers hold. A biased instruction needs one spare row."""
        spare = (vectors + 1) * dot.operand_registers + dot.temporaries
        rows = (target.registers - spare) // vectors - bool(dot.a_bias)
        return cls(target, min(max(rows, 1), interface.MOST_ROWS), vectors, target.lanes, dot)

    @classmethod
    def for_columns(
        cls, target: Target, columns: int, dot: DotInstruction | None = None, *, exact: bool = False
    ) -> Self:
        """The fastest for a B of about this width. If it is `exact`, half vectors may serve."""
        dot = dot or best_instruction(target, F32)

        def cost(micro: Self) -> float:
            padded = -(-columns // micro.nr) * micro.nr
            return padded * (1 + _LOAD_COST * (1 / micro.mr + 1 / micro.vectors))

        most_vectors = 4 if target.registers > 16 else 2 + (dot.sum_type == F32)
        shapes = [cls.with_vectors(target, dot, n) for n in range(1, most_vectors + 1)]
        if exact and target.splits_vectors and dot.sum_type == F32:
            narrow = [replace(micro, lanes=target.lanes // 2) for micro in shapes]
            shapes += [micro for micro in narrow if micro.nr >= columns and micro.vectors % 2]
        return min(shapes, key=cost)

    @property
    def name(self) -> str:
        variants = f"-{self.b_storage}" * self.widens_b + "-indirect" * self.indirect
        return f"{self.dot.name}-{self.mr}x{self.nr}{variants}"

    @property
    def k_group(self) -> int:
        return k_group_of(self.dot.a_type)

    @property
    def sum_type(self) -> DType:
        return self.dot.sum_type

    @property
    def a_step_bytes(self) -> int:
        return WORD

    @property
    def b_step_bytes(self) -> int:
        return self.nr * self.b_storage.itemsize

    @property
    def can_accumulate(self) -> bool:
        return self.sum_type == F32

    @property
    def widens_b(self) -> bool:
        return self.b_storage != F32

    @property
    def unroll(self) -> int:
        return 4 if self.sum_type == F32 else 2

    def prefetches_in(self, steps: Int) -> Int:
        """Enough to fetch a panel of the same size in two calls."""
        return steps // self.unroll * -(-self.unroll * self.nr * WORD // (2 * CACHE_LINE))

    def functions(self) -> list[NativeFunction]:
        widened = replace(self, b_storage=F32).functions() if self.widens_b else []
        return super().functions() + widened

    def emit(self, k: NativeFunction, given: MicroKernelArguments, rows: int) -> None:
        tile, steps, unroll = _RegisterTile(k, self, given, rows), given.steps, self.unroll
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
            tile.step(number, 0)
        start = k.variable(singles)
        with k.loop(first_block, steps + BLOCK, BLOCK) as bound:
            with k.loop(start.value, bound.minimum(steps), unroll) as number:
                for offset in range(unroll):
                    tile.step(number, offset)
            if self.dot.saturates:
                tile.add_corrections()
            tile.flush(adds=bound + given.accumulate > first_block)
            start.value = bound


class _RegisterTile:
    """The sums of one call."""

    def __init__(
        self, k: NativeFunction, micro: BroadcastMicroKernel, given: MicroKernelArguments, rows: int
    ) -> None:
        self.k, self.micro, self.given = k, micro, given
        self.a = [k.memory(given.a_rows.load(row), U8) for row in range(rows)]
        self.zero = k.value(0, micro.sum_type, micro.lanes)
        # A further row of zeros sums to what the instruction's bias adds to every row.
        count = rows + bool(micro.dot.a_bias)
        self.sums = [[k.variable(self.zero) for _ in range(micro.vectors)] for _ in range(count)]
        self.prefetched = k.variable(k.address(given.stream))

    def _words(self, number: Value, offset: int) -> list[Memory]:
        """Where each row has its word of the step `number + offset`."""
        if self.micro.indirect:
            number, offset = self.given.a_offsets.at(number).load(offset), 0
        else:
            number = number * WORD
        return [row.at(number).viewed(self.micro.sum_type).at(offset) for row in self.a]

    def _add(self, sums: Sequence[Variable], a: Value, bs: Sequence[Operand]) -> None:
        prepared = self.micro.dot.prepare_a(a)
        for total, b in zip(sums, bs, strict=True):
            total.value = self.micro.dot.accumulate(total.value, prepared, b)

    def step(self, number: Value, offset: int) -> None:
        k, micro, lanes = self.k, self.micro, self.micro.lanes
        stored = micro.b_storage if micro.widens_b else micro.sum_type
        panel = self.given.b.viewed(storage_type(stored)).at(number * micro.nr)
        places = range(offset * micro.nr, (offset + 1) * micro.nr, lanes)
        columns = [from_storage(panel.load(place, lanes), stored) for place in places]
        if micro.widens_b and len(self.a) == micro.mr:
            for place, column in zip(places, columns, strict=True):
                self.given.extra.viewed(F32).at(number * micro.nr).store(place, column)
        bs = list(map(micro.dot.prepare_b, columns))
        for sums, word in zip_longest(self.sums, self._words(number, offset)):
            a = word.load().splat(lanes) if word else self.zero
            self._add(sums, a, bs)
            if micro.sum_type != F32:
                k.hold(*(total.value for total in sums))
            elif micro.vectors > 1 or k.target.isa != "avx512":  # There, one FMA broadcasts too.
                k.hold(a, *columns, *(total.value for total in sums))
        for _ in range(offset, cast(int, micro.prefetches_in(micro.unroll)), micro.unroll):
            k.prefetch(k.memory(self.prefetched.value), level=2)
            self.prefetched.value = k.opaque(self.prefetched.value + self.given.stream_stride)

    def add_corrections(self) -> None:
        """`planning/corrections.py` describes them."""
        k, lanes, table = self.k, self.micro.lanes, self.given.extra.viewed(I32)
        for vector in range(self.micro.vectors):
            begin, end = (table.load(vector + n).cast(I64) for n in (0, 1))
            with k.loop(begin, end, lanes + 1) as place:
                b = self.micro.dot.prepare_b(table.load(place, lanes))
                words = self._words(table.load(place + lanes).cast(I64), 0)
                for sums, word in zip(self.sums, words, strict=True):
                    self._add([sums[vector]], word.load().splat(lanes), [b])
                    k.hold(sums[vector].value)

    def flush(self, adds: Value) -> None:
        """Store the sums in C, or add them to it, and start again from zero."""
        c, lanes = self.given.c, self.micro.lanes
        places = [
            (total, bias, self.given.c_pitch * row + vector * lanes)
            for row, sums in enumerate(self.sums[: len(self.a)])
            for vector, (total, bias) in enumerate(zip(sums, self.sums[-1], strict=True))
        ]
        if self.micro.can_accumulate:
            with self.k.when(adds):
                for total, _, place in places:
                    total.value += c.load(place, lanes)
        for total, bias, place in places:
            c.store(place, total.value - bias.value if self.micro.dot.a_bias else total.value)
            total.value = 0


def carry_slice(
    k: NativeFunction,
    micro: MicroKernel,
    totals: Memory,
    c: Memory,
    rows: Int,
    start: Value,
    is_last: Value,
) -> None:
    """Move the sums of the slice that began at the step `start` into compensated totals.

    After the last slice, C holds the whole sums.
    """
    with k.loop(0, rows * micro.nr, micro.lanes) as n:
        before = where(start > 0, totals.load(n, micro.lanes), 0)
        total, residual = kahan_add(before, c.load(n, micro.lanes))
        totals.store(n, total)
        c.store(n, where(is_last, total, residual))
