"""Attention in one pass: a block of queries goes from scores to output without leaving cache.

unit = (head, block of queries)
    if the head is new to this task: pack its keys and values in scratch
    scores = queries @ keys         then scale, mask and exponentiate, row by row
    output = scores @ values        divided by the row's sum in the epilogue
"""

import math
from dataclasses import dataclass

from mortise.compiler.dtypes import F32, I64
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Expr, walk
from mortise.compiler.kernel import vector_math
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.sizes.formula import Index, Size, ceil_div, minimum, round_up
from mortise.compiler.sizes.indexing import stride_along
from mortise.providers.simd.kernels.loops import split
from mortise.providers.simd.kernels.task import THREADS, Task
from mortise.providers.simd.kernels.tile import Tile, multiply
from mortise.providers.simd.kernels.transpose import transposed

_SOFTMAX_COST = 24
_UNITS_PER_THREAD = 4


@dataclass(frozen=True)
class Attention:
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
    body: Expr
    target: Expr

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

    def emit(self, k: Task) -> None:
        work = _Workspace(k, self)
        queries, span = k.size(self.query.extent), k.size(self._span)
        with k.loop(k.first, k.last) as unit:
            head, part = split(unit, k.size(ceil_div(self.query.extent, self._span)))
            at = Emitter(k).at({self.head: head})
            with k.when(unit.equals(k.first) | k.value(part).equals(0)):
                work.pack_keys(at)
                work.pack_values(at)
            end = k.least(part * span + span, queries)
            with k.loop(part * span, end, self._block) as first:
                count = k.least(self._block, end - first)
                work.score(at, first, count)
                with k.loop(0, count) as row:
                    work.exponentiate(at.at({self.query: first + row}), row)
                work.mix(at, first, count)


class _Workspace:
    """One thread's scratch, and the stages that work on it."""

    def __init__(self, k: Task, spec: Attention) -> None:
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
        self.sums = k.scratch(F32, block * spec.value_tile.width)
        self.addresses = k.scratch(I64, block)

    def _copy(
        self, at: Emitter, expr: Expr, index: Index, first: Int, count: Int, to: Memory
    ) -> None:
        def put(vector: Emitter, done: Int) -> None:
            to.store(done, vector.value(expr).spread(self.k.lanes))

        self.k.each_vector(at, index, first, count, put)

    def pack_keys(self, at: Emitter) -> None:
        k, spec, lanes = self.k, self.spec, self.k.lanes
        width, features = spec.score_tile.width, k.size(spec.feature.extent)
        reads = [expr for expr in walk(spec.keys) if expr.operation == "read"]
        by_feature = any(stride_along(read.sizes[0], spec.feature) == 1 for read in reads)
        with k.loop(0, k.size(round_up(spec.key.extent, width)), lanes) as first:
            panel, within = split(first, width)
            packed = self.keys.at(panel * self.features * width + within)
            if not by_feature:
                with k.when(first < self.key_count), k.loop(0, features) as feature:
                    mask = k.first_lanes(self.key_count - first, lanes)
                    vector = at.at({spec.feature: feature}).vector(spec.key, first, lanes, mask)
                    packed.store(feature * width, vector.value(spec.keys).spread(lanes))
                with k.otherwise(), k.loop(0, features) as feature:
                    packed.store(feature * width, k.value(0, F32, lanes))
                return
            with k.loop(0, lanes) as number:
                key = at.at({spec.key: k.least(first + number, self.key_count - 1)})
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
        return width if columns % width == 0 else self.k.least(width, self.k.size(columns) - column)

    def _point_at(self, rows: Memory, pitch: Int) -> None:
        with self.k.loop(0, self.spec._block) as row:
            self.addresses.store(row, self.k.address(rows.at(row * pitch)))

    def score(self, at: Emitter, first: Value, count: Int) -> None:
        k, spec, tile = self.k, self.spec, self.spec.score_tile
        features = k.size(spec.feature.extent)
        with k.loop(0, count) as row:
            query, to = at.at({spec.query: first + row}), self.rows.at(row * self.features)
            self._copy(query, spec.queries, spec.feature, 0, features, to)
        self._point_at(self.rows, self.features)
        functions = k.buffer(spec.score_functions, I64)
        with k.loop(0, self.key_count, tile.width) as key, k.loop(0, count, tile.rows) as row:
            height, panel = k.least(tile.rows, count - row), self.keys.at(key * self.features)
            out = self.scores.at(row * self.pitch + key)
            multiply(k, functions, height, self.addresses.at(row), panel, features, out, self.pitch)

    def exponentiate(self, at: Emitter, row: Value) -> None:
        k, spec, lanes = self.k, self.spec, self.k.lanes
        scores = self.scores.at(row * self.pitch)
        greatest = k.variable(k.value(-math.inf, F32, lanes))

        def modify(vector: Emitter, key: Int) -> None:
            score = vector.given(0, scores.load(key, lanes)).value(spec.scores).spread(lanes)
            if vector.mask is not None:
                score = where(vector.mask, score, -math.inf)
            scores.store(key, score)
            # This drops a NaN, but the sum below meets it again.
            greatest.value = where(score > greatest.value, score, greatest.value)

        k.each_vector(at, spec.key, 0, self.key_count, modify)
        shift = greatest.value.across("maximum")
        total = k.variable(k.value(0, F32, lanes))
        with k.loop(0, self.key_count, lanes) as key:
            power = vector_math.exp(scores.load(key, lanes) - shift)
            scores.store(key, power)
            total.value += power
        scale = 1 / total.value.across("add")
        self.scales.store(row, scale)
        if spec.nan_is_zero:
            with k.when(scale.is_nan()):
                self.scales.store(row, 0)
                with k.loop(0, self.key_count, lanes) as key:
                    scores.store(key, k.value(0, F32, lanes))

    def mix(self, at: Emitter, first: Value, count: Int) -> None:
        k, spec, tile = self.k, self.spec, self.spec.value_tile
        self._point_at(self.scores, self.pitch)
        functions = k.buffer(spec.value_functions, I64)
        with k.loop(0, k.size(spec.column.extent), tile.width) as column:
            panel = self.values.at(column * self.key_count)
            with k.loop(0, count, tile.rows) as row:
                height, out = k.least(tile.rows, count - row), self.sums.at(row * tile.width)
                addresses = self.addresses.at(row)
                multiply(k, functions, height, addresses, panel, self.key_count, out, tile.width)
            with k.loop(0, count) as row:
                scale = self.scales.load(row)

                def store(vector: Emitter, done: Int) -> None:
                    vector = vector.given(
                        0, self.sums.load(row * tile.width + done, k.lanes) * scale
                    )
                    vector.store(spec.target, vector.value(spec.body))

                query = at.at({spec.query: first + row})
                k.each_vector(query, spec.column, column, self._columns_from(column), store)
