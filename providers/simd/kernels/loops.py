"""Fused maps and reductions: elementwise chains, copies, gathers, pools, softmaxes and norms."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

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
_GROUP = 4
"""So many terms are combined before they join the running result, whose latency that hides."""
_MOST_UNROLLED_COST = 400
"""A 5x5 window fits. Unrolled, its terms share their tests for padding."""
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
                irregular = (
                    min(2 + abs(stride), self.lanes) if isinstance(stride, int) else self.lanes
                )
                work += weight * (2 if regular else irregular)
            length = max(estimate(index.extent), 1)
            return work * -(-length // self.lanes) / length

        return min(reversed(nest.outer + nest.inner), key=cost, default=None)

    @property
    def _rows(self) -> list[Index]:
        return [index for index in self.nest.outer if index is not self.along]

    @property
    def _block(self) -> int:
        return self.lanes * (_GROUP if self.nest.inner else _BLOCK_VECTORS)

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
        self._sweep(row, lambda places: places[0].assign(nest.target, nest.body))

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
        total = k.variable(initial)
        totals = Totals(k, [total], terms if dtype == F64 and combine == "add" else 0)
        row.hoist(body, self.nest.inner)

        def term(at: Emitter) -> Value:
            value = at.value(body)
            for part, memory in keep.items():
                bits = to_storage(at.value(part), working_type(part.dtype))
                memory.store(at.indices[at.along or 0], bits.splat(lanes))
            return where(at.mask, value, start) if self.along and at.mask is not None else value

        def accumulate(places: Sequence[Emitter]) -> None:
            """A few terms are combined as a tree, which keeps the sum of equal ones exact."""
            values = list(map(term, places))
            if combine == "multiply":  # Their product could overflow where the whole does not.
                values = [value.cast(sum_type) for value in values]
            while len(values) > 1:
                values = [
                    a.call(combine, b) for a, b in zip(values[::2], values[1::2], strict=True)
                ]
            total.value = total.value.call(combine, values[0].cast(sum_type))
            totals.count()

        self._sweep(row, accumulate, _GROUP)
        totals.finish()
        result = total.value.reduce_lanes(combine) if self.along else total.value
        if divisor != 1:
            result /= k.value(k.size(divisor)).cast(sum_type)
        return result.cast(dtype)

    def _sweep(
        self, row: Emitter, body: Callable[[Sequence[Emitter]], None], group: int = 1
    ) -> None:
        """Run `body` over the inner indices, on one position at a time or on `group` of them."""
        k, along, inner = self.k, self.along, self.nest.inner
        if along is None:
            self._sweep_lines(row, body, group)
            return

        def with_kept(at: Emitter) -> Emitter:
            for part, memory in self.kept.items():
                bits = memory.load(at.indices[at.along or 0], k.lanes)
                at.known[part] = from_storage(bits, working_type(part.dtype))
            return at

        with row.nested_loops([index for index in inner if index is not along]) as at:
            length, stride = k.size(along.extent), group * k.lanes
            bulk = length // stride * stride if group > 1 else 0
            if not isinstance(bulk, int) or bulk:
                with k.loop(0, bulk, stride) as first:
                    steps = range(0, stride, k.lanes)
                    body([with_kept(at.vector(along, first + n, k.lanes)) for n in steps])
            k.each_vector(at, along, bulk, length - bulk, lambda x, _: body([with_kept(x)]))

    def _sweep_lines(
        self, row: Emitter, body: Callable[[Sequence[Emitter]], None], group: int
    ) -> None:
        """The same where the lanes run across the rows."""
        k, inner = self.k, self.nest.inner
        extents = [index.extent for index in inner if isinstance(index.extent, int)]
        work = math.prod(extents) * cost_of(*self.nest.exprs)
        if len(extents) == len(inner) and work <= _MOST_UNROLLED_COST:
            for position in np.ndindex(*extents):
                body([row.at(dict(zip(inner, position, strict=True)))])
            return
        with row.nested_loops(inner[:-1]) as at:
            length = k.size(inner[-1].extent)
            bulk = length // group * group if group > 1 else 0
            if group > 1:
                with k.loop(0, bulk, group) as first:
                    body([at.at({inner[-1]: first + n}) for n in range(group)])
            with k.loop(bulk, length) as step:
                body([at.at({inner[-1]: step})])
