"""A loop nest's work for one outer position: its reductions, and then its stores."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import reduce

import numpy as np

from mortise.compiler.dtypes import BOOL, F32, F64, FLOATS, working_type
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Expr, Result, conjuncts, constant, find, walk
from mortise.compiler.ir.tensor import identity_of
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.conversions import from_storage, storage_type, to_storage
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.kernel.summation import Totals
from mortise.compiler.schedule.loops import LoopNest
from mortise.compiler.schedule.steps import Reduction
from mortise.compiler.sizes import symbolic
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.symbolic import Index, Size
from mortise.providers.simd.kernels.task import TaskBuilder, cost_of

_GROUP = 4
"""So many terms are combined before they join the running result, whose latency that hides."""

_MOST_UNROLLED_COST = 600
"""A 5x5 filter fits. Unrolled, its terms share their tests for padding."""

_LONGEST_PLAIN_SUM = 16
"""Terms for each lane. A longer sum of float32, and every mean, is accumulated in float64."""

_WORTH_KEEPING = 3
"""An expression that costs more is kept in scratch from one pass over a row to the next."""

_LONGEST_KEPT_ROW = 1 << 16

_Body = Callable[[Sequence[Sequence[Emitter]]], None]
"""Is given, for each row, the emitters of a few inner positions."""


def is_unrolled(nest: LoopNest) -> bool:
    """Whether the inner indices need no loop, if the lanes run across the rows."""
    extents = [index.extent for index in nest.inner if isinstance(index.extent, int)]
    is_cheap = math.prod(extents) * cost_of(*nest.exprs) <= _MOST_UNROLLED_COST
    return not nest.inner or (len(extents) == len(nest.inner) and is_cheap)


def has_branches(nest: LoopNest) -> bool:
    return any(expr.operation == "when" for expr in nest.exprs)


class RowPasses:
    """`along` is the inner index that the lanes step through, if they do not run across rows."""

    def __init__(self, k: TaskBuilder, nest: LoopNest, along: Index | None) -> None:
        self.k = k
        self.nest = nest
        self.along = along
        self.kept: dict[Expr, Memory] = {}

    def emit(self, rows: Sequence[Emitter]) -> None:
        """Several rows go through the inner loops together. With `along`, there is only one."""
        nest = self.nest
        for numbers in self._passes():
            keep = self._scratch_rows(numbers)
            rows = self._reduce(rows, numbers, keep)
            self.kept.update(keep)
        if nest.target.indices.isdisjoint(nest.inner):
            for row in rows:
                row.assign(nest.target, nest.body)
            return

        def store(places: Sequence[Sequence[Emitter]]) -> None:
            for (at,) in places:
                at.assign(nest.target, nest.body)

        for row in rows:
            row.hoist(nest.body, nest.inner)
        self._sweep(rows, store)

    def _passes(self) -> Iterator[range]:
        """Neighbouring reductions share a pass, unless one needs the other's result."""
        first, reductions = 0, self.nest.reductions
        for number, reduction in enumerate(reductions):
            if any(result.number >= first for result in find(Result, reduction.body)):
                yield range(first, number)
                first = number
        if reductions:
            yield range(first, len(reductions))

    def _scratch_rows(self, numbers: range) -> dict[Expr, Memory]:
        """For the costly parts of these reductions' terms that later passes need again."""
        k, along = self.k, self.along
        if along is None or len(self.nest.inner) > 1 or estimate(along.extent) > _LONGEST_KEPT_ROW:
            return {}
        later = (each.body for each in self.nest.reductions[numbers.stop :])
        needed = set(walk(*later, self.nest.body))

        def is_worth(part: Expr) -> bool:
            known = sum(cost_of(kept) - 1 for kept in self.kept if kept in walk(part))
            return part in needed and (part in self.kept or cost_of(part) > _WORTH_KEEPING + known)

        parts = (part for number in numbers for part in self.nest.reused_parts(number, is_worth))
        new = [part for part in dict.fromkeys(parts) if part not in self.kept]
        count = symbolic.round_up(along.extent, k.lanes)
        return {part: k.scratch(storage_type(working_type(part.dtype)), count) for part in new}

    def _reduce(
        self, rows: Sequence[Emitter], numbers: range, keep: dict[Expr, Memory]
    ) -> list[Emitter]:
        """The rows with the results of these reductions."""
        k, reductions = self.k, [self.nest.reductions[number] for number in numbers]
        terms = symbolic.product(index.extent for index in self.nest.inner)
        is_last = numbers.stop == len(self.nest.reductions)
        sums = [[_Running(k, x, terms, r, self.along, is_last) for x in reductions] for r in rows]
        floats = [x.total for own in sums for x in own if x.needs_totals]
        totals = Totals(k, floats, terms) if floats else None
        for row in rows:
            for reduction in reductions:
                row.hoist(reduction.body, self.nest.inner)

        def accumulate(places: Sequence[Sequence[Emitter]]) -> None:
            for own, group in zip(sums, places, strict=True):
                for running in own:
                    running.add(group)
                for at in group:
                    for part, memory in keep.items():
                        bits = to_storage(at.value(part), working_type(part.dtype))
                        memory.store(at.indices[at.along or 0], bits.splat(k.lanes))
            if totals:
                totals.count()

        tests = _preconditions(reductions[0]) if len(reductions) == 1 else []
        self._sweep(rows, accumulate, _GROUP, [x for x in tests if rows[0].along not in x.indices])
        if totals:
            totals.finish()
        known = list(rows)
        for place, own in enumerate(sums):
            for number, running in zip(numbers, own, strict=True):
                known[place] = known[place].given(number, running.result())
        return known

    def _sweep(
        self, rows: Sequence[Emitter], body: _Body, group: int = 1, tests: Sequence[Expr] = ()
    ) -> None:
        """Run `body` over the inner indices, on one position at a time or on `group` of them.

        Whole loops may be skipped where one of the `tests` fails.
        """
        k, along, inner = self.k, self.along, self.nest.inner
        if along is None:
            self._sweep_lines(rows, body, group, tests)
            return

        def with_kept(at: Emitter) -> Emitter:
            for part, memory in self.kept.items():
                bits = memory.load(at.indices[at.along or 0], k.lanes)
                at.known[part] = from_storage(bits, working_type(part.dtype))
            return at

        with rows[0].nested_loops([index for index in inner if index is not along]) as at:
            length, stride = k.size(along.extent), group * k.lanes
            bulk = length // stride * stride if group > 1 else 0
            if not isinstance(bulk, int) or bulk:
                with k.loop(0, bulk, stride) as first:
                    steps = range(0, stride, k.lanes)
                    body([[with_kept(at.vector(along, first + n, k.lanes)) for n in steps]])
            k.each_vector(at, along, bulk, length - bulk, lambda x, _: body([[with_kept(x)]]))

    def _sweep_lines(
        self, rows: Sequence[Emitter], body: _Body, group: int, tests: Sequence[Expr]
    ) -> None:
        """The same where the lanes run across the rows."""
        k, inner = self.k, self.nest.inner

        def visit(positions: Sequence[Sequence[Int]]) -> None:
            places = [dict(zip(inner, position, strict=True)) for position in positions]
            body([[row.at(place) for place in places] for row in rows])

        if is_unrolled(self.nest):
            every = list(np.ndindex(*(estimate(index.extent) for index in inner)))
            for start in range(0, len(every), group):
                visit(every[start : start + group])
            return
        with ExitStack() as blocks:
            leading: list[Int] = []
            for depth, index in enumerate(inner[:-1], 1):
                leading += blocks.enter_context(k.loops([k.size(index.extent)]))
                at = rows[0].at(dict(zip(inner, leading, strict=False)))
                for test in tests:
                    if index in test.indices and test.indices.isdisjoint(inner[depth:]):
                        blocks.enter_context(k.when(at.value(test)))
            length = k.size(inner[-1].extent)
            bulk = length // group * group if group > 1 else 0
            if not isinstance(bulk, int) or bulk:
                with k.loop(0, bulk, group) as first:
                    visit([(*leading, first + n) for n in range(group)])
            with k.loop(bulk, length) as step:
                visit([(*leading, step)])


def _preconditions(reduction: Reduction) -> list[Expr]:
    """Conditions without which a term changes nothing."""
    term = reduction.body
    neutral = constant(identity_of(reduction.combine, term.dtype), term.dtype)
    return (
        conjuncts(term.operands[0])
        if term.operation == "when" and term.operands[2] is neutral
        else []
    )


class _Running:
    """One reduction's result so far, for one row or a vector of rows."""

    def __init__(
        self,
        k: TaskBuilder,
        reduction: Reduction,
        terms: Size,
        row: Emitter,
        along: Index | None,
        is_last_pass: bool,
    ) -> None:
        self.k, self.reduction, self.along = k, reduction, along
        combine, body, divisor = reduction
        self.dtype = dtype = working_type(body.dtype)
        lanes = k.lanes if along else row.lanes if row.along in body.indices else 1
        is_short = symbolic.nonnegative(_LONGEST_PLAIN_SUM * (k.lanes if along else 1) - terms)
        is_wide = dtype == F32 and combine in ("add", "multiply") and (divisor != 1 or not is_short)
        # A product of a few terms could overflow where the whole does not. A mean that a later
        # pass subtracts needs its last bit, if the data is nearly constant.
        self.widens_terms = combine == "multiply" or (divisor != 1 and not is_last_pass)
        self.neutral = k.value(identity_of(combine, dtype), dtype, lanes)
        self.total = k.variable(
            k.value(identity_of(combine, dtype), F64 if is_wide else dtype, lanes)
        )
        self.needs_totals = dtype == F64 and combine == "add"
        # A maximum that keeps NaN takes three instructions, so NaNs are noted on the side.
        is_extreme = dtype in FLOATS and combine in ("maximum", "minimum")
        self.has_nan = k.variable(k.value(False, BOOL, lanes)) if is_extreme else None

    def _combined(self, a: Value, b: Value) -> Value:
        combine = self.reduction.combine
        if self.has_nan is None:
            return a.call(combine, b)
        return where(b > a if combine == "maximum" else b < a, b, a)

    def add(self, places: Sequence[Emitter]) -> None:
        """A few terms are combined as a tree, which keeps the sum of equal ones exact."""
        body = self.reduction.body
        if self.needs_totals and body.operation == "multiply" and not self.along:
            for at in places:
                a, b = (at.value(x).splat(self.total.lanes) for x in body.operands)
                self.total.value = a.multiply_add(b, self.total.value)
            return
        values = self.k.interleaved(lambda at: at.value(body), places)
        if self.along and (mask := places[0].mask) is not None:
            values = [where(mask, value, self.neutral) for value in values]
        if self.has_nan is not None:
            self.has_nan.value |= reduce(operator.or_, (value.is_nan() for value in values))
        if self.widens_terms or len(values) == 3:  # A sum of three equal terms would be rounded.
            values = [value.cast(self.total.dtype) for value in values]
        while len(values) > 1:
            values = [*values[2:], self._combined(values[0], values[1])]
        self.total.value = self._combined(self.total.value, values[0].cast(self.total.dtype))

    def result(self) -> Value:
        result, divisor = self.total.value, self.reduction.divisor
        while self.along and (half := result.lanes // 2):
            result = self._combined(
                result.shuffle(range(half)), result.shuffle(range(half, 2 * half))
            )
        if self.has_nan is not None:
            has_nan = self.has_nan.value
            result = where(has_nan.reduce_lanes("or") if self.along else has_nan, math.nan, result)
        if divisor != 1:
            result /= self.k.value(self.k.size(divisor)).cast(self.total.dtype)
        return result.cast(self.dtype)
