"""Attention for up to three queries, as in decoding. It reads the KV cache in place, and only once.

    PartialAttention: unit = (KV head, stretch of keys)
        for a few of the heads that share it at a time, so that each load serves them all:
            scores = queries @ keys, then their maximum, and the weights and their total
            sums = weights @ values
    JoinStretches: unit = (head, query)
        scale each stretch's sums to the greatest maximum, add them, and divide by the total

The stretches depend on the number of keys alone, so any number of threads gives the same bits.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from mortise.compiler.dtypes import F32
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Expr, Read, find
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.conversions import storage_type
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.kernel.summation import Totals
from mortise.compiler.kernel.vector_math import exp, exp_of_nonpositive
from mortise.compiler.problems.attention import AttentionLoops, AttentionProblem
from mortise.compiler.schedule.layout import Binding, Buffer
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import stride_along
from mortise.compiler.sizes.symbolic import Index, Size, ceil_div, has_lookups, minimum, round_up
from mortise.providers.simd.kernels.loops import split
from mortise.providers.simd.kernels.task import TaskBuilder
from mortise.providers.simd.kernels.transpose import reduce_each
from mortise.providers.simd.native.caches import CACHE_LINE

_SHORTEST_STRETCH = 64
"""In keys. Its keys and values stay in L1 or L2 while all the heads of a group use them."""
_MOST_STRETCHES = 64
_LONGEST_VECTOR = 16
_MOST_SUMS = 12
"""Vectors of sums in registers. With their factors, they fit the 16 that AVX2 has."""
_MOST_HEADS = 4


def _stretch(keys: Size) -> Size:
    return _SHORTEST_STRETCH * ceil_div(keys, _SHORTEST_STRETCH * _MOST_STRETCHES)


def _record_length(columns: Size) -> Size:
    """A stretch leaves its maximum and its total in the first vector, and then its sums."""
    return _LONGEST_VECTOR + round_up(columns, _LONGEST_VECTOR)


def partial_bytes(heads: Size, queries: Size, keys: Size, columns: Size) -> Size:
    stretches = ceil_div(keys, _stretch(keys))
    return heads * queries * stretches * _record_length(columns) * F32.itemsize


@dataclass(frozen=True)
class _Stretched:
    loops: AttentionLoops
    partials_slot: int

    @classmethod
    def of(cls, problem: AttentionProblem, partials: Buffer, bind: Binding) -> Self:
        return cls(problem.loops(bind), bind.slot(partials))

    @property
    def stretches(self) -> Size:
        return ceil_div(self.loops.key.extent, _stretch(self.loops.key.extent))

    def record(self, k: TaskBuilder, head: Int, query: Int, stretch: Int) -> Memory:
        number = (head * k.size(self.loops.query.extent) + query) * k.size(self.stretches) + stretch
        length = k.size(_record_length(self.loops.column.extent))
        return k.buffer(self.partials_slot, F32).at(number * length)


@dataclass(frozen=True)
class PartialAttention(_Stretched):
    @property
    def _group(self) -> int:
        """The neighbouring heads that have the same keys, values and bounds."""
        return self.loops.kv_group if isinstance(self.loops.kv_group, int) else 1

    @property
    def together(self) -> int:
        """How many of them are computed at a time."""
        return max(n for n in range(1, _MOST_HEADS + 1) if self._group % n == 0)

    @property
    def units(self) -> Size:
        return self.loops.head.extent // self._group * self.stretches

    @property
    def unit_cost(self) -> Size:
        loops = self.loops
        keys = minimum(loops.key.extent, _stretch(loops.key.extent))
        each = (loops.feature.extent + loops.column.extent) * (self._group + 2)
        return ceil_div(loops.query.extent * keys * each, _LONGEST_VECTOR)

    def emit(self, k: TaskBuilder) -> None:
        loops, length = self.loops, k.size(_stretch(self.loops.key.extent))
        stages = _Stages(k, self)
        with k.loop(k.first, k.last) as unit, k.loop(0, k.size(loops.query.extent)) as query:
            kv_head, stretch = split(unit, k.size(self.stretches))
            shared = Emitter(k).at({loops.head: kv_head * self._group, loops.query: query})
            begin, end = loops.key_range(shared, query, query, 1)
            stages.begin = k.max(begin, stretch * length)
            stages.end = k.min(end, stretch * length + length)
            with (
                k.when(k.value(stages.begin) < stages.end),
                k.loop(0, self._group, self.together) as first,
            ):
                heads = [kv_head * self._group + first + n for n in range(self.together)]
                own = [shared.at({loops.head: head}) for head in heads]
                records = [self.record(k, head, query, stretch) for head in heads]
                stages.score(shared, own)
                for at, scores, record in zip(own, stages.scores, records, strict=True):
                    stages.weigh(at, scores, record)
                stages.mix(shared, records)


class _Stages:
    """One thread's scratch, and the stages that work on it."""

    begin: Int
    end: Int
    """The keys of the current stretch that the query may see."""

    def __init__(self, k: TaskBuilder, kernel: PartialAttention) -> None:
        self.k, self.loops, heads = k, kernel.loops, range(kernel.together)
        features, keys = round_up(self.loops.feature.extent, k.lanes), self.loops.key.extent
        self.queries = [k.scratch(F32, features) for _ in heads]
        self.scores = [k.scratch(F32, _stretch(keys) + k.lanes) for _ in heads]
        self.squares = [k.scratch(F32, k.lanes * k.lanes) for _ in heads]
        self.width = min(1 << (_MOST_SUMS // len(heads)).bit_length() - 1, k.lanes)
        """How many keys, or vectors of columns, are summed at a time."""

    def score(self, shared: Emitter, own: Sequence[Emitter]) -> None:
        k, loops, lanes = self.k, self.loops, self.k.lanes
        features, columns = k.size(loops.feature.extent), estimate(loops.column.extent)
        for at, query in zip(own, self.queries, strict=True):
            k.each_vector(at, loops.feature, 0, features, _copier(loops.queries, query, lanes))
        with k.loop(self.begin, self.end, lanes) as first:
            with k.loop(0, lanes, self.width) as number:
                keys = [k.min(first + number + n, self.end - 1) for n in range(self.width)]
                for key in keys:
                    self._prefetch(shared, key, loops.values, loops.column, 0, columns)
                self._dot(shared, keys, number)
            for square, scores in zip(self.squares, self.scores, strict=True):
                partials = [square.load(n * lanes, lanes) for n in range(lanes)]
                scores.store(first - self.begin, reduce_each(partials, "add"))

    def _dot(self, shared: Emitter, keys: Sequence[Int], number: Value) -> None:
        """For each head and key, a vector whose lanes add up to their product."""
        k, loops, lanes = self.k, self.loops, self.k.lanes
        sums = [[k.variable(k.value(0, F32, lanes)) for _ in self.queries] for _ in keys]

        def add(vector: Emitter, done: Int) -> None:
            queries = [query.load(done, lanes) for query in self.queries]
            for key, totals in zip(keys, sums, strict=True):
                element = vector.at({loops.key: key}).value(loops.keys).splat(lanes)
                for query, total in zip(queries, totals, strict=True):
                    more, mask = query.multiply_add(element, total.value), vector.mask
                    total.value = more if mask is None else where(mask, more, total.value)

        k.each_vector(shared, loops.feature, 0, k.size(loops.feature.extent), add, unroll=False)
        for n, totals in enumerate(sums):
            for square, total in zip(self.squares, totals, strict=True):
                square.store((number + n) * lanes, total.value)

    def _prefetch(
        self, shared: Emitter, key: Int, expr: Expr, along: Index, first: Int, count: int
    ) -> None:
        """Part of a key's row. Each stage fetches for the next, so that memory is never idle."""
        k, at = self.k, shared.at({self.loops.key: key, along: first})
        for read in find(Read, expr):
            if stride_along(read.offset, along) == 1 and not has_lookups(read.offset):
                row = k.buffer(read.slot, storage_type(read.dtype)).at(at.size(read.offset))
                step = CACHE_LINE // read.dtype.itemsize
                for done in range(0, min(count, 16 * step), step):
                    k.prefetch(row.at(done), level=2)

    def weigh(self, at: Emitter, scores: Memory, record: Memory) -> None:
        """Turn the products into weights, and note their maximum and total."""
        k, loops, lanes, count = self.k, self.loops, self.k.lanes, self.end - self.begin
        greatest = k.variable(k.value(-math.inf, F32, lanes))

        def modify(vector: Emitter, key: Int) -> None:
            score = vector.given(0, scores.load(key, lanes)).value(loops.scores).splat(lanes)
            score = score if vector.mask is None else where(vector.mask, score, -math.inf)
            scores.store(key, score)
            # This drops a NaN, but the total meets it again.
            greatest.value = where(score > greatest.value, score, greatest.value)

        k.each_vector(at, loops.key, self.begin, count, modify)
        maximum, total = greatest.value.reduce_lanes("maximum"), k.variable(k.value(0, F32, lanes))
        shift = where(maximum.equals(-math.inf), 0, maximum)  # A masked stretch has no weight.
        with k.loop(0, count, lanes) as key:
            weight = exp_of_nonpositive(scores.load(key, lanes) - shift)
            scores.store(key, weight)
            total.value += weight
        record.store(0, maximum)
        record.store(1, total.value.reduce_lanes("add"))

    def mix(self, shared: Emitter, records: Sequence[Memory]) -> None:
        k, loops = self.k, self.loops
        # The guard would slow this loop by half, and matters only if a sum is not finite.
        is_guarded = loops.guards_values and loops.values.operation == "select"
        plain = loops.values.operands[1] if is_guarded else loops.values
        vectors = min(self.width, -(-estimate(loops.column.extent) // k.lanes))
        with k.loop(0, k.size(loops.column.extent), vectors * k.lanes) as column:
            whole = self._sum(shared, column, vectors, plain, records)
            if is_guarded:
                with k.when((whole - whole).reduce_lanes("add").is_nan()):
                    self._sum(shared, column, vectors, loops.values, records)

    def _sum(
        self, shared: Emitter, column: Value, vectors: int, values: Expr, records: Sequence[Memory]
    ) -> Value:
        """Store some vectors of each head's sums. The result is finite only if they all are."""
        k, loops, lanes = self.k, self.loops, self.k.lanes
        sums = [[k.variable(k.value(0, F32, lanes)) for _ in records] for _ in range(vectors)]
        totals = Totals(k, [x for own in sums for x in own], _stretch(loops.key.extent))
        with totals.loop(self.end - self.begin) as n:
            row, weights = shared.at({loops.key: self.begin + n}), [x.load(n) for x in self.scores]
            self._prefetch(shared, self.end + n, loops.keys, loops.feature, column, vectors * lanes)
            for number, own in enumerate(sums):
                with self._columns(row, column + number * lanes, vectors) as at:
                    value = at.value(values).splat(lanes)
                    for weight, total in zip(weights, own, strict=True):
                        total.value = weight.multiply_add(value, total.value)
        for number, own in enumerate(sums):
            with self._columns(shared, first := column + number * lanes, vectors):
                for record, total in zip(records, own, strict=True):
                    record.store(first + _LONGEST_VECTOR, total.value)
        return sum((x.value for own in sums for x in own), k.value(0, F32, lanes))

    @contextmanager
    def _columns(self, at: Emitter, first: Value, vectors: int) -> Iterator[Emitter]:
        """A vector of columns, if any of them exists."""
        k, column = self.k, self.loops.column
        if column.extent % (vectors * k.lanes) == 0:
            yield at.vector(column, first, k.lanes)
            return
        left = k.size(column.extent) - first
        with k.when(left > 0):
            mask = None if column.extent % k.lanes == 0 else k.first_lanes(left, k.lanes)
            yield at.vector(column, first, k.lanes, mask)


def _copier(expr: Expr, to: Memory, lanes: int) -> Callable[[Emitter, Int], None]:
    return lambda vector, done: to.store(done, vector.value(expr).splat(lanes))


@dataclass(frozen=True)
class JoinStretches(_Stretched):
    @property
    def units(self) -> Size:
        return self.loops.head.extent * self.loops.query.extent

    @property
    def unit_cost(self) -> Size:
        return (self.stretches + 2) * (ceil_div(self.loops.column.extent, 4) + 20)

    def emit(self, k: TaskBuilder) -> None:
        loops, length = self.loops, k.size(_stretch(self.loops.key.extent))
        factors = k.scratch(F32, _MOST_STRETCHES)
        with k.loop(k.first, k.last) as unit:
            head, query = split(unit, k.size(loops.query.extent))
            at = Emitter(k).at({loops.head: head, loops.query: query})
            begin, end = loops.key_range(at, query, query, 1)
            used = begin // length, (end - 1) // length + 1
            sink = k.value(-math.inf, F32) if loops.sink is None else at.value(loops.sink)
            greatest = k.variable(sink)
            with k.loop(*used) as stretch:
                greatest.value = greatest.value.maximum(self.record(k, head, query, stretch).load())
            total = k.variable(exp(sink - greatest.value))
            with k.loop(*used) as stretch:
                record = self.record(k, head, query, stretch)
                factors.store(stretch, factor := exp_of_nonpositive(record.load() - greatest.value))
                total.value = factor.multiply_add(record.load(1), total.value)
            scale = 1 / total.value

            def store(vector: Emitter, done: Int) -> None:
                sums = k.variable(k.value(0, F32, k.lanes))
                with k.loop(*used) as stretch:
                    part = self.record(k, head, query, stretch).at(_LONGEST_VECTOR)
                    sums.value = part.load(done, k.lanes).multiply_add(
                        factors.load(stretch), sums.value
                    )
                result = sums.value * scale
                result = where(scale.is_nan(), 0, result) if loops.nan_is_zero else result
                vector.given(0, result).assign(loops.target, loops.body)

            k.each_vector(at, loops.column, 0, k.size(loops.column.extent), store, unroll=False)
