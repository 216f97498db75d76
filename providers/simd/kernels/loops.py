"""Fused maps and reductions: elementwise chains, copies, gathers, pools, softmaxes and norms."""

import operator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import cast

from mortise.compiler.dtypes import BOOL, F32
from mortise.compiler.ir.scalar import NonNegative, Read, Rewriter, constant, find
from mortise.compiler.kernel.builder import Int, Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.routines.work_group import unravel
from mortise.compiler.schedule.loops import LoopNest
from mortise.compiler.sizes import symbolic
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import stride_along
from mortise.compiler.sizes.symbolic import Index, Min, Size, has_lookups
from mortise.providers.simd.kernels.row_passes import RowPasses, has_branches, is_unrolled
from mortise.providers.simd.kernels.task import TaskBuilder, cost_of

_BLOCK_VECTORS = 64
"""A long row is cut into units of this many vectors, so that threads can share it."""
_JAMMED = 4
"""So many rows or vectors of a long reduction go through its loop together, and share loads."""

_BYTES_PER_CYCLE = 32
"""What a core moves to or from its outer caches."""

_STRIP_ROWS = 8
"""More rows would share a vector's masks further, but compete for the sets of L1."""

_MOST_INTERLEAVED, _DEAREST_JAMMED = 8, 80
"""An axis that lies within the lanes' stride is unrolled, if it is this short and this cheap."""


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

    @cached_property
    def _jam(self) -> tuple[Index, int] | None:
        """An outer index, and how many of its steps are computed together."""
        nest, along = self.nest, self.along
        if along is None or along in nest.inner:
            return None
        rows = [index for index in nest.outer if index is not along]
        offsets = [x.offset for x in nest.exprs if isinstance(x, Read) and along in x.indices]
        is_cheap = cost_of(*nest.exprs) <= _DEAREST_JAMMED
        if is_cheap and is_unrolled(nest):
            for index in rows:
                is_short = isinstance(index.extent, int) and index.extent <= _MOST_INTERLEAVED
                strides = ((stride_along(x, index), stride_along(x, along)) for x in offsets)
                if is_short and (1, index.extent) in strides:
                    return index, estimate(index.extent)
        elif is_cheap:
            terms = find(Read, *(each.body for each in nest.reductions))
            shared = [
                x for x in terms if along in x.indices and not x.indices.isdisjoint(nest.inner)
            ]
            for index in reversed(rows):
                # A float32 product with an open number of rows is here only if it has one or two.
                is_tall = symbolic.nonnegative(index.extent - 2) or nest.body.dtype != F32
                if (
                    is_tall
                    and any(index not in x.indices for x in shared)
                    and not has_branches(nest)
                ):
                    return index, min(_JAMMED, estimate(index.extent))
            if estimate(along.extent) >= _JAMMED * self.lanes:
                return along, _JAMMED
        return None

    @cached_property
    def _strip(self) -> Index | None:
        """An outer index to loop over within each vector, so that its masks are made only once."""
        along = self.along
        rows = [index for index in self.nest.outer if index is not along]
        if self._jam or not rows or along is None or self.nest.outer[-1] is not along:
            return None
        tests = [x for x in find(NonNegative, *self.nest.exprs) if along in x.indices]
        is_shared = tests and all(rows[-1] not in test.indices for test in tests)
        return rows[-1] if is_shared and is_unrolled(self.nest) else None

    @property
    def _block(self) -> int:
        return self.lanes * (_BLOCK_VECTORS if is_unrolled(self.nest) else _JAMMED)

    @cached_property
    def _steps(self) -> dict[Index, int]:
        """How far a unit reaches along each outer index. That of the lanes is the last."""
        steps = {index: 1 for index in self.nest.outer if index is not self.along}
        steps |= [self._jam] if self._jam else [(self._strip, _STRIP_ROWS)] if self._strip else []
        if self.along is not None and self.along in self.nest.outer:
            steps[self.along] = self._block
        return steps

    @cached_property
    def _counts(self) -> list[Size]:
        return [symbolic.ceil_div(index.extent, step) for index, step in self._steps.items()]

    @property
    def units(self) -> Size:
        return symbolic.product(self._counts)

    @property
    def unit_cost(self) -> Size:
        nest = self.nest
        elements = symbolic.product(index.extent for index in nest.outer + nest.inner)
        each = cost_of(nest.target, nest.body, *(each.body for each in nest.reductions))
        for read in find(Read, *nest.exprs):
            if self.along in read.indices:
                is_regular = stride_along(read.offset, self.along) == 1
                each += (
                    self.lanes * read.dtype.itemsize // _BYTES_PER_CYCLE
                    if is_regular
                    else self.lanes
                )
        return 10 + elements * each // (self.units * self.lanes)

    def emit(self, k: TaskBuilder) -> None:
        with k.each_unit([k.size(count) for count in self._counts]) as digits:
            firsts = {i: n * self._steps[i] for i, n in zip(self._steps, digits, strict=True)}
            if self.along is None or self.along in self.nest.inner:
                RowPasses(k, self.nest, self.along).emit([Emitter(k).at(firsts)])
            elif tests := self._edge_tests:
                self._emit_either_block(k, self.along, firsts, tests)
            else:
                self._emit_block(k, self.along, firsts, self.nest)

    @cached_property
    def _edge_tests(self) -> list[NonNegative]:
        """The tests for padding at the ends of a row that may be several blocks long."""
        nest, along = self.nest, self.along
        tests = find(NonNegative, *nest.exprs)
        if along is None or nest.inner or self._jam:
            return []
        if symbolic.nonnegative(2 * self._block - along.extent):
            return []
        return [
            x
            for x in tests
            if stride_along(x.sizes[0], along) in (1, -1) and not has_lookups(x.sizes[0])
        ]

    def _emit_either_block(
        self, k: TaskBuilder, along: Index, firsts: dict[Index, Int], tests: list[NonNegative]
    ) -> None:
        """A block in which all the tests hold gets code without them."""
        ends = (Emitter(k).at({**firsts, along: firsts[along] + n}) for n in (0, self._block - 1))
        plain = Rewriter(visit=lambda x: constant(True, BOOL) if x in tests else x)
        with k.when(reduce(operator.and_, (at.value(x) for at in ends for x in tests))):
            self._emit_block(k, along, dict(firsts), replace(self.nest, body=plain(self.nest.body)))
        with k.otherwise():
            self._emit_block(k, along, firsts, self.nest)

    def _emit_block(
        self, k: TaskBuilder, along: Index, firsts: dict[Index, Int], nest: LoopNest
    ) -> None:
        first, length = firsts.pop(along), k.size(along.extent)
        row, passes = Emitter(k).at(firsts), RowPasses(k, nest, None)
        count = length if self._counts[-1] == 1 else k.min(self._block, length - first)
        (jammed, together), strip = self._jam or (None, 1), self._strip
        if jammed is along:
            with k.when(k.value(count).equals(self._block)):
                steps = range(0, self._block, k.lanes)
                passes.emit([row.vector(along, first + step, k.lanes) for step in steps])
            if along.extent % self._block == 0:
                return
            count = count % self._block
        places: list[dict[Index, Int]] = [{}]
        if jammed is not None and jammed is not along:
            # Steps past the end repeat the last one.
            last = k.size(jammed.extent - 1)
            start = 0 if jammed.extent == together else firsts[jammed]
            places = [{jammed: k.min(start + step, last)} for step in range(together)]
        elif not nest.reductions and not strip:
            row.hoist(nest.body, [along])

        def body(at: Emitter, _: Int) -> None:
            if strip is None:
                passes.emit([at.at(place) for place in places])
                return
            end = k.min(firsts[strip] + _STRIP_ROWS, k.size(strip.extent))
            with k.loop(firsts[strip], end) as number:
                passes.emit([at.at({strip: number})])

        ragged, unroll = along.extent % self.lanes != 0, not (self._jam or strip)
        k.each_vector(row, along, first, count, body, ragged=ragged, unroll=unroll)


def split(number: Value, radix: Int) -> tuple[Value, Int]:
    """A number's leading part, and its last digit."""
    leading, digit = unravel(number, (0, radix))
    return cast(Value, leading), digit
