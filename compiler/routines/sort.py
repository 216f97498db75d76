"""A stable merge sort that carries only as many of each run's smallest as are wanted.

for runs of 1, 2, 4, ... elements, from one side of the work space to the other
    for each stretch of each merged pair, shared by the group
        find by bisection how many of the elements before it came from the left run
        merge from there

A single thread that wants only a few keeps them sorted instead, and inserts what beats the last.
"""

from dataclasses import dataclass
from functools import partial

from mortise.compiler.dtypes import I64
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.procedures import Sort
from mortise.compiler.kernel.builder import Int, KernelBuilder, Value
from mortise.compiler.routines.planner import Routine, RoutinePlanner, temporary
from mortise.compiler.routines.work_group import Access, WorkGroup, unravel
from mortise.compiler.schedule.steps import Step

_STRETCH = 16
"""What a member merges after one bisection. Longer stretches leave more members idle."""
_MOST_INSERTED = 128
"""Input in the worst order costs this many moves for each element."""


def plan_sort(planner: RoutinePlanner, step: Step, form: Sort) -> None:
    keys = planner.stored(step.operands[0])
    lines, count, _ = step.operands[0].output.shape
    runs = temporary((lines, 2, count), I64)

    routine = partial(_MergeSort, items=lines, item_cost=100 * count)
    planner.launch(step, lambda of: routine(of(keys), of(runs), of(step.output)))


@dataclass(frozen=True)
class _MergeSort(Routine):
    keys: Access
    runs: Access
    target: Access

    def emit(self, group: WorkGroup, item: Value) -> None:
        if group.size > 1:
            self._sort_by_merging(group, item)
            return
        with group.k.when(group.k.value(group.k.size(self.target.shape[1])) <= _MOST_INSERTED):
            self._sort_by_inserting(group.k, item)
        with group.k.otherwise():
            self._sort_by_merging(group, item)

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
