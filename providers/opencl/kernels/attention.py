"""Attention in one kernel. The scores never leave the work-group.

for each tile of queries (a work-group), and each tile of keys in turn
    scores = f(queries @ keys)                      a tiled product, in registers
    raise each row's maximum, and shrink what has been summed so far to match
    weights = exp(scores - maximum)                 through local memory
    sums += weights @ values                        a second tiled product
result = sums / the total of the weights
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

from mortise.compiler.dtypes import F32
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.kernel.builder import Int, Value
from mortise.compiler.kernel.emitter import Emitter, operate
from mortise.compiler.kernel.summation import Totals
from mortise.compiler.kernel.vector_math import exp_of_nonpositive
from mortise.compiler.problems.attention import AttentionLoops
from mortise.compiler.routines.work_group import unravel
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.symbolic import Size, ceil_div
from mortise.providers.opencl.kernels.configs import TileConfig, panel_size
from mortise.providers.opencl.kernels.group import (
    LANES,
    OpenCLKernel,
    WorkGroupBuilder,
    joined,
    lane,
)
from mortise.providers.opencl.kernels.packed_bytes import Multiplier
from mortise.providers.opencl.kernels.panels import LocalMatrix, Operand, Panel, pipelined_step
from mortise.providers.opencl.kernels.teams import Merge, Teams
from mortise.providers.opencl.kernels.tiles import Accumulators

_WIDEST = 128
"""Wider values are shared among work-groups, which each compute the scores again."""
_MOST_ITEM_COLUMNS = 8
_WEIGHTS_PER_CARRY = 32
_MOST_RESIDENT = 4096
"""Queries of up to this many elements stay in local memory, and others are fetched again."""
_MOST_UNROLLED = 2
"""Up to this many chunks of at least `_DEEP` terms are unrolled, so that keys and values load into
the same registers. Shallower chunks keep their loop, or AMD's compiler loads them all at once."""
_DEEP = 32
_FLOATS = Multiplier()


def _query_depth(tile: TileConfig) -> int:
    """How many features of the queries fit into local memory."""
    return max(tile.depth, min(_WIDEST, _MOST_RESIDENT // tile.rows))


def local_bytes(tile: TileConfig, *, has_shuffles: bool) -> int:
    queries, weights = (panel_size(x, tile.rows) for x in (_query_depth(tile), tile.columns))
    widest = max(tile.columns, tile.columns // tile.item_columns * _MOST_ITEM_COLUMNS)
    keys_or_values = max(panel_size(tile.depth, tile.columns), panel_size(LANES, widest))
    exchanged = (1 if has_shuffles else 2) * tile.group * tile.item_rows
    return 4 * (queries + weights + keys_or_values + exchanged)


@dataclass(frozen=True)
class FlashAttention(OpenCLKernel):
    config: TileConfig
    """Of queries by keys."""
    loops: AttentionLoops

    @property
    def _output_tile(self) -> TileConfig:
        """The same work-items, over the queries and the values' columns."""
        along = self.config.columns // self.config.item_columns
        wanted = ceil_div(min(estimate(self.loops.column.extent), _WIDEST), along)
        assert isinstance(wanted, int)
        each = min(1 << (wanted - 1).bit_length(), _MOST_ITEM_COLUMNS)
        # The values take turns with the keys in the same memory.
        fitting = self.config.depth * self.config.columns // (along * each)
        depth = min(max(fitting, LANES), self.config.columns)
        return replace(self.config, columns=along * each, item_columns=each, depth=depth)

    @property
    def grid(self) -> tuple[Size, ...]:
        loops = self.loops
        across = ceil_div(loops.column.extent, self._output_tile.columns)
        return loops.head.extent, ceil_div(loops.query.extent, self.config.rows), across

    @property
    def group_cost(self) -> Size:
        each = self.loops.feature.extent + self._output_tile.columns + 30
        return self.config.rows * self.loops.key.extent * each

    def emit(self, k: WorkGroupBuilder) -> None:
        tile, wide, loops = self.config, self._output_tile, self.loops
        k.keeps_loops_rolled = True
        teams = Teams(k, tile.columns // tile.item_columns)
        head, down, along = k.group_position(self.grid)
        corner = down * tile.rows, along * wide.columns
        emitter = Emitter(k).at({loops.head: head})
        shapes = (tile.depth, tile.columns), (wide.depth, wide.columns)
        room = k.local(F32, max(panel_size(*shape) for shape in shapes))
        keys = Panel(k, Operand(loops.keys, loops.key, loops.feature), shapes[0], room)
        values = Panel(k, Operand(loops.values, loops.column, loops.key), shapes[1], room)
        values.move(emitter, corner[1])
        weights = LocalMatrix(k.local(F32, panel_size(tile.columns, tile.rows)), tile.rows, LANES)
        sums = Accumulators(k, wide)
        sink = None if loops.sink is None else emitter.value(loops.sink)
        softmax = _RunningSoftmax(teams, sums, loops.key.extent, tile.columns, sink)
        queries, stay = self._queries(k, emitter, corner[0])
        compared = (keys,) if stay else (queries, keys)

        def fetch_features(chunk: Int) -> None:
            for panel in compared:
                panel.fetch({}, chunk * tile.depth)

        def begin_tile(first: Int) -> None:
            keys.move(emitter, first)
            fetch_features(0)

        last_query = k.min(corner[0] + tile.rows, k.size(loops.query.extent)) - 1
        begin, end = loops.key_range(emitter, corner[0], last_query, tile.columns)
        begin_tile(begin)
        with k.loop(begin, end, tile.columns) as first:
            keys.move(emitter, first)
            products = Accumulators(k, tile)
            totals = products.totals(self._feature_chunks, tile.depth)
            with self._chunks(k, k.size(self._feature_chunks)) as (chunk, is_last):
                left = queries.shared.after(chunk, tile.depth) if stay else queries.shared
                pipelined_step(
                    k,
                    compared,
                    is_last,
                    lambda: fetch_features(chunk + 1),
                    lambda: products.add(left, keys.shared, tile.depth, _FLOATS),
                    lambda: values.fetch({}, first, end),
                )
                totals.count()
            totals.finish()
            self._score(k, emitter, products, corner[0], first)
            softmax.absorb(products, weights)

            def begin_next_tile() -> None:
                with k.below(first + tile.columns, end):
                    begin_tile(first + tile.columns)

            count: Int = tile.columns // wide.depth
            if tile.columns > _MOST_UNROLLED * wide.depth:
                count = (k.min(end - first, tile.columns) + (wide.depth - 1)) // wide.depth
            with self._chunks(k, count) as (chunk, is_last):
                left = weights.after(chunk, wide.depth)
                pipelined_step(
                    k,
                    (values,),
                    is_last,
                    lambda: values.fetch({}, first + (chunk + 1) * wide.depth, end),
                    lambda: sums.add(left, values.shared, wide.depth, _FLOATS),
                    begin_next_tile,
                )
            softmax.sum_totals.count()
        softmax.normalise(loops.nan_is_zero)
        with sums.results(emitter, loops.query, loops.column, corner) as (at, total):
            at.store(loops.target, at.given(0, total).value(loops.body))

    @contextmanager
    def _chunks(self, k: WorkGroupBuilder, count: Int) -> Iterator[tuple[Int, Value]]:
        """A loop that gives each chunk's number, and whether it is the last."""
        most = _MOST_UNROLLED if self.config.depth >= _DEEP else 1
        with (
            k.unrolled(count) if isinstance(count, int) and count <= most else k.loop(0, count) as n
        ):
            yield n, k.value(n + 1) >= count

    @property
    def _feature_chunks(self) -> Size:
        return ceil_div(self.loops.feature.extent, self.config.depth)

    def _queries(self, k: WorkGroupBuilder, emitter: Emitter, first: Int) -> tuple[Panel, bool]:
        """Their panel, and whether it already holds all their features."""
        tile, loops, chunks = self.config, self.loops, self._feature_chunks
        fit = isinstance(chunks, int) and chunks * tile.depth <= _query_depth(tile)
        stay = fit and tile.depth >= LANES
        depth = 1 << (estimate(chunks) * tile.depth - 1).bit_length() if stay else tile.depth
        panel = Panel(k, Operand(loops.queries, loops.query, loops.feature), (depth, tile.rows))
        panel.move(emitter, first)
        if stay:
            panel.fetch({}, 0)
            panel.share()
        return panel, stay

    def _score(
        self, k: WorkGroupBuilder, emitter: Emitter, products: Accumulators, top: Int, left: Int
    ) -> None:
        """Turn the products into scores, in place. Keys past the end get no weight."""
        loops = self.loops
        last_query, key_count = k.size(loops.query.extent - 1), k.size(loops.key.extent)
        lanes = products.lanes if loops.key.extent % products.lanes == 0 else 1
        is_ragged = loops.key.extent % self.config.columns != 0
        # With a branch here, compilers would move the products into it, and spill their factors.
        for number, totals in enumerate(products.rows):
            row = emitter.at({loops.query: k.min(top + products.row(number), last_query)})
            for vector, total in enumerate(totals):
                scores = []
                for step in range(0, products.lanes, lanes):
                    key = k.value(left + products.column(vector) + step)
                    at = row.at({loops.key: k.min(key, key_count - lanes) if is_ragged else key})
                    at = at.vector(loops.key, at.indices[loops.key], lanes) if lanes > 1 else at
                    raw = total.value.shuffle(range(step, step + lanes))
                    score = at.given(0, raw).value(loops.scores).splat(lanes)
                    scores.append(where(key < key_count, score, -math.inf) if is_ragged else score)
                total.value = joined(scores)


def _each(combine: str) -> Merge:
    return lambda own, other: tuple(a.call(combine, b) for a, b in zip(own, other, strict=True))


class _RunningSoftmax:
    """For each of a work-item's rows: the greatest score so far, and its own weights' total.

    The maximum passes over a NaN, which spoils the row through its own weight.
    """

    def __init__(
        self, teams: Teams, sums: Accumulators, keys: Size, tile_keys: int, sink: Value | None
    ) -> None:
        k = sums.k
        self.teams, self.sums, self.sink = teams, sums, sink
        first = k.value(-math.inf if sink is None else sink, F32)
        self.maxima = [k.variable(first) for _ in sums.rows]
        self.denominators = [k.variable(k.value(0, F32)) for _ in sums.rows]
        self.totals = Totals(k, self.denominators, ceil_div(keys, sums.along), _WEIGHTS_PER_CARRY)
        self.sum_totals = sums.totals(ceil_div(keys, tile_keys), tile_keys)

    def absorb(self, scores: Accumulators, weights: LocalMatrix) -> None:
        rows = [[total.value for total in totals] for totals in scores.rows]
        own = (reduce(lambda a, b: a.call("fmax", b), x).reduce_lanes("fmax") for x in rows)
        for number, greatest in enumerate(self.teams.combine(tuple(own), _each("fmax"))):
            maximum, total = self.maxima[number], self.denominators[number]
            before, now = maximum.value, maximum.value.call("fmax", greatest)
            maximum.value = now
            # While a row is wholly masked its weights are 0, not exp(-inf + inf).
            shift = where(now.equals(-math.inf), 0, now)
            shrink = exp_of_nonpositive(before - shift)
            self.totals.scale(total, shrink)
            for summed in self.sums.rows[number]:
                self.sum_totals.scale(summed, shrink)
            rows[number] = [exp_of_nonpositive(score - shift) for score in rows[number]]
            total.value += reduce(add, rows[number]).reduce_lanes("add")
        self.totals.count(scores.tile.item_columns)
        for first in range(0, len(rows), scores.height):
            for vector, block in enumerate(zip(*rows[first : first + scores.height], strict=True)):
                for step in range(scores.lanes):
                    line = weights.line(*unravel(scores.column(vector) + step, (0, LANES)))
                    line.store(scores.row(first), joined([lane(x, step) for x in block]))

    def normalise(self, nan_is_zero: bool) -> None:
        self.totals.finish()
        self.sum_totals.finish()
        totals = self.teams.combine(tuple(x.value for x in self.denominators), _each("add"))
        for total, maximum, vectors in zip(totals, self.maxima, self.sums.rows, strict=True):
            if self.sink is not None:
                total += operate("exp", self.sink - maximum.value)
            for summed in vectors:
                result = summed.value * (1 / total)
                summed.value = where(total > 0, result, 0) if nan_is_zero else result
