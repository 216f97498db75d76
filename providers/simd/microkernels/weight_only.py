"""The micro-kernel for weight-only quantisation, which unpacks the weights in registers.

One step is one block of the quantisation. Lanes are columns, so nothing is summed across a vector.

    a step of B:   words of quantised weights[NR] ...  scales[NR]  zero points[NR]
    a step of A:   values[block]  scale  offset

Within a block the quantised weights `q` are multiplied as they are. The sum is then corrected once:
`sum(a * (q - zero) * scale) = (sum(a * q) - zero * sum(a)) * scale`.

A is packed as int8 where the model allows that, and otherwise as float32. A float is multiplied by
a weight that was masked out of its word but not shifted down, so packing divides it by that power
of two.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import add
from typing import Self

import numpy as np

from mortise.compiler.dtypes import F32, I8, I32, U8, U32, DType
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.conversions import from_storage, storage_type
from mortise.compiler.problems.k_groups import WORD
from mortise.providers.simd.microkernels import interface
from mortise.providers.simd.microkernels.dot_instruction import EACH_BYTE, DotInstruction, Operand
from mortise.providers.simd.microkernels.instructions import best_instruction
from mortise.providers.simd.microkernels.instructions.float32 import Fma
from mortise.providers.simd.microkernels.interface import MicroKernel, MicroKernelArguments
from mortise.providers.simd.native.caches import CACHE_LINE
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.target import Target

_RUN = 16
"""Every block is a multiple of this, and this is a multiple of the weights in a word."""
_LARGEST_INT8 = 127
_LEAST_SCALE = 2.0**-126
"""The reciprocal of anything smaller could overflow, so such a block counts as zeros."""
_MOST_UNROLLED = 128
"""Products in one pass of the innermost loop."""
_PREFETCH_BYTES = 3072
"""What one core has to keep in flight to draw all the bandwidth that it can."""
_STREAMS, _STREAM_BYTES = 4, 8192

_Sums = Iterable[Iterable[Value]]
"""By row and vector."""


@dataclass(frozen=True)
class WeightOnlyMicroKernel(MicroKernel):
    bits: int
    block: int
    dot: DotInstruction | None
    """The instruction if A is int8. Its unsigned operand takes the weights."""
    scale_type: DType = F32
    zero_type: DType | None = None
    zero_point: float = 0
    """That of all blocks, if there is no `zero_type`."""
    is_large: bool = False
    """Whether a single row should fetch the weights in several streams."""

    @classmethod
    def of(cls, target: Target, bits: int, block: int, *, quantises_a: bool) -> Self:
        """Two vectors wide, so that even a narrow matrix has a panel for each thread."""
        dot = best_instruction(target, U8, may_saturate=bits < 8) if quantises_a else None
        rows = min((target.registers - 7) // 2, interface.MOST_ROWS)
        return cls(target, rows, 2, target.lanes, bits, block, dot)

    @property
    def name(self) -> str:
        zero = self.zero_type or self.zero_point
        weights = f"int{self.bits}x{self.block}-{self.scale_type}-{zero}" + "-large" * self.is_large
        return f"{self.dot.name if self.dot else 'float'}-{self.mr}x{self.nr}-{weights}"

    @property
    def k_group(self) -> int:
        return self.block

    @property
    def sum_type(self) -> DType:
        return F32

    @property
    def a_step_bytes(self) -> int:
        return self.block * (1 if self.dot else F32.itemsize) + 2 * F32.itemsize

    @property
    def scales_at(self) -> int:
        return self.block * self.bits // 8 * self.nr

    @property
    def zeros_at(self) -> int:
        return self.scales_at + self.nr * self.scale_type.itemsize

    @property
    def b_step_bytes(self) -> int:
        return self.zeros_at + (self.nr * self.zero_type.itemsize if self.zero_type else 0)

    @property
    def word(self) -> DType:
        return self.dot.word if self.dot else U32

    @property
    def _per_word(self) -> int:
        return 8 * self.word.itemsize // self.bits

    @property
    def _fields(self) -> int:
        """How many masks take a word apart. With int8, each takes a weight from every byte."""
        return self._per_word // (self.word.itemsize if self.dot else 1)

    @property
    def _bias(self) -> int:
        """Weights below 128 suit an instruction for signed bytes as they are."""
        return self.dot.a_bias if self.dot and self.bits == 8 else 0

    def _shift_left_in(self, field: int) -> int:
        """The highest weight of a word is shifted down after all, because it holds the sign bit."""
        return field * self.bits if field < self._per_word - 1 else 0

    def scale_and_offset(self, step_of_a: Memory) -> Memory:
        return step_of_a.at(self.a_step_bytes).viewed(F32).at(-2)

    def pack_a(self, k: NativeFunction, elements: Memory, to: Memory, row: Int) -> None:
        scale, total = k.value(1, F32), k.variable(k.value(0, F32, _RUN))
        if self.dot:
            largest = k.variable(k.value(0, I32, _RUN))
            with k.loop(0, self.block, _RUN) as done:
                # The bits of magnitudes are ordered as they are, and NaN is above them all.
                largest.value = largest.value.maximum(abs(elements.load(done, _RUN)).bitcast(I32))
            scale = largest.value.reduce_lanes("maximum").bitcast(F32) / _LARGEST_INT8
        with k.loop(0, self.block, _RUN) as done:
            x = elements.load(done, _RUN)
            if self.dot:
                x = (x * where(scale >= _LEAST_SCALE, 1 / scale, 0)).call("rint")
                quantised = where(x.is_nan(), 0, x).cast(I32).cast(I8)
                order = np.arange(_RUN).reshape(-1, self.word.itemsize, self._fields)
                self.store_quantised(
                    to, done, quantised.shuffle(order.swapaxes(1, 2).ravel().tolist())
                )
            else:
                factors = (2.0 ** -self._shift_left_in(n % self._per_word) for n in range(_RUN))
                to.viewed(F32).store(done, x * Value(k, F32, _RUN, tuple(factors)))
            total.value += x
        factor = -1.0 if self.zero_type else self._bias - self.zero_point
        self.scale_and_offset(to).store(0, scale)
        self.scale_and_offset(to).store(1, total.value.reduce_lanes("add") * scale * factor)

    def store_quantised(self, to: Memory, done: Value, quantised: Value) -> None:
        to.viewed(I8).store(done, quantised)

    def passes_in_block(self, rows: int) -> int:
        """How often the innermost loop runs."""
        words = run = self.block // self._per_word
        while run % 2 == 0 and run * self._fields * rows * self.vectors > _MOST_UNROLLED:
            run //= 2
        return words // run

    def emit(self, k: NativeFunction, given: MicroKernelArguments, rows: int) -> None:
        c = [given.c.at(row * self.nr) for row in range(rows)]  # It is always this dense.
        for row in c:
            row.store(0, k.value(0, F32, self.nr))
        tile = k.memory(given.a_rows.load(), U8)
        with k.loop(0, given.steps) as step:
            a = self.rows_of(tile.at(step * (self.mr * self.a_step_bytes)), rows)
            b = given.b.at(step * self.b_step_bytes)
            for line in range(0, self.b_step_bytes, CACHE_LINE):
                ahead = b.at(_PREFETCH_BYTES + line)
                k.prefetch(
                    _in_streams(k, b.at(line)) if self.is_large and rows == 1 else ahead, level=1
                )
            self._add_block(a, b, self.multiply_block(k, a, b), c)

    def rows_of(self, step_of_a: Memory, rows: int) -> list[Memory]:
        return [step_of_a.at(n * self.a_step_bytes) for n in range(rows)]

    def each_field(
        self, k: NativeFunction, b: Memory, rows: int
    ) -> Iterator[tuple[Value, int, list[Operand]]]:
        """Inside a loop over the block, the weights that go with each word of a row of A.

        That word's number is given in two parts, of which the second is a constant.
        """
        words, pitch = self.block // self._per_word, self.nr * self.word.itemsize // WORD
        run = words // self.passes_in_block(rows)
        with k.loop(0, words, run) as first:
            for offset in range(run):
                packed = b.viewed(U32).at(first * pitch).at(offset * pitch)
                vectors = [packed.load(n, self.lanes) for n in range(0, pitch, self.lanes)]
                for field in range(self._fields):
                    weights = self._unpacked(vectors, field)
                    yield first * self._fields, offset * self._fields + field, weights

    def _unpacked(self, words: list[Value], field: int) -> list[Operand]:
        dot, mask, shift = self.dot, (1 << self.bits) - 1, field * self.bits
        if not dot:
            down = shift - self._shift_left_in(field)
            masked = [(x & (mask << shift)) >> down for x in words]
            return [(x.bitcast(I32).cast(F32),) for x in masked]
        prepare = dot.prepare_a if self._bias == dot.a_bias else dot.prepare_b
        if self.target.is_x86:
            return [prepare((x >> shift) & (mask * EACH_BYTE)) for x in words]
        # NEON can shift bytes, so the highest field needs no mask.
        return [prepare(((x.reinterpret(U8) >> shift) & mask).reinterpret(U32)) for x in words]

    def multiply_block(self, k: NativeFunction, a: list[Memory], b: Memory) -> _Sums:
        dot = self.dot or Fma()
        if most := dot.most_narrow_steps(((1 << self.bits) - 1) * _LARGEST_INT8):
            return self._multiply_narrowly(k, dot, a, b, most)
        zero = k.value(0, dot.sum_type, self.lanes)
        chains = range(2 if len(a) <= 2 else 1)  # A low tile has too few sums to hide the latency.
        sums = [[[k.variable(zero) for _ in chains] for _ in range(self.vectors)] for _ in a]
        for first, number, columns in self.each_field(k, b, len(a)):
            for row, own in zip(a, sums, strict=True):
                word = row.viewed(dot.sum_type).at(first).load(number)
                # For a single row of floats, LLVM's own schedule is a little faster.
                splat = k.in_all_lanes(word) if self.dot or a[1:] else word.splat(self.lanes)
                prepared = dot.prepare_b(splat)
                for totals, column in zip(own, columns, strict=True):
                    total = totals[number % len(chains)]
                    total.value = dot.accumulate(total.value, column, prepared)
                if len(a) > 2:
                    k.hold(*(totals[0].value for totals in own))
        return ((sum((x.value for x in rest), first.value) for first, *rest in own) for own in sums)

    def _multiply_narrowly(
        self, k: NativeFunction, dot: DotInstruction, a: list[Memory], b: Memory, most: int
    ) -> _Sums:
        """Weights are small, so `most` steps add up in narrow lanes before those are widened."""
        zero = k.value(0, dot.sum_type, self.lanes)
        sums = [[k.variable(zero) for _ in range(self.vectors)] for _ in a]
        steps = self.block // self.word.itemsize // self.passes_in_block(len(a))
        narrow: list[list[Value]] = [[] for _ in a]
        for first, number, columns in self.each_field(k, b, len(a)):
            for row, parts, totals in zip(a, narrow, sums, strict=True):
                word = dot.prepare_b(k.in_all_lanes(row.viewed(I32).at(first).load(number)))
                products = [dot.narrow_step(column, word) for column in columns]
                parts[:] = list(map(add, parts, products)) if parts else products
                if (number + 1) % most == 0 or number + 1 == steps:
                    for total, part in zip(totals, parts, strict=True):
                        total.value += dot.widened(part)
                    parts.clear()
                elif len(a) > 2:
                    k.hold(*parts)
        return ((total.value for total in totals) for totals in sums)

    def _add_block(self, a: list[Memory], b: Memory, sums: _Sums, c: list[Memory]) -> None:
        def per_column(start: int, dtype: DType) -> list[Value]:
            memory = b.at(start).viewed(storage_type(dtype))
            stored = (memory.load(n * self.lanes, self.lanes) for n in range(self.vectors))
            return [from_storage(x, dtype).cast(F32) for x in stored]

        scales = per_column(self.scales_at, self.scale_type)
        zeros = per_column(self.zeros_at, self.zero_type) if self.zero_type else []
        zeros = [zero - self._bias for zero in zeros]
        for row, own, out in zip(a, sums, c, strict=True):
            scale, offset = map(self.scale_and_offset(row).load, (0, 1))
            for vector, total in enumerate(x.cast(F32) for x in own):
                moved = zeros[vector] * offset if zeros else offset
                total = total.multiply_add(scale, moved) if self.dot else total + moved
                place = out.at(vector * self.lanes)
                place.store(0, total.multiply_add(scales[vector], place.load(0, self.lanes)))


def _in_streams(k: NativeFunction, line: Memory) -> Memory:
    """A line of the next window of memory. Successive lines give each of its quarters in turn.

    AMD's cores draw about a sixth more from four streams than from one.
    """
    window, address = _STREAMS * _STREAM_BYTES, k.address(line)
    number = (address & (window - 1)) // CACHE_LINE
    within = (number & (_STREAMS - 1)) * _STREAM_BYTES + number // _STREAMS * CACHE_LINE
    return k.memory((address & -window) + window + within, U8)
