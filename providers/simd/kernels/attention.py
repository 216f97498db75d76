"""Attention in one pass: a block of queries goes from scores to output without leaving the cache.

    unit = (head, block of queries)
        if the KV head is new to this thread: pack its keys and values in scratch
        scores = queries @ keys         then scale, mask and exponentiate, row by row
        output = scores @ values        divided by the row's sum in the epilogue

A block covers only the keys that its queries may see. Up to three go to `decoding_attention`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from mortise.compiler.dtypes import F32, I64
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Expr, Read, find
from mortise.compiler.kernel import vector_math
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.kernel.summation import Totals
from mortise.compiler.problems.attention import AttentionLoops, AttentionProblem
from mortise.compiler.schedule.layout import Binding
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import stride_along
from mortise.compiler.sizes.symbolic import Index, Size, ceil_div, minimum, round_up
from mortise.providers.simd.kernels.loops import split
from mortise.providers.simd.kernels.prefetching import PrefetchQueue, Streams
from mortise.providers.simd.kernels.task import THREADS, UNITS_PER_THREAD, TaskBuilder
from mortise.providers.simd.kernels.transpose import transposed
from mortise.providers.simd.microkernels import broadcast
from mortise.providers.simd.microkernels.broadcast import LONGEST_PLAIN_DEPTH, BroadcastMicroKernel
from mortise.providers.simd.microkernels.interface import MicroKernel
from mortise.providers.simd.native.target import Target

_SOFTMAX_COST = 24
_POWERS_PER_CARRY = 32
_SCORE_VECTORS = 2
"""The number of keys is rarely known or round, so a narrow tile wastes the least."""


@dataclass(frozen=True)
class FusedAttention:
    loops: AttentionLoops
    score_micro: MicroKernel
    score_slot: int
    value_micro: MicroKernel
    value_slot: int

    @classmethod
    def of(cls, problem: AttentionProblem, target: Target, bind: Binding) -> FusedAttention:
        values = BroadcastMicroKernel.for_columns(target, estimate(problem.extents[-1]))
        scores = BroadcastMicroKernel.with_vectors(target, values.dot, _SCORE_VECTORS)
        return cls(problem.loops(bind), scores, bind.slot(scores), values, bind.slot(values))

    @property
    def block(self) -> int:
        return math.lcm(self.score_micro.mr, self.value_micro.mr)

    @property
    def _span(self) -> Size:
        """The queries of one unit. Heads are cut only for idle threads: each part packs anew."""
        parts = minimum(ceil_div(THREADS * UNITS_PER_THREAD, self.loops.head.extent), THREADS)
        return round_up(ceil_div(self.loops.query.extent, parts), self.block)

    @property
    def units(self) -> Size:
        return self.loops.head.extent * ceil_div(self.loops.query.extent, self._span)

    @property
    def unit_cost(self) -> Size:
        each = self.loops.feature.extent + self.loops.column.extent + _SOFTMAX_COST
        queries = minimum(self._span, self.loops.query.extent) + 4
        return queries * ceil_div(self.loops.key.extent, self.score_micro.lanes) * each

    def emit(self, k: TaskBuilder) -> None:
        stages, loops, span = _AttentionStages(k, self), self.loops, k.size(self._span)
        with k.loop(k.first, k.last) as unit:
            parts = k.size(ceil_div(loops.query.extent, self._span))
            head, part = split(unit, parts)
            if loops.end_key is not None:
                # Late queries see more keys, so early and late parts alternate in a share.
                half, is_even = k.value(part) >> 1, (k.value(part) & 1).equals(0)
                part = where(is_even, half, k.value(parts) - 1 - half)
            at = Emitter(k).at({loops.head: head})
            with k.once_for(head // k.size(loops.kv_group)):
                last = k.size(loops.query.extent) - 1
                stages.begin, stages.end = loops.key_range(at, 0, last, self.score_micro.nr)
                stages.pack_keys(at)
                stages.pack_values(at)
            end = k.min(part * span + span, k.size(loops.query.extent))
            with k.loop(part * span, end, self.block) as first:
                count = k.min(self.block, end - first)
                keys = loops.key_range(at, first, first + count - 1, self.score_micro.nr)
                stages.begin, stages.end = keys
                stages.score(at, first, count, stages.queue_prefetches(head, first, count))
                stages.exponentiate(at, first, count)
                stages.mix(at, first, count)


class _AttentionStages:
    """One thread's scratch, and the stages that work on it."""

    begin: Int
    end: Int
    """The keys that are being packed, or else those of the current block of queries."""

    def __init__(self, k: TaskBuilder, kernel: FusedAttention) -> None:
        self.k, self.kernel, self.loops, loops = k, kernel, kernel.loops, kernel.loops
        block, nr = kernel.block, kernel.value_micro.nr
        features = round_up(loops.feature.extent, k.lanes)
        keys = round_up(loops.key.extent, kernel.score_micro.nr)
        self.features, self.key_count = k.size(features), k.size(loops.key.extent)
        self.pitch = k.size(keys + k.lanes)  # Rows a power of two apart would share cache sets.
        self.keys = k.scratch(F32, keys * features)
        self.values = k.scratch(F32, loops.key.extent * round_up(loops.column.extent, nr))
        self.rows = k.scratch(F32, max(block, k.lanes) * features)
        self.scores = k.scratch(F32, block * (keys + k.lanes))
        self.scales = k.scratch(F32, block)
        self.sums = k.scratch(F32, max(block * nr, k.lanes * k.lanes))
        self.totals = k.scratch(F32, block * nr)
        self.addresses = k.scratch(I64, block)

    def _copy(
        self, at: Emitter, expr: Expr, index: Index, first: Int, count: Int, to: Memory
    ) -> None:
        def put(vector: Emitter, done: Int) -> None:
            to.store(done, vector.value(expr).splat(self.k.lanes))

        self.k.each_vector(at, index, first, count, put)

    def pack_keys(self, at: Emitter) -> None:
        k, loops, lanes = self.k, self.loops, self.k.lanes
        width, features = self.kernel.score_micro.nr, k.size(loops.feature.extent)
        reads = find(Read, loops.keys)
        by_feature = any(stride_along(read.offset, loops.feature) == 1 for read in reads)
        with k.loop(self.begin, (self.end + width - 1) // width * width, lanes) as first:
            panel, within = split(first, width)
            packed = self.keys.at(panel * self.features * width + within)
            if not by_feature:
                with k.when(first < self.key_count), k.loop(0, features) as feature:
                    mask = k.first_lanes(self.key_count - first, lanes)
                    vector = at.at({loops.feature: feature}).vector(loops.key, first, lanes, mask)
                    packed.store(feature * width, vector.value(loops.keys).splat(lanes))
                with k.otherwise(), k.loop(0, features) as feature:
                    packed.store(feature * width, k.value(0, F32, lanes))
                return
            with k.loop(0, lanes) as number:
                key = at.at({loops.key: k.min(first + number, self.key_count - 1)})
                row = self.rows.at(number * self.features)
                self._copy(key, loops.keys, loops.feature, 0, features, row)
            with k.loop(0, self.features, lanes) as feature:
                square = [self.rows.load(feature + n * self.features, lanes) for n in range(lanes)]
                for n, line in enumerate(transposed(square)):
                    packed.store((feature + n) * width, line)

    def pack_values(self, at: Emitter) -> None:
        k, loops = self.k, self.loops
        width = self.kernel.value_micro.nr
        with k.loop(0, k.size(loops.column.extent), width) as column:
            with k.loop(self.begin, self.end) as key:
                row = self.values.at(column * self.key_count + key * width)
                count = self._columns_from(column)
                if not isinstance(count, int):  # What scratch held could be slow subnormals.
                    row.store(0, k.value(0, F32, width))
                self._copy(at.at({loops.key: key}), loops.values, loops.column, column, count, row)

    def _columns_from(self, column: Value) -> Int:
        width, columns = self.kernel.value_micro.nr, self.loops.column.extent
        return width if columns % width == 0 else self.k.min(width, self.k.size(columns) - column)

    def _point_at(self, rows: Memory, pitch: Int) -> None:
        with self.k.loop(0, self.kernel.block) as row:
            self.addresses.store(row, self.k.address(rows.at(row * pitch)))

    def queue_prefetches(self, head: Value, first: Value, count: Int) -> PrefetchQueue:
        """This block's output, the next one's queries, and a share of the next head's operands.

        A head is a narrow strip of each row, which no hardware prefetcher follows.
        """
        k, loops = self.k, self.loops
        features, columns = estimate(loops.feature.extent), estimate(loops.column.extent)
        output = Streams([loops.target], [loops.query], loops.column, columns)
        queries = Streams([loops.queries], [loops.query], loops.feature, features)
        keys = Streams([loops.keys], [loops.key], loops.feature, features)
        values = Streams([loops.values], [loops.key], loops.column, columns)
        lines = sum(x.total for x in (output, queries, keys, values))
        queue = PrefetchQueue(k, self.kernel.block * lines)
        at = Emitter(k).at({loops.head: head, loops.feature: 0, loops.column: 0})
        wraps = first + count >= k.size(loops.query.extent)
        following = at.at({loops.head: head + wraps.cast(I64)})
        with k.loop(0, self.kernel.block) as row:
            with k.when(row < count):
                queue.add(at.at({loops.query: first + row}), output)
            queue.add(following.at({loops.query: where(wraps, 0, first + count) + row}), queries)
        # The next head's keys and values share L2 with this head's.
        room = k.target.caches.resident_activations // (2 * (features + columns) * F32.itemsize)
        end = k.min(k.min(first + count, self.key_count), room)
        with k.loop(first, end) as key:
            for streams in (keys, values):
                queue.add(at.at({loops.head: head + 1, loops.key: key}), streams)
        return queue

    def score(self, at: Emitter, first: Value, count: Int, queue: PrefetchQueue) -> None:
        k, loops, micro = self.k, self.loops, self.kernel.score_micro
        features = k.size(loops.feature.extent)
        with k.loop(0, count) as row:
            query, to = at.at({loops.query: first + row}), self.rows.at(row * self.features)
            self._copy(query, loops.queries, loops.feature, 0, features, to)
        self._point_at(self.rows, self.features)
        panels = (self.end - self.begin + micro.nr - 1) // micro.nr
        calls = k.variable((count + micro.mr - 1) // micro.mr * panels)
        with k.loop(self.begin, self.end, micro.nr) as key, k.loop(0, count, micro.mr) as row:
            micro.call(
                k,
                k.buffer(self.kernel.score_slot, I64),
                k.min(micro.mr, count - row),
                features,
                a_rows=self.addresses.at(row),
                b=self.keys.at(key * self.features),
                c=self.scores.at(row * self.pitch + key),
                c_pitch=self.pitch,
                queue=queue.take(calls.value),
            )
            calls.value -= 1

    def exponentiate(self, at: Emitter, first: Int, count: Int) -> None:
        """Pass by pass, so that one row's chain of dependent steps overlaps the next row's."""
        sink = None if self.loops.sink is None else at.value(self.loops.sink)
        with self.k.loop(0, count) as row:
            self._modify(at.at({self.loops.query: first + row}), row, sink)
        with self.k.loop(0, count) as row:
            self._exponentiate(row, sink)

    def _modify(self, at: Emitter, row: Value, sink: Value | None) -> None:
        k, loops, lanes = self.k, self.loops, self.k.lanes
        scores = self.scores.at(row * self.pitch + self.begin)
        greatest = k.variable(k.value(-math.inf if sink is None else sink, F32).splat(lanes))

        def modify(vector: Emitter, key: Int) -> None:
            score = vector.given(0, scores.load(key, lanes)).value(loops.scores).splat(lanes)
            if vector.mask is not None:
                score = where(vector.mask, score, -math.inf)
            scores.store(key, score)
            # This drops a NaN, but the sum below meets it again.
            greatest.value = where(score > greatest.value, score, greatest.value)

        k.each_vector(at, loops.key, self.begin, self.end - self.begin, modify)
        self.scales.store(row, greatest.value.reduce_lanes("maximum"))

    def _exponentiate(self, row: Value, sink: Value | None) -> None:
        k, loops, lanes = self.k, self.loops, self.k.lanes
        scores, shift = self.scores.at(row * self.pitch + self.begin), self.scales.load(row)
        total = k.variable(k.value(0, F32, lanes))
        vectors = (self.end - self.begin + lanes - 1) // lanes
        totals = Totals(k, [total], ceil_div(loops.key.extent, lanes), _POWERS_PER_CARRY)
        with totals.loop(vectors) as n:
            power = vector_math.exp_of_nonpositive(scores.load(n * lanes, lanes) - shift)
            scores.store(n * lanes, power)
            total.value += power
        denominator = total.value.reduce_lanes("add")
        scale = 1 / (denominator if sink is None else denominator + vector_math.exp(sink - shift))
        self.scales.store(row, scale)
        if loops.nan_is_zero:
            with k.when(scale.is_nan()):
                self.scales.store(row, 0)
                with k.loop(0, vectors) as n:
                    scores.store(n * lanes, k.value(0, F32, lanes))

    def mix(self, at: Emitter, first: Value, count: Int) -> None:
        k, loops, micro = self.k, self.loops, self.kernel.value_micro
        with k.loop(0, k.size(loops.column.extent), micro.nr) as column:
            with k.loop(self.begin, self.end, LONGEST_PLAIN_DEPTH) as start:
                steps = k.min(self.end - start, LONGEST_PLAIN_DEPTH)
                self._point_at(self.scores.at(start), self.pitch)
                with k.loop(0, count, micro.mr) as row:
                    micro.call(
                        k,
                        k.buffer(self.kernel.value_slot, I64),
                        k.min(micro.mr, count - row),
                        steps,
                        a_rows=self.addresses.at(row),
                        b=self.values.at(column * self.key_count + start * micro.nr),
                        c=self.sums.at(row * micro.nr),
                        c_pitch=micro.nr,
                        accumulate=start - self.begin,
                    )
                with k.when(k.value(self.end - self.begin) > LONGEST_PLAIN_DEPTH):
                    is_last = start + steps >= self.end
                    broadcast.carry_slice(
                        k, micro, self.totals, self.sums, count, start - self.begin, is_last
                    )
            with k.loop(0, count) as row:
                self._finish(at.at({loops.query: first + row}), row, column)

    def _finish(self, at: Emitter, row: Int, column: Value) -> None:
        k, loops = self.k, self.loops
        sums, scale = self.sums.at(row * self.kernel.value_micro.nr), self.scales.load(row)

        def store(vector: Emitter, done: Int) -> None:
            vector.given(0, sums.load(done, k.lanes) * scale).assign(loops.target, loops.body)

        k.each_vector(at, loops.column, column, self._columns_from(column), store)
