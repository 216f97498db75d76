"""Fused maps and reductions: elementwise chains, copies, gathers, pools, softmaxes and norms."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import cast

from mortise.compiler.dtypes import F32, F64, working_type
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Expr, Read, walk
from mortise.compiler.ir.tensor import identity_of
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.conversions import from_storage, storage_type, to_storage
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.kernel.summation import Totals
from mortise.compiler.routines.work_group import unravel
from mortise.compiler.schedule.loops import LoopNest
from mortise.compiler.schedule.steps import Reduction
from mortise.compiler.sizes import symbolic
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import stride_along
from mortise.compiler.sizes.symbolic import Index, Min, Size
from mortise.providers.simd.kernels.task import TaskBuilder, cost_of

_BLOCK_VECTORS = 64
"""A long row is cut into units of this many vectors, so that threads can share it."""
_CHAINS = 4
"""Independent running sums, which hide the latency of an addition."""
_LONGEST_PLAIN_SUM = 16
"""Terms for each lane. A longer sum of float32, and every mean, is accumulated in float64."""
_WORTH_KEEPING = 3
"""An expression that costs more is kept in scratch from one pass over a row to the next."""
_LONGEST_KEPT_ROW = 1 << 16


@dataclass(frozen=True)
class VectorLoops:
    nest: LoopNest
    lanes: int

    @cached_property
    def along(self) -> Index | None:
        """The index for the lanes: the one that needs the fewest gathers and fills them best."""
        nest = self.nest
        accesses = [expr for expr in nest.exprs if isinstance(expr, Read)]
        repeats = estimate(symbolic.product(index.extent for index in nest.inner))

        def cost(index: Index) -> float:
            work = 0.0
            for access in accesses:
                stride = stride_along(access.offset, index)
                regular = stride in (0, 1) or isinstance(stride, Min)
                weight = 1 if access.indices.isdisjoint(nest.inner) else repeats
                work += weight * (2 if regular else self.lanes)
            length = max(estimate(index.extent), 1)
            return work * -(-length // self.lanes) / length

        return min(reversed(nest.outer + nest.inner), key=cost, default=None)

    @property
    def _rows(self) -> list[Index]:
        return [index for index in self.nest.outer if index is not self.along]

    @property
    def _block(self) -> int:
        return self.lanes * (_CHAINS if self.nest.inner else _BLOCK_VECTORS)

    @property
    def _blocks(self) -> Size:
        along = self.along
        return (
            symbolic.ceil_div(along.extent, self._block)
            if along and along in self.nest.outer
            else 1
        )

    @property
    def units(self) -> Size:
        return symbolic.product(index.extent for index in self._rows) * self._blocks

    @property
    def unit_cost(self) -> Size:
        nest = self.nest
        elements = symbolic.product(index.extent for index in nest.outer + nest.inner)
        each = cost_of(nest.target, nest.body, *(each.body for each in nest.reductions))
        return 10 + elements * each // (self.units * self.lanes)

    def emit(self, k: TaskBuilder) -> None:
        along = self.along
        with k.loop(k.first, k.last) as unit:
            rest, block = split(unit, k.size(self._blocks))
            row = Emitter(k).at(k.position(rest, self._rows))
            if along is None or along in self.nest.inner:
                _RowPasses(k, self.nest, along).emit(row)
                return
            if not self.nest.reductions:
                row.hoist(self.nest.body, [along])
            first, length = block * self._block, k.size(along.extent)
            passes = _RowPasses(k, self.nest, None)
            count = length if self._blocks == 1 else k.min(self._block, length - first)
            ragged = along.extent % self.lanes != 0
            k.each_vector(row, along, first, count, lambda at, _: passes.emit(at), ragged=ragged)


def split(number: Value, radix: Int) -> tuple[Value, Int]:
    """A number's leading part, and its last digit."""
    leading, digit = unravel(number, (0, radix))
    return cast(Value, leading), digit


class _RowPasses:
    """The work for one outer position: each reduction in turn, then the stores."""

    def __init__(self, k: TaskBuilder, nest: LoopNest, along: Index | None) -> None:
        self.k = k
        self.nest = nest
        self.along = along
        self.kept: dict[Expr, Memory] = {}

    def emit(self, row: Emitter) -> None:
        nest = self.nest
        for number, reduction in enumerate(nest.reductions):
            keep = self._scratch_rows(number)
            row = row.given(number, self._reduce(row, reduction, keep))
            self.kept.update(keep)
        if nest.target.indices.isdisjoint(nest.inner):
            row.assign(nest.target, nest.body)
            return
        row.hoist(nest.body, nest.inner)
        self._sweep(row, lambda at, _: at.assign(nest.target, nest.body))

    def _scratch_rows(self, number: int) -> dict[Expr, Memory]:
        """For the costly parts of the n-th reduction's terms that later passes need again."""
        k, along = self.k, self.along
        if along is None or len(self.nest.inner) > 1 or estimate(along.extent) > _LONGEST_KEPT_ROW:
            return {}

        def is_worth(part: Expr) -> bool:
            known = sum(cost_of(kept) - 1 for kept in self.kept if kept in walk(part))
            return part in self.kept or cost_of(part) > _WORTH_KEEPING + known

        new = [part for part in self.nest.reused_parts(number, is_worth) if part not in self.kept]
        count = symbolic.round_up(along.extent, k.lanes)
        return {part: k.scratch(storage_type(working_type(part.dtype)), count) for part in new}

    def _reduce(self, row: Emitter, reduction: Reduction, keep: dict[Expr, Memory]) -> Value:
        k, (combine, body, divisor) = self.k, reduction
        dtype = working_type(body.dtype)
        lanes = k.lanes if self.along else row.lanes if row.along in body.indices else 1
        terms = symbolic.product(index.extent for index in self.nest.inner)
        is_short = symbolic.nonnegative(_LONGEST_PLAIN_SUM * (k.lanes if self.along else 1) - terms)
        is_wide = dtype == F32 and combine in ("add", "multiply") and (divisor != 1 or not is_short)
        sum_type = F64 if is_wide else dtype
        start = k.value(identity_of(combine, dtype), dtype, lanes)
        initial = k.value(identity_of(combine, dtype), sum_type, lanes)
        chains = [k.variable(initial) for _ in range(_CHAINS if self.along else 1)]
        totals = Totals(k, chains, terms if dtype == F64 and combine == "add" else 0)
        row.hoist(body, self.nest.inner)

        def accumulate(at: Emitter, chain: int) -> None:
            value = at.value(body)
            for part, memory in keep.items():
                bits = to_storage(at.value(part), working_type(part.dtype))
                memory.store(at.indices[at.along or 0], bits.splat(lanes))
            if self.along and at.mask is not None:
                value = where(at.mask, value, start)
            chains[chain].value = chains[chain].value.call(combine, value.cast(sum_type))
            if chain == 0:
                totals.count()

        self._sweep(row, accumulate, len(chains))
        totals.finish()
        total = reduce(lambda a, b: a.call(combine, b), (chain.value for chain in chains))
        total = total.reduce_lanes(combine) if self.along else total
        if divisor != 1:
            total /= k.value(k.size(divisor)).cast(sum_type)
        return total.cast(dtype)

    def _sweep(self, row: Emitter, body: Callable[[Emitter, int], None], chains: int = 1) -> None:
        """Run `body(emitter, chain)` over the inner indices."""
        k, along = self.k, self.along

        def visit(at: Emitter, chain: int) -> None:
            for part, memory in self.kept.items():
                bits = memory.load(at.indices[at.along or 0], k.lanes)
                at.known[part] = from_storage(bits, working_type(part.dtype))
            body(at, chain)

        with row.nested_loops([i for i in self.nest.inner if i is not along]) as at:
            if along is None:
                body(at, 0)
                return
            length, stride = k.size(along.extent), chains * k.lanes
            bulk = length // stride * stride if chains > 1 else 0
            if not isinstance(bulk, int) or bulk:
                with k.loop(0, bulk, stride) as first:
                    for chain in range(chains):
                        visit(at.vector(along, first + chain * k.lanes, k.lanes), chain)
            k.each_vector(at, along, bulk, length - bulk, lambda vector, _: visit(vector, 0))
