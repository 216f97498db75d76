"""Greedy choice of boxes. A single thread sorts the candidates, and compares each in turn with
those that it has chosen, until it has enough. A work-group does without sorting:

each member gathers the candidates of its stretch of boxes at the start of that stretch
while there is a candidate, and room for one
    take the best
    in one pass over the others: drop those that it overlaps, and find the next best
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from mortise.compiler.dtypes import BOOL, F32, I32, I64, lowest
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.procedures import Suppression
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.kernel.builder import Int, Value, Variable
from mortise.compiler.routines.planner import Routine, RoutinePlanner, temporary
from mortise.compiler.routines.radix import RadixSort
from mortise.compiler.routines.work_group import Access, WorkGroup, unravel
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.symbolic import ceil_div

_DROPPED = lowest(I64)
_LOW_HALF = 0xFFFFFFFF
"""A standing is a rank above a box's inverted number, so that one comparison settles ties."""


def plan_suppression(planner: RoutinePlanner, step: Step, form: Suppression) -> None:
    images, classes, boxes = step.operands[1].output.shape
    if planner.group_size == 1:
        lines = images * classes
        chosen, spaces = (
            temporary((lines, 4, step.output.shape[2]), F32),
            RadixSort.temporaries(lines, boxes, I32),
        )
        given: list[Step | Tensor] = [*step.operands, step.output, chosen]
        in_turn = partial(_ChoiceInTurn, items=lines, item_cost=10 * boxes)
        planner.launch(step, lambda of: in_turn(RadixSort(*map(of, spaces)), *map(of, given)))
        return
    gathered = temporary((images, classes, 4, boxes), F32)
    standings = temporary((images, classes, boxes), I64)
    bests = temporary((images, classes, planner.group_size), I64)

    places: list[Step | Tensor] = [*step.operands, gathered, standings, bests, step.output]
    cost = (step.output.shape[2] + 10) * ceil_div(boxes, planner.lanes)
    routine = partial(_GreedyChoice, items=images * classes, item_cost=cost)
    planner.launch(step, lambda of: routine(*map(of, places)))


@dataclass(frozen=True)
class _ChoiceInTurn(Routine):
    radix: RadixSort
    edges: Access
    ranks: Access
    is_candidate: Access
    threshold: Access
    target: Access
    chosen: Access
    """The edges of the boxes that have been chosen."""

    def emit(self, group: WorkGroup, item: Value) -> None:
        k, (images, classes, room) = group.k, map(group.k.size, self.target.shape)
        line, boxes = unravel(item, (images, classes)), k.size(self.ranks.shape[2])
        count, taken, threshold = k.variable(0), k.variable(0), self.threshold.load(k)
        with group.distribute_spans(1, boxes) as (_, span):
            with k.when(self.is_candidate.load(k, *line, span).reduce_lanes("or")):
                with k.loop(span.first, k.min(span.first + span.lanes, boxes)) as box:
                    key, keep = (
                        ~self.ranks.load(k, *line, box),
                        self.is_candidate.load(k, *line, box),
                    )
                    self.radix.append(k, item, count, key, box, keep)
        box_at = self.radix.sort(k, item, count.value)
        with k.loop(0, count.value) as rank:
            k.leave_if(taken.value >= room)
            box, falls = box_at(rank), k.variable(k.value(False, BOOL))
            edges = [self.edges.load(k, line[0], side, box) for side in range(4)]
            with k.loop(0, taken.value, group.lanes) as done:
                span = group.span(0, taken.value - done).moved(done)
                others = [self.chosen.load(k, item, side, span) for side in range(4)]
                overlaps = _overlap(others, edges) > threshold
                falls.value = (
                    overlaps if span.mask is None else overlaps & span.mask
                ).reduce_lanes("or")
                k.leave_if(falls.value)
            with k.when(~falls.value):
                self.target.store(k, (*line, taken.value), box)
                for side, edge in enumerate(edges):
                    self.chosen.store(k, (item, side, taken.value), edge)
                taken.value += 1
        with k.loop(taken.value, room) as unused:
            self.target.store(k, (*line, unused), -1)


@dataclass(frozen=True)
class _GreedyChoice(Routine):
    edges: Access
    ranks: Access
    is_candidate: Access
    threshold: Access
    gathered: Access
    standings: Access
    bests: Access
    target: Access

    def emit(self, group: WorkGroup, item: Value) -> None:
        k = group.k
        images, classes, room = map(k.size, self.target.shape)
        line = unravel(item, (images, classes))
        stretch = k.size(ceil_div(self.ranks.shape[2], group.size))
        first = group.local_id * stretch
        own = k.variable(k.value(_DROPPED, I64))
        count = self._gather(group, line, first, stretch, own)
        best, taken = k.variable(self._best(group, line, own.value)), k.variable(0)
        with k.forever():
            k.leave_if(best.value.equals(_DROPPED) | (taken.value >= room))
            with group.distribute(1):
                self.target.store(k, (*line, taken.value), ~best.value & _LOW_HALF)
            taken.value += 1
            best.value = self._best(group, line, self._drop(group, line, first, count, best.value))
        with group.distribute(room - taken.value) as unused:
            self.target.store(k, (*line, taken.value + unused), -1)

    def _gather(
        self, group: WorkGroup, line: list[Int], first: Int, most: Int, best: Variable
    ) -> Value:
        """Gives the number of the member's candidates."""
        k = group.k
        end, count = k.min(first + most, k.size(self.ranks.shape[2])), k.variable(0)
        with k.loop(first, end, group.lanes) as start:
            flags = self.is_candidate.load(k, *line, group.span(0, end - start).moved(start))
            with k.when(flags.reduce_lanes("or")):
                with k.loop(start, k.min(start + group.lanes, end)) as box:
                    with k.when(self.is_candidate.load(k, *line, box)):
                        rank = self.ranks.load(k, *line, box).cast(I64)
                        standing = rank << 32 | (~box.cast(I64) & _LOW_HALF)
                        best.value = best.value.maximum(standing)
                        place = count.value + first
                        self.standings.store(k, (*line, place), standing)
                        for side in range(4):
                            edge = self.edges.load(k, line[0], side, box)
                            self.gathered.store(k, (*line, side, place), edge)
                        count.value += 1
        return count.value

    def _drop(
        self, group: WorkGroup, line: list[Int], first: Int, count: Value, chosen: Value
    ) -> Value:
        """Gives the best standing that the member has left."""
        k = group.k
        box = (~chosen & _LOW_HALF).cast(k.index_type)
        edges = [self.edges.load(k, line[0], side, box) for side in range(4)]
        threshold, best = self.threshold.load(k), k.variable(k.value(_DROPPED, I64, group.lanes))
        with k.loop(0, count, group.lanes) as done:
            span = group.span(0, count - done).moved(done + first)
            others = [self.gathered.load(k, *line, side, span) for side in range(4)]
            standing = self.standings.load(k, *line, span)
            falls = (_overlap(edges, others) > threshold) | standing.equals(chosen)
            standing = where(falls if span.mask is None else falls | ~span.mask, _DROPPED, standing)
            self.standings.store(k, (*line, span), standing)
            best.value = best.value.maximum(standing)
        return best.value.reduce_lanes("maximum")

    def _best(self, group: WorkGroup, line: list[Int], own: Value) -> Value:
        k = group.k
        self.bests.store(k, (*line, group.local_id), own)
        group.barrier()
        best = k.variable(own)
        with k.loop(0, group.size) as local_id:
            best.value = best.value.maximum(self.bests.load(k, *line, local_id))
        group.barrier()
        return best.value


def _overlap(a: Sequence[Value], b: Sequence[Value]) -> Value:
    """Intersection over union. For two empty boxes it is NaN, which is above no threshold."""
    sides = [(a[n + 2].minimum(b[n + 2]) - a[n].maximum(b[n])).maximum(0) for n in range(2)]
    shared = sides[0] * sides[1]
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)]
    return shared / (areas[0] + areas[1] - shared)
