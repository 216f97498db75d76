"""The micro-kernel for any `DotInstruction`: each word of A is broadcast to all columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Self

from mortise.compiler.dtypes import F32, I32, I64, DType
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.kernel.builder import Int, Memory, Value, Variable
from mortise.compiler.kernel.conversions import from_storage, storage_type
from mortise.compiler.kernel.summation import BLOCK, MOST_PLAIN_CARRIES, kahan_add
from mortise.providers.simd.microkernels import interface
from mortise.providers.simd.microkernels.dot_instruction import DotInstruction, Operand
from mortise.providers.simd.microkernels.in_place import InPlaceMicroKernel, RegisterTile
from mortise.providers.simd.microkernels.instructions import best_instruction
from mortise.providers.simd.microkernels.interface import MicroKernel, MicroKernelArguments
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.target import Target

LONGEST_PLAIN_DEPTH = BLOCK * MOST_PLAIN_CARRIES
"""A longer sum of floats has to be cut into slices, with `carry_slice` after each."""

_LOAD_COST = 0.3
"""Weighs a tile's loads per multiplication against the columns that padding wastes."""


@dataclass(frozen=True)
class BroadcastMicroKernel(InPlaceMicroKernel):
    """If the instruction saturates, `extra` points to the panel's corrections."""

    b_storage: DType = F32
    """For float32, the panel may be float16 or bfloat16, and is widened as it is loaded."""
    has_column_sums: bool = False
    """Whether `extra` points to what makes up for the instruction's bias in each column. Otherwise
    a further row of zeros finds that."""

    @classmethod
    def with_vectors(
        cls, target: Target, dot: DotInstruction, vectors: int, *, has_column_sums: bool = False
    ) -> Self:
        """With as many rows as the registers hold."""
        spare = (vectors + 1) * dot.operand_registers + dot.temporaries
        rows = (target.registers - spare) // vectors - bool(dot.a_bias and not has_column_sums)
        mr = min(max(rows, 1), interface.MOST_ROWS)
        return cls(target, mr, vectors, target.lanes, dot, has_column_sums=has_column_sums)

    @classmethod
    def tiles(
        cls, target: Target, dot: DotInstruction, *, has_column_sums: bool = False
    ) -> list[Self]:
        most = 4 if target.registers > 16 else 2 + (dot.sum_type == F32)
        widths = range(1, most + 1)
        return [cls.with_vectors(target, dot, n, has_column_sums=has_column_sums) for n in widths]

    @classmethod
    def for_columns(
        cls,
        target: Target,
        columns: int,
        dot: DotInstruction | None = None,
        *,
        exact: bool = False,
        has_column_sums: bool = False,
    ) -> Self:
        """The fastest for a B of about this width. If it is `exact`, half vectors may serve."""
        dot = dot or best_instruction(target, F32)

        def cost(micro: Self) -> float:
            padded = -(-columns // micro.nr) * micro.nr
            return padded * (1 + _LOAD_COST * (1 / micro.mr + 1 / micro.vectors))

        shapes = cls.tiles(target, dot, has_column_sums=has_column_sums)
        if exact and target.splits_vectors and dot.sum_type == F32:
            narrow = [replace(micro, lanes=target.lanes // 2) for micro in shapes]
            shapes += [micro for micro in narrow if micro.nr >= columns and micro.vectors % 2]
        return min(shapes, key=cost)

    @property
    def name(self) -> str:
        variants = f"-{self.b_storage}" * self.widens_b + "-sums" * self.has_column_sums
        return super().name + variants

    @property
    def b_step_bytes(self) -> int:
        return self.nr * self.b_storage.itemsize

    @property
    def corrections_pitch(self) -> int:
        return self.nr if self.has_column_sums else self.vectors + 1

    @property
    def widens_b(self) -> bool:
        return self.b_storage != F32

    @property
    def unroll(self) -> int:
        return 4 if self.sum_type == F32 else 2

    def functions(self) -> list[NativeFunction]:
        widened = replace(self, b_storage=F32).functions() if self.widens_b else []
        return super().functions() + widened

    def tile(self, k: NativeFunction, given: MicroKernelArguments, rows: int) -> RegisterTile:
        # On NEON a bias is taken off in a general register, whose broadcast needs no vector unit.
        kind = _BroadcastTile if self.target.is_x86 or self.dot.a_bias else _LaneTile
        return kind(k, self, given, rows)


class _BroadcastTile(RegisterTile):
    micro: BroadcastMicroKernel

    def new_sums(self) -> list[list[Variable]]:
        micro = self.micro
        rows = len(self.a) + bool(micro.dot.a_bias and not micro.has_column_sums)
        return [[self.k.variable(self.zero) for _ in range(micro.vectors)] for _ in range(rows)]

    def _add(self, sums: Sequence[Variable], a: Operand, bs: Sequence[Operand]) -> None:
        for total, b in zip(sums, bs, strict=True):
            total.value = self.micro.dot.accumulate(total.value, a, b)

    def _columns(self, first: Value, offset: int) -> list[Value]:
        micro, lanes = self.micro, self.micro.lanes
        stored = micro.b_storage if micro.widens_b else micro.sum_type
        panel = self.given.b.viewed(storage_type(stored)).at(first * micro.nr)
        places = range(offset * micro.nr, (offset + 1) * micro.nr, lanes)
        columns = [from_storage(panel.load(place, lanes), stored) for place in places]
        if micro.widens_b and len(self.a) == micro.mr:
            for place, column in zip(places, columns, strict=True):
                self.given.extra.viewed(F32).at(first * micro.nr).store(place, column)
        return columns

    def multiply(self, first: Value, count: int) -> None:
        k, micro = self.k, self.micro
        for offset in range(count):
            columns = self._columns(first, offset)
            bs = list(map(micro.dot.prepare_b, columns))
            for sums, word in zip_longest(self.sums, self.words(first, offset)):
                a = word.load().splat(micro.lanes) if word else self.zero
                self._add(sums, micro.dot.broadcast_a(a), bs)
                if micro.sum_type != F32:
                    k.hold(*(total.value for total in sums))
                elif micro.vectors > 1 or k.target.isa != "avx512":  # There, an FMA broadcasts too.
                    k.hold(a, *columns, *(total.value for total in sums))
            self.prefetch(offset)

    def flush(self, adds: Value) -> None:
        if self.micro.dot.saturates:
            self._add_corrections()
        super().flush(adds)

    def _add_corrections(self) -> None:
        """`planning/corrections.py` describes them."""
        k, dot, lanes = self.k, self.micro.dot, self.micro.lanes
        table = self.given.extra.viewed(I32)
        for vector in range(self.micro.vectors):
            begin, end = (table.load(vector + n).cast(I64) for n in (0, 1))
            with k.loop(begin, end, lanes + 1) as place:
                b = dot.prepare_b(table.load(place, lanes))
                words = self.words(table.load(place + lanes).cast(I64), 0)
                for sums, word in zip(self.sums, words, strict=True):
                    self._add([sums[vector]], dot.prepare_a(word.load().splat(lanes)), [b])
                    k.hold(sums[vector].value)

    def results(self) -> list[list[Value]]:
        micro, rows = self.micro, [[total.value for total in sums] for sums in self.sums]
        if not micro.dot.a_bias:
            return rows
        if micro.has_column_sums:
            table = self.given.extra.viewed(I32)
            missing = [table.load(n, micro.lanes) for n in range(0, micro.nr, micro.lanes)]
        else:
            missing = [-total for total in rows.pop()]
        return [[x + y for x, y in zip(row, missing, strict=True)] for row in rows]


class _LaneTile(_BroadcastTile):
    """NEON's products take a word from any lane. A broadcast would take the place of a product."""

    def multiply(self, first: Value, count: int) -> None:
        k, micro, dot = self.k, self.micro, self.micro.dot
        # A narrow tile would wait for its loads, but has the registers to load several steps.
        needed = len(self.a) * (micro.vectors + 1) + micro.vectors * dot.operand_registers
        run = 1 if micro.indirect or needed + dot.temporaries > k.target.registers else count
        loaded: dict[int, Value] = {}
        for offset in range(count):
            bs = list(map(dot.prepare_b, self._columns(first, offset)))
            for row, word in enumerate(self.words(first, offset)):
                if offset % run == 0:
                    loaded[row] = k.in_low_lanes(word.load(0, run))
                a = loaded[row].shuffle([offset % run] * micro.lanes)
                self._add(self.sums[row], dot.prepare_a(a), bs)
                k.hold(*(total.value for total in self.sums[row]))
            self.prefetch(offset)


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
