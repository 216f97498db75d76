"""Attention in one pass: a block of queries goes from scores to output without leaving cache.

unit = (head, block of queries)
    if the head is new to this thread: pack its keys and values in scratch
    scores = queries @ keys         then scale, mask and exponentiate, row by row
    output = scores @ values        divided by the row's sum in the epilogue

A query or two, as in decoding, cannot repay the packing: they read keys and values in place.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from mortise.compiler.dtypes import F32, I64
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Expr, Read, find
from mortise.compiler.kernel import vector_math
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.kernel.summation import Totals
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import stride_along
from mortise.compiler.sizes.symbolic import Index, Size, ceil_div, minimum, nonnegative, round_up
from mortise.providers.simd.kernels.loops import split
from mortise.providers.simd.kernels.prefetching import PrefetchQueue, Streams
from mortise.providers.simd.kernels.task import THREADS, TaskBuilder
from mortise.providers.simd.kernels.tile import LONGEST_PLAIN_DEPTH, Tile, carry_slice, multiply
from mortise.providers.simd.kernels.transpose import reduce_each, transposed

_SOFTMAX_COST = 24
_UNITS_PER_THREAD = 4
_FEW_QUERIES = 3
_POWERS_PER_CARRY = 32
_MOST_WISHED_KEYS = 512
"""The next head's keys and values share L2 with this head's."""


@dataclass(frozen=True)
class FusedAttention:
    score_tile: Tile
    value_tile: Tile
    score_functions: int
    value_functions: int
    head: Index
    query: Index
    key: Index
    feature: Index
    """What queries and keys are compared along."""
    column: Index
    """The last axis of the values and the output."""
    queries: Expr
    keys: Expr
    values: Expr
    scores: Expr
    nan_is_zero: bool
    guards_values: bool
    body: Expr
    target: Read

    @property
    def _block(self) -> int:
        return math.lcm(self.score_tile.rows, self.value_tile.rows)

    @property
    def _span(self) -> Size:
        """The queries of one unit. Heads are cut only to feed threads: each part packs anew."""
        wanted = ceil_div(THREADS * _UNITS_PER_THREAD, self.head.extent)
        parts = minimum(wanted, THREADS)
        return round_up(ceil_div(self.query.extent, parts), self._block)

    @property
    def units(self) -> Size:
        return self.head.extent * ceil_div(self.query.extent, self._span)

    @property
    def unit_cost(self) -> Size:
        each = self.feature.extent + self.column.extent + _SOFTMAX_COST
        queries = minimum(self._span, self.query.extent) + 4
        return queries * ceil_div(self.key.extent, self.score_tile.lanes) * each

    def emit(self, k: TaskBuilder) -> None:
        work = _AttentionScratch(k, self)
        if not nonnegative(self.query.extent - _FEW_QUERIES - 1):
            with k.when(k.value(k.size(self.query.extent)) <= _FEW_QUERIES):
                self._emit_in_place(k, work)
        if not nonnegative(_FEW_QUERIES - self.query.extent):
            with k.when(k.value(k.size(self.query.extent)) > _FEW_QUERIES):
                self._emit_packed(k, work)

    def _emit_in_place(self, k: TaskBuilder, work: _AttentionScratch) -> None:
        with k.loop(k.first, k.last) as head, k.loop(0, k.size(self.query.extent)) as query:
            at = Emitter(k).at({self.head: head, self.query: query})
            work.score_in_place(at)
            work.exponentiate(1, lambda row: at)
            work.mix_in_place(at)

    def _emit_packed(self, k: TaskBuilder, work: _AttentionScratch) -> None:
        queries, span = k.size(self.query.extent), k.size(self._span)
        with k.loop(k.first, k.last) as unit:
            head, part = split(unit, k.size(ceil_div(self.query.extent, self._span)))
            at = Emitter(k).at({self.head: head})
            with k.once_for(head):
                work.pack_keys(at)
                work.pack_values(at)
            end = k.min(part * span + span, queries)
            with k.loop(part * span, end, self._block) as first:
                count = k.min(self._block, end - first)
                wishes = work.wish(head, first, count)
                work.score(at, first, count, wishes)
                work.exponentiate(count, lambda row: at.at({self.query: first + row}))
                work.mix(at, first, count)


class _AttentionScratch:
    """One thread's scratch, and the stages that work on it."""

    def __init__(self, k: TaskBuilder, spec: FusedAttention) -> None:
        self.k, self.spec = k, spec
        block = spec._block
        features = round_up(spec.feature.extent, k.lanes)
        keys = round_up(spec.key.extent, spec.score_tile.width)
        columns = round_up(spec.column.extent, spec.value_tile.width)
        self.features, self.key_count = k.size(features), k.size(spec.key.extent)
        self.pitch = k.size(keys + k.lanes)  # Rows a power of two apart would share cache sets.
        self.keys = k.scratch(F32, keys * features)
        self.values = k.scratch(F32, spec.key.extent * columns)
        self.rows = k.scratch(F32, max(block, k.lanes) * features)
        self.scores = k.scratch(F32, block * (keys + k.lanes))
        self.scales = k.scratch(F32, block)
        self.sums = k.scratch(F32, max(block * spec.value_tile.width, k.lanes * k.lanes))
        self.totals = k.scratch(F32, block * spec.value_tile.width)
        self.addresses = k.scratch(I64, block)

    def _copy(
        self, at: Emitter, expr: Expr, index: Index, first: Int, count: Int, to: Memory
    ) -> None:
        def put(vector: Emitter, done: Int) -> None:
            to.store(done, vector.value(expr).splat(self.k.lanes))

        self.k.each_vector(at, index, first, count, put)

    def pack_keys(self, at: Emitter) -> None:
        k, spec, lanes = self.k, self.spec, self.k.lanes
        width, features = spec.score_tile.width, k.size(spec.feature.extent)
        reads = find(Read, spec.keys)
        by_feature = any(stride_along(read.offset, spec.feature) == 1 for read in reads)
        with k.loop(0, k.size(round_up(spec.key.extent, width)), lanes) as first:
            panel, within = split(first, width)
            packed = self.keys.at(panel * self.features * width + within)
            if not by_feature:
                with k.when(first < self.key_count), k.loop(0, features) as feature:
                    mask = k.first_lanes(self.key_count - first, lanes)
                    vector = at.at({spec.feature: feature}).vector(spec.key, first, lanes, mask)
                    packed.store(feature * width, vector.value(spec.keys).splat(lanes))
                with k.otherwise(), k.loop(0, features) as feature:
                    packed.store(feature * width, k.value(0, F32, lanes))
                return
            with k.loop(0, lanes) as number:
                key = at.at({spec.key: k.min(first + number, self.key_count - 1)})
                row = self.rows.at(number * self.features)
                self._copy(key, spec.keys, spec.feature, 0, features, row)
            with k.loop(0, self.features, lanes) as feature:
                square = [self.rows.load(feature + n * self.features, lanes) for n in range(lanes)]
                for n, line in enumerate(transposed(square)):
                    packed.store((feature + n) * width, line)

    def pack_values(self, at: Emitter) -> None:
        k, spec = self.k, self.spec
        width = spec.value_tile.width
        with k.loop(0, k.size(spec.column.extent), width) as column:
            with k.loop(0, self.key_count) as key:
                row = self.values.at(column * self.key_count + key * width)
                count = self._columns_from(column)
                if not isinstance(count, int):  # What scratch held could be slow subnormals.
                    row.store(0, k.value(0, F32, width))
                self._copy(at.at({spec.key: key}), spec.values, spec.column, column, count, row)

    def _columns_from(self, column: Value) -> Int:
        width, columns = self.spec.value_tile.width, self.spec.column.extent
        return width if columns % width == 0 else self.k.min(width, self.k.size(columns) - column)

    def _point_at(self, rows: Memory, pitch: Int) -> None:
        with self.k.loop(0, self.spec._block) as row:
            self.addresses.store(row, self.k.address(rows.at(row * pitch)))

    def wish(self, head: Value, first: Value, count: Int) -> PrefetchQueue:
        """This block's output, the next one's queries, and a share of the next head's operands.

        A head is a narrow strip of each row, which no hardware prefetcher follows.
        """
        k, spec = self.k, self.spec
        features, columns = estimate(spec.feature.extent), estimate(spec.column.extent)
        output = Streams([spec.target], [spec.query], spec.column, columns)
        queries = Streams([spec.queries], [spec.query], spec.feature, features)
        keys = Streams([spec.keys], [spec.key], spec.feature, features)
        values = Streams([spec.values], [spec.key], spec.column, columns)
        wishes = PrefetchQueue(
            k, spec._block * sum(x.total for x in (output, queries, keys, values))
        )
        at = Emitter(k).at({spec.head: head, spec.feature: 0, spec.column: 0})
        wraps = first + count >= k.size(spec.query.extent)
        following = at.at({spec.head: head + wraps.cast(I64)})
        with k.loop(0, spec._block) as row:
            with k.when(row < count):
                wishes.add(at.at({spec.query: first + row}), output)
            wishes.add(following.at({spec.query: where(wraps, 0, first + count) + row}), queries)
        end = k.min(k.min(first + count, self.key_count), _MOST_WISHED_KEYS)
        with k.loop(first, end) as key:
            for streams in (keys, values):
                wishes.add(at.at({spec.head: head + 1, spec.key: key}), streams)
        return wishes

    def score_in_place(self, at: Emitter) -> None:
        k, spec, lanes = self.k, self.spec, self.k.lanes
        features, query, partial = k.size(spec.feature.extent), self.rows, self.sums
        self._copy(at, spec.queries, spec.feature, 0, features, query)
        with k.loop(0, self.key_count, lanes) as first:
            with k.loop(0, lanes) as number:
                total = k.variable(k.value(0, F32, lanes))

                def add(vector: Emitter, done: Int) -> None:
                    more = query.load(done, lanes).multiply_add(
                        vector.value(spec.keys), total.value
                    )
                    total.value = (
                        more if vector.mask is None else where(vector.mask, more, total.value)
                    )

                key = at.at({spec.key: k.min(first + number, self.key_count - 1)})
                k.each_vector(key, spec.feature, 0, features, add)
                partial.store(number * lanes, total.value)
            self.scores.store(
                first, reduce_each([partial.load(n * lanes, lanes) for n in range(lanes)], "add")
            )

    def mix_in_place(self, at: Emitter) -> None:
        k, spec, width = self.k, self.spec, self.spec.value_tile.width
        # The guard would slow this loop by half, and matters only if a sum is not finite.
        is_guarded = spec.guards_values and spec.values.operation == "select"
        with k.loop(0, k.size(spec.column.extent), width) as column:
            self._sum_in_place(at, column, spec.values.operands[1] if is_guarded else spec.values)
            if is_guarded:
                sums = self.sums.load(0, k.lanes)
                for done in range(k.lanes, width, k.lanes):
                    sums += self.sums.load(done, k.lanes)
                with k.when((sums - sums).reduce_lanes("add").is_nan()):
                    self._sum_in_place(at, column, spec.values)
            self._finish(at, 0, column)

    def _sum_in_place(self, at: Emitter, column: Value, values: Expr) -> None:
        k, spec, count = self.k, self.spec, self._columns_from(column)
        firsts = range(0, spec.value_tile.width, k.lanes)
        sums = {done: k.variable(k.value(0, F32, k.lanes)) for done in firsts}
        with Totals(k, list(sums.values()), spec.key.extent).loop(self.key_count) as key:
            weight, row = self.scores.load(key), at.at({spec.key: key})
            for done, total in sums.items():
                with k.when(k.value(count) > done):
                    whole = spec.column.extent % k.lanes == 0
                    mask = None if whole else k.first_lanes(count - done, k.lanes)
                    value = row.vector(spec.column, column + done, k.lanes, mask).value(values)
                    total.value = weight.multiply_add(value, total.value)
        for done, total in sums.items():
            self.sums.store(done, total.value)

    def score(self, at: Emitter, first: Value, count: Int, wishes: PrefetchQueue) -> None:
        k, spec, tile = self.k, self.spec, self.spec.score_tile
        features = k.size(spec.feature.extent)
        with k.loop(0, count) as row:
            query, to = at.at({spec.query: first + row}), self.rows.at(row * self.features)
            self._copy(query, spec.queries, spec.feature, 0, features, to)
        self._point_at(self.rows, self.features)
        functions = k.buffer(spec.score_functions, I64)
        passes = (count + tile.rows - 1) // tile.rows
        calls = k.variable(passes * k.size(ceil_div(spec.key.extent, tile.width)))
        with k.loop(0, self.key_count, tile.width) as key, k.loop(0, count, tile.rows) as row:
            height, panel = k.min(tile.rows, count - row), self.keys.at(key * self.features)
            out = self.scores.at(row * self.pitch + key)
            multiply(
                *(k, functions, height, self.addresses.at(row), panel, features, out, self.pitch),
                wishes=wishes.take(calls.value),
            )
            calls.value -= 1

    def exponentiate(self, count: Int, query: Callable[[Value], Emitter]) -> None:
        """Pass by pass, so that one row's chain of dependent steps overlaps the next row's."""
        with self.k.loop(0, count) as row:
            self._modify(query(row), row)
        with self.k.loop(0, count) as row:
            self._exponentiate(row)

    def _modify(self, at: Emitter, row: Value) -> None:
        k, spec, lanes = self.k, self.spec, self.k.lanes
        scores = self.scores.at(row * self.pitch)
        greatest = k.variable(k.value(-math.inf, F32, lanes))

        def modify(vector: Emitter, key: Int) -> None:
            score = vector.given(0, scores.load(key, lanes)).value(spec.scores).splat(lanes)
            if vector.mask is not None:
                score = where(vector.mask, score, -math.inf)
            scores.store(key, score)
            # This drops a NaN, but the sum below meets it again.
            greatest.value = where(score > greatest.value, score, greatest.value)

        k.each_vector(at, spec.key, 0, self.key_count, modify)
        self.scales.store(row, greatest.value.reduce_lanes("maximum"))

    def _exponentiate(self, row: Value) -> None:
        k, spec, lanes = self.k, self.spec, self.k.lanes
        scores, shift = self.scores.at(row * self.pitch), self.scales.load(row)
        total = k.variable(k.value(0, F32, lanes))
        vectors = ceil_div(spec.key.extent, lanes)
        with Totals(k, [total], vectors, _POWERS_PER_CARRY).loop(k.size(vectors)) as number:
            power = vector_math.exp(scores.load(number * lanes, lanes) - shift, subnormals=False)
            scores.store(number * lanes, power)
            total.value += power
        scale = 1 / total.value.reduce_lanes("add")
        self.scales.store(row, scale)
        if spec.nan_is_zero:
            with k.when(scale.is_nan()):
                self.scales.store(row, 0)
                with k.loop(0, self.key_count, lanes) as key:
                    scores.store(key, k.value(0, F32, lanes))

    def mix(self, at: Emitter, first: Value, count: Int) -> None:
        k, spec, tile = self.k, self.spec, self.spec.value_tile
        functions = k.buffer(spec.value_functions, I64)
        with k.loop(0, k.size(spec.column.extent), tile.width) as column:
            panel = self.values.at(column * self.key_count)
            with k.loop(0, self.key_count, LONGEST_PLAIN_DEPTH) as start:
                depth = k.min(self.key_count - start, LONGEST_PLAIN_DEPTH)
                self._point_at(self.scores.at(start), self.pitch)
                with k.loop(0, count, tile.rows) as row:
                    height, out = k.min(tile.rows, count - row), self.sums.at(row * tile.width)
                    rows, right = self.addresses.at(row), panel.at(start * tile.width)
                    multiply(
                        k, functions, height, rows, right, depth, out, tile.width, resume=start
                    )
                with k.when(k.value(self.key_count) > LONGEST_PLAIN_DEPTH):
                    ends = start + depth >= self.key_count
                    carry_slice(k, tile, self.totals, self.sums, count, start, ends)
            with k.loop(0, count) as row:
                self._finish(at.at({spec.query: first + row}), row, column)

    def _finish(self, at: Emitter, row: Int, column: Value) -> None:
        k, spec = self.k, self.spec
        sums, scale = self.sums.at(row * spec.value_tile.width), self.scales.load(row)

        def store(vector: Emitter, done: Int) -> None:
            vector.given(0, sums.load(done, k.lanes) * scale).assign(spec.target, spec.body)

        k.each_vector(at, spec.column, column, self._columns_from(column), store)
