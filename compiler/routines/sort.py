"""A stable merge sort that carries only as many of each run's smallest as are wanted.

for runs of 1, 2, 4, ... elements, from one side of the work space to the other
    for each stretch of each merged pair, shared by the group
        find by bisection how many of the elements before it came from the left run
        merge from there

A single thread that wants only a few keeps them sorted instead, and inserts what beats the last.
For more, it finds by bisection a key that leaves few others in the running, and radix-sorts those.
"""

from dataclasses import dataclass
from functools import partial

from mortise.compiler.dtypes import I64, U32, highest, lowest
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.procedures import Sort
from mortise.compiler.kernel.builder import Int, KernelBuilder, Value
from mortise.compiler.routines.planner import Routine, RoutinePlanner, temporary
from mortise.compiler.routines.radix import RadixSort
from mortise.compiler.routines.work_group import Access, Span, WorkGroup, unravel
from mortise.compiler.schedule.steps import Step

_STRETCH = 16
"""What a member merges after one bisection. Longer stretches leave more members idle."""
_MOST_INSERTED = 128
"""Input in the worst order costs this many moves for each element."""
_MOST_WITHOUT_RADIX = 16
"""Up to this many, inserting takes less time than a radix sort's histograms."""


def plan_sort(planner: RoutinePlanner, step: Step, form: Sort) -> None:
    keys = planner.stored(step.operands[0])
    lines, count, digits = step.operands[0].output.shape
    if planner.group_size == 1 and digits == 1:
        spaces = RadixSort.temporaries(lines, count, step.operands[0].output.dtype)
        select = partial(_RadixSelect, items=lines, item_cost=20 * count)
        planner.launch(
            step, lambda of: select(of(keys), of(step.output), RadixSort(*map(of, spaces)))
        )
        return
    runs = temporary((lines, 2, count), I64)
    routine = partial(_MergeSort, items=lines, item_cost=100 * count)
    planner.launch(step, lambda of: routine(of(keys), of(step.output), of(runs)))


@dataclass(frozen=True)
class _Sort(Routine):
    keys: Access
    target: Access

    def _sort_by_inserting(self, k: KernelBuilder, line: Value) -> None:
        wanted = k.size(self.target.shape[1])
        last = k.variable(k.value(0, I64))
        with k.loop(0, k.size(self.keys.shape[1])) as number:
            new = number.cast(I64)
            with k.when((number < wanted) | self._overtakes(k, line, last.value, new)):
                end = number.minimum(wanted - 1)
                place = k.variable(end)
                with k.forever():
                    k.leave_if(place.value.equals(0))
                    before = self.target.load(k, line, place.value - 1)
                    k.leave_if(~self._overtakes(k, line, before, new))
                    self.target.store(k, (line, place.value), before)
                    place.value -= 1
                self.target.store(k, (line, place.value), new)
                last.value = self.target.load(k, line, end)

    def _overtakes(self, k: KernelBuilder, line: Value, a: Value, b: Value) -> Value:
        """Whether the key of element `b` is less than that of `a`."""

        def pair(digit: Int) -> list[Value]:
            return [self.keys.load(k, line, number.cast(k.index_type), digit) for number in (a, b)]

        first, second = pair(0)
        less, tied = k.variable(second < first), k.variable(second.equals(first))
        if self.keys.shape[2] != 1:
            with k.loop(1, k.size(self.keys.shape[2])) as digit:
                k.leave_if(~tied.value)
                first, second = pair(digit)
                less.value, tied.value = second < first, second.equals(first)
        return less.value


@dataclass(frozen=True)
class _RadixSelect(_Sort):
    radix: RadixSort

    def emit(self, group: WorkGroup, item: Value) -> None:
        k, count = group.k, group.k.size(self.keys.shape[1])
        wanted = k.value(k.size(self.target.shape[1]))
        with k.when(wanted <= _MOST_WITHOUT_RADIX):
            self._sort_by_inserting(k, item)
        with k.otherwise():
            limit, kept = self._limit(group, item, wanted), k.variable(0)
            with group.distribute_spans(1, count) as (_, span):
                with k.when((self.keys.load(k, item, span, 0) <= limit).reduce_lanes("or")):
                    with k.loop(span.first, k.min(span.first + span.lanes, count)) as number:
                        key = self.keys.load(k, item, number, 0)
                        self.radix.append(k, item, kept, key, number, key <= limit)
            number_at = self.radix.sort(k, item, kept.value)
            with k.loop(0, wanted) as rank:
                self.target.store(k, (item, rank), number_at(rank))

    def _limit(self, group: WorkGroup, line: Value, wanted: Value) -> Value:
        """A key that all the wanted ones, and not many more, are at most."""
        k, dtype, count = group.k, self.keys.element.dtype, group.k.size(self.keys.shape[1])
        ends = [k.variable(k.value(x, dtype, group.lanes)) for x in (highest(dtype), lowest(dtype))]
        with k.loop(0, count // group.lanes * group.lanes, group.lanes) as first:
            keys = self.keys.load(k, line, Span(first, group.lanes), 0)
            ends[0].value, ends[1].value = ends[0].value.minimum(keys), ends[1].value.maximum(keys)
        # The search stays within the keys' range. If it never finds enough, all keys are kept.
        low, top = (
            k.variable(ends[0].value.reduce_lanes("minimum")),
            ends[1].value.reduce_lanes("maximum"),
        )
        high, limit = k.variable(top), k.variable(k.value(highest(dtype), dtype))
        within = k.variable(count)
        with k.forever():
            k.leave_if((within.value <= wanted + (wanted >> 2)) | (low.value >= high.value))
            middle = (low.value >> 1) + (high.value >> 1) + (low.value & high.value & 1)
            tally = k.variable(k.value(0, U32, group.lanes))
            with k.loop(0, count // group.lanes * group.lanes, group.lanes) as first:
                keys = self.keys.load(k, line, Span(first, group.lanes), 0)
                tally.value += (keys <= middle).cast(U32)
            # It leaves out a last partial vector, which can only raise the limit.
            found = tally.value.cast(k.index_type).reduce_lanes("add")
            is_enough = found >= wanted
            within.value = where(is_enough, found, within.value)
            low.value = where(is_enough, low.value, middle + 1)
            high.value = where(is_enough, middle, high.value)
            limit.value = where(is_enough, middle, limit.value)
        return limit.value


@dataclass(frozen=True)
class _MergeSort(_Sort):
    runs: Access

    def emit(self, group: WorkGroup, item: Value) -> None:
        if group.size > 1:
            self._sort_by_merging(group, item)
            return
        with group.k.when(group.k.value(group.k.size(self.target.shape[1])) <= _MOST_INSERTED):
            self._sort_by_inserting(group.k, item)
        with group.k.otherwise():
            self._sort_by_merging(group, item)

    def _sort_by_merging(self, group: WorkGroup, item: Value) -> None:
        k = group.k
        count, wanted = k.size(self.keys.shape[1]), k.size(self.target.shape[1])
        with group.distribute(count) as number:
            self.runs.store(k, (item, 0, number), number.cast(I64))
        group.barrier()
        run, side = k.variable(1), k.variable(0)
        with k.forever():
            k.leave_if(run.value >= count)
            merged = (run.value * 2).minimum(wanted)
            pairs = (run.value * 2 + count - 1) // (run.value * 2)
            stretch = merged if group.size == 1 else _STRETCH
            stretches = 1 if group.size == 1 else (merged + (_STRETCH - 1)) // _STRETCH
            with group.distribute(pairs * stretches) as task:
                pair, part = unravel(task, (pairs, stretches))
                left = run.value * 2 * pair
                self._merge(k, item, side.value, left, run.value, k.value(part * stretch), stretch)
            group.barrier()
            run.value *= 2
            side.value ^= 1
        with group.distribute(wanted) as number:
            self.target.store(k, (item, number), self.runs.load(k, item, side.value, number))

    def _merge(
        self,
        k: KernelBuilder,
        line: Value,
        side: Value,
        left: Value,
        run: Value,
        done: Value,
        most: Int,
    ) -> None:
        """The merged pair's elements from `done` on."""
        count, wanted = k.size(self.keys.shape[1]), k.size(self.target.shape[1])
        right, longest = left + run, run.minimum(wanted)
        lefts, rights = ((count - start).maximum(0).minimum(longest) for start in (left, right))

        def heads(from_left: Value, from_right: Value) -> tuple[Value, Value]:
            # A run that is used up gives the left one's first, which is sure to be valid.
            a = self.runs.load(k, line, side, where(from_left < lefts, left + from_left, left))
            b = self.runs.load(k, line, side, where(from_right < rights, right + from_right, left))
            return a, b

        taken, high = k.variable((done - rights).maximum(0)), k.variable(done.minimum(lefts))
        with k.forever():
            k.leave_if(taken.value >= high.value)
            middle = (taken.value + high.value) >> 1
            overtaken = self._overtakes(k, line, *heads(middle, done - 1 - middle))
            high.value = where(overtaken, middle, high.value)
            taken.value = where(overtaken, taken.value, middle + 1)
        with k.loop(done, (done + most).minimum(lefts + rights).minimum(wanted)) as number:
            a, b = heads(taken.value, number - taken.value)
            has_right = number - taken.value < rights
            from_right = (taken.value >= lefts) | (has_right & self._overtakes(k, line, a, b))
            self.runs.store(k, (line, side ^ 1, left + number), where(from_right, b, a))
            taken.value = where(from_right, taken.value, taken.value + 1)
