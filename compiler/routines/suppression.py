"""Greedy choice of boxes, without sorting: most candidates fall before their turn comes.

while there is a candidate, and room for one
    take the best
    in one pass over the others: drop those that it overlaps, and find the next best
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mortise.compiler.dtypes import I64, lowest
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.procedures import Suppression
from mortise.compiler.kernel.builder import Value
from mortise.compiler.routines.machine import Machine, origins_of, temporary
from mortise.compiler.routines.team import Access, Span, Team
from mortise.compiler.schedule.layout import Binding
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.formula import Size, ceil_div

_DROPPED = lowest(I64)
_LOW_HALF = 0xFFFFFFFF
"""A standing is a rank above a box's inverted number, so that one comparison settles ties."""


def plan_suppression(machine: Machine, step: Step, form: Suppression) -> None:
    edges, ranks, is_candidate, threshold = step.operands
    stored_edges = machine.copy(edges)
    standings = temporary(ranks.output.shape, I64)
    bests = temporary((*step.output.shape[:2], machine.team_size), I64)

    def describe(bind: Binding) -> _Suppression:
        places = stored_edges, ranks, is_candidate, threshold, standings, bests, step.output
        return _Suppression(machine.lanes, *(Access.of(bind, x) for x in places))

    machine.launch(describe, origins_of(step))


@dataclass(frozen=True)
class _Suppression:
    lanes: int
    edges: Access
    ranks: Access
    is_candidate: Access
    threshold: Access
    standings: Access
    bests: Access
    target: Access

    cooperative = True

    @property
    def items(self) -> Size:
        return self.target.shape[0] * self.target.shape[1]

    @property
    def item_cost(self) -> Size:
        return 10 * self.target.shape[2] * ceil_div(self.ranks.shape[2], self.lanes)

    def emit(self, team: Team, item: Value) -> None:
        k = team.k
        classes, room = k.size(self.target.shape[1]), k.size(self.target.shape[2])
        image = item // classes
        line = image, item - image * classes

        def entered(span: Span) -> Value:
            number = k.lane_numbers(span.lanes, I64) + k.value(span.first).cast(I64)
            standing = self.ranks.load(k, *line, span).cast(I64) << 32 | (~number & _LOW_HALF)
            return where(self.is_candidate.load(k, *line, span), standing, _DROPPED)

        best, taken = k.variable(self._revise(team, line, entered)), k.variable(0)
        with k.forever():
            k.leave_if(best.value.equals(_DROPPED) | (taken.value >= room))
            number = ~best.value & _LOW_HALF
            with team.share(1):
                self.target.store(k, (*line, taken.value), number)
            taken.value += 1
            chosen = [self.edges.load(k, image, n, number.cast(k.index_type)) for n in range(4)]

            def remaining(span: Span) -> Value:
                others = [self.edges.load(k, image, n, span) for n in range(4)]
                standing = self.standings.load(k, *line, span)
                overlaps = _overlap(chosen, others) > self.threshold.load(k)
                return where(overlaps | standing.equals(best.value), _DROPPED, standing)

            best.value = self._revise(team, line, remaining)
        with team.share(room - taken.value) as unused:
            self.target.store(k, (*line, taken.value + unused), -1)

    def _revise(
        self, team: Team, line: tuple[Value, Value], standing_of: Callable[[Span], Value]
    ) -> Value:
        """Store every box's standing, and give the best."""
        k = team.k
        own = k.variable(k.value(_DROPPED, I64, team.lanes))
        with team.share_spans(1, k.size(self.ranks.shape[2])) as (_, span):
            standing = standing_of(span)
            self.standings.store(k, (*line, span), standing)
            counted = standing if span.mask is None else where(span.mask, standing, _DROPPED)
            own.value = own.value.maximum(counted)
        self.bests.store(k, (*line, team.member), own.value.across("maximum"))
        team.barrier()
        best = k.variable(k.value(_DROPPED, I64))
        with k.loop(0, team.size) as member:
            best.value = best.value.maximum(self.bests.load(k, *line, member))
        team.barrier()
        return best.value


def _overlap(a: Sequence[Value], b: Sequence[Value]) -> Value:
    """Intersection over union. For two empty boxes it is NaN, which is above no threshold."""
    sides = [(a[n + 2].minimum(b[n + 2]) - a[n].maximum(b[n])).maximum(0) for n in range(2)]
    shared = sides[0] * sides[1]
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)]
    return shared / (areas[0] + areas[1] - shared)
