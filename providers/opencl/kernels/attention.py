"""Attention in one kernel. The scores never leave the work-group.

for each tile of queries (a work-group), and each tile of keys in turn
    scores = f(queries @ keys)                      a tiled product, in registers
    raise each row's maximum, and shrink what has been summed so far to match
    weights = exp(scores - maximum)                 through local memory
    sums += weights @ values                        a second tiled product
result = sums / the total of the weights
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from mortise.compiler.dtypes import F32
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.emitter import Emitter, operate
from mortise.compiler.kernel.summation import Totals
from mortise.compiler.problems.attention import AttentionLoops
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.symbolic import Size, ceil_div
from mortise.providers.opencl.kernels import tiles
from mortise.providers.opencl.kernels.configs import TileConfig
from mortise.providers.opencl.kernels.group import LANES, OpenCLKernel, WorkGroupBuilder
from mortise.providers.opencl.kernels.tiles import Accumulators, LocalMatrix, Panel

_WIDEST = 128
"""Wider values are shared among work-groups, which each compute the scores again."""
_MOST_ITEM_COLUMNS = 8
_WEIGHTS_PER_CARRY = 32


def local_bytes(tile: TileConfig) -> int:
    along = tile.columns // tile.item_columns
    widest = max(along, min(_WIDEST, along * _MOST_ITEM_COLUMNS))
    weights, values = tile.columns * (tile.rows + LANES), tile.depth * (widest + LANES)
    return tile.local_bytes + 4 * (weights + values + tile.rows * along)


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
        depth = min(self.config.depth, self.config.columns)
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
        head, down, along = k.group_position(self.grid)
        corner = down * tile.rows, along * wide.columns
        emitter = Emitter(k).at({loops.head: head})
        queries = Panel(k, loops.queries, loops.query, loops.feature, tile.rows, tile.depth)
        keys = Panel(k, loops.keys, loops.key, loops.feature, tile.columns, tile.depth)
        values = Panel(k, loops.values, loops.column, loops.key, wide.columns, wide.depth)
        queries.move(emitter, corner[0])
        values.move(emitter, corner[1])
        weights = LocalMatrix.new(k, F32, tile.columns, tile.rows)
        sums = Accumulators(k, wide, loops.key.extent)
        sink = None if loops.sink is None else emitter.value(loops.sink)
        softmax = _RunningSoftmax(k, sums, loops.key.extent, sink)
        last_query = k.min(corner[0] + tile.rows, k.size(loops.query.extent)) - 1
        begin, end = loops.key_range(emitter, corner[0], last_query, tile.columns)

        with k.loop(begin, end, tile.columns) as first:
            keys.move(emitter, first)
            products = Accumulators(k, tile, loops.feature.extent)
            tiles.pipelined_loop(
                k,
                panels=(queries, keys),
                chunks=(0, k.size(ceil_div(loops.feature.extent, tile.depth))),
                locate=lambda chunk: ({}, chunk * tile.depth),
                consume=lambda _: products.add(queries.shared, keys.shared),
            )
            products.totals.finish()
            self._score(k, emitter, products, corner[0], first)
            softmax.absorb(products, weights)
            left = k.min(end - first, tile.columns)
            tiles.pipelined_loop(
                k,
                panels=(values,),
                chunks=(0, (left + (wide.depth - 1)) // wide.depth),
                locate=lambda chunk: ({}, first + chunk * wide.depth),
                consume=lambda chunk: sums.add(weights.after(chunk * wide.depth), values.shared),
            )

        softmax.normalise(loops.nan_is_zero)
        with sums.results(emitter, loops.query, loops.column, corner) as (at, total):
            at.store(loops.target, at.given(0, total).value(loops.body))

    def _score(
        self, k: WorkGroupBuilder, emitter: Emitter, products: Accumulators, top: Int, left: Int
    ) -> None:
        """Turn the products into scores, in place. Keys past the end get no weight."""
        loops = self.loops
        last_query, key_count = k.size(loops.query.extent - 1), k.size(loops.key.extent)
        lanes = products.lanes
        for number, totals in enumerate(products.rows):
            row = emitter.at({loops.query: k.min(top + products.row(number), last_query)})
            for vector, total in enumerate(totals):
                first, raw = left + products.column(vector), total.value
                total.value = -math.inf
                with k.below(first, key_count):
                    whole = loops.key.extent % lanes == 0
                    mask = None if whole else k.first_lanes(key_count - first, lanes)
                    at = row.vector(loops.key, first, lanes, mask)
                    score = at.given(0, raw).value(loops.scores)
                    total.value = score if mask is None else where(mask, score, -math.inf)


class _RunningSoftmax:
    """For each of a work-item's rows: the greatest score so far, and its own weights' total."""

    def __init__(
        self, k: WorkGroupBuilder, sums: Accumulators, keys: Size, sink: Value | None
    ) -> None:
        self.k, self.sums, self.sink = k, sums, sink
        first = k.value(-math.inf if sink is None else sink, F32)
        self.maxima = [k.variable(first) for _ in sums.rows]
        self.denominators = [k.variable(k.value(0, F32)) for _ in sums.rows]
        self.totals = Totals(k, self.denominators, ceil_div(keys, sums.along), _WEIGHTS_PER_CARRY)
        self.exchange: Memory = k.local(F32, sums.tile.rows * sums.along)

    def _across_rows(self, own: Sequence[Value], combine: str) -> list[Value]:
        """Each value combined with those of the other work-items that share its row."""
        k, sums = self.k, self.sums
        lines = [self.exchange.at(sums.row(number) * sums.along) for number in range(len(own))]
        for line, value in zip(lines, own, strict=True):
            line.store(sums.x, value)
        k.barrier()
        lanes = min(LANES, sums.along)
        combined = [k.variable(line.load(0, lanes)) for line in lines]
        with k.unrolled(sums.along // lanes - 1) as number:
            for line, total in zip(lines, combined, strict=True):
                total.value = total.value.call(combine, line.load((number + 1) * lanes, lanes))
        return [total.value.reduce_lanes(combine) for total in combined]

    def absorb(self, scores: Accumulators, weights: LocalMatrix) -> None:
        rows = [[total.value for total in totals] for totals in scores.rows]
        own = [reduce(Value.maximum, vectors).reduce_lanes("maximum") for vectors in rows]
        for number, greatest in enumerate(self._across_rows(own, "maximum")):
            maximum, total = self.maxima[number], self.denominators[number]
            before, now = maximum.value, maximum.value.maximum(greatest)
            maximum.value = now
            # While a row is wholly masked its weights are 0, not exp(-inf + inf).
            shift = where(now.equals(-math.inf), 0, now)
            shrink = operate("exp", before - shift)
            self.totals.scale(total, shrink)
            for summed in self.sums.rows[number]:
                self.sums.totals.scale(summed, shrink)
            for vector, score in enumerate(rows[number]):
                weight = operate("exp", score - shift)
                total.value = total.value + weight.reduce_lanes("add")
                first = scores.column(vector) * weights.pitch + scores.row(number)
                for step in range(weight.lanes):
                    weights.memory.store(first + step * weights.pitch, tiles.lane(weight, step))
        self.totals.count(scores.tile.item_columns)

    def normalise(self, nan_is_zero: bool) -> None:
        self.totals.finish()
        self.sums.totals.finish()
        totals = self._across_rows([total.value for total in self.denominators], "add")
        for total, maximum, vectors in zip(totals, self.maxima, self.sums.rows, strict=True):
            if self.sink is not None:
                total += operate("exp", self.sink - maximum.value)
            for summed in vectors:
                result = summed.value * (1 / total)
                summed.value = where(total > 0, result, 0) if nan_is_zero else result
