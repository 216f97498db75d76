"""Fused maps and reductions: elementwise chains, copies, gathers, pools, softmaxes and norms.

    a work-group    [ team | team | team | team ]     one row for each team
    a row           [ 0 1 2 3 0 1 2 3 0 1 2 3 ... ]   its vectors dealt out to the members

Neighbouring work-items always read neighbouring memory: they are one team if a row lies in one
piece, and the same member of neighbouring teams if it does not. A softmax or norm whose row fits
the team's registers reads it once.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property

from mortise.compiler.dtypes import working_type
from mortise.compiler.ir.scalar import Expr
from mortise.compiler.ir.tensor import identity_of
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.conversions import from_storage, storage_type, to_storage
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.kernel.summation import Totals, kahan_add, pair_quotient, pair_sum
from mortise.compiler.routines.work_group import unravel
from mortise.compiler.schedule.loops import LoopNest
from mortise.compiler.schedule.steps import Reduction
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.symbolic import Index, Size, ceil_div, product
from mortise.providers.opencl.kernels import group
from mortise.providers.opencl.kernels.configs import TeamConfig
from mortise.providers.opencl.kernels.group import LANES, OpenCLKernel, WorkGroupBuilder
from mortise.providers.opencl.kernels.teams import Merge, Parts, Teams

_WORTH_VECTORS = 1 << 12
"""With fewer elements, more work-items are worth more than wider loads."""
_MOST_KEPT = 2
"""Rows that one pass may leave in registers for the next."""
_BLOCK = 16
"""Terms that a member adds between two carries. Loads bound these sums, so carries cost little."""

_STRETCH = 4
"""The steps of each member in a work-group that has only a stretch of a row."""


def has_strided_rows(nest: LoopNest) -> bool:
    """Whether it is neighbouring rows, and not a row's own elements, that lie side by side."""
    reads = [
        r for r in group.reads_of(*(x.body for x in nest.reductions)) if r.indices & set(nest.inner)
    ]
    if not reads or not nest.outer:
        return False
    along_row = min(group.step_along(reads[0], index) for index in nest.inner)
    return group.step_along(reads[0], nest.outer[-1]) < along_row


def passes_of(nest: LoopNest) -> int:
    return len(nest.reductions) + (not nest.target.indices.isdisjoint(nest.inner))


@dataclass(frozen=True)
class GridLoops(OpenCLKernel):
    nest: LoopNest
    config: TeamConfig
    is_atomic: bool = False
    """Whether a team takes only a stretch of its row, and raises the target to its maximum."""

    @cached_property
    def strided(self) -> bool:
        return has_strided_rows(self.nest)

    @cached_property
    def along(self) -> Index | None:
        """The index whose steps a work-item takes a vector at a time, if any."""
        nest = self.nest
        indices = nest.outer if self.strided or not nest.inner else nest.inner
        if not indices or estimate(self.steps(nest.outer + nest.inner, None)) < _WORTH_VECTORS:
            return None
        if indices is nest.outer and (self.config.held > 1 or self.is_atomic):
            return None
        return indices[-1] if group.has_vectors(group.reads_of(*nest.exprs), indices[-1]) else None

    @staticmethod
    def steps(indices: Sequence[Index], along: Index | None) -> Size:
        return product(i.extent // LANES if i is along else i.extent for i in indices)

    @property
    def team_count(self) -> int:
        return self.config.group // self.config.team

    @property
    def grid(self) -> Sequence[Size]:
        rows, steps = (self.steps(x, self.along) for x in (self.nest.outer, self.nest.inner))
        stretches = ceil_div(steps, _STRETCH * self.config.team) if self.is_atomic else 1
        return stretches, ceil_div(rows, self.team_count)

    @property
    def group_cost(self) -> Size:
        nest = self.nest
        each = group.cost_of(nest.target, nest.body, *(each.body for each in nest.reductions))
        lanes = LANES if self.along in nest.outer else 1
        length = (
            _STRETCH * LANES * self.config.team if self.is_atomic else self.steps(nest.inner, None)
        )
        return self.team_count * lanes * each * length

    def at(self, emitter: Emitter, indices: Sequence[Index], steps: Sequence[Int]) -> Emitter:
        for index, step in zip(indices, steps, strict=True):
            if index is self.along:
                emitter = emitter.vector(index, step * LANES, LANES)
            else:
                emitter = emitter.at({index: step})
        return emitter

    def locate(self, emitter: Emitter, indices: Sequence[Index], number: Int) -> Emitter:
        """The emitter for the n-th step through the indices."""
        radices = [emitter.k.size(self.steps([index], self.along)) for index in indices]
        return self.at(emitter, indices, unravel(number, radices))

    def emit(self, k: WorkGroupBuilder) -> None:
        nest, teams = self.nest, Teams(k, self.config.team, interleaved=self.strided)
        stretch, block = k.group_position(self.grid)
        row = block * self.team_count + teams.number
        rows = k.size(self.steps(nest.outer, self.along))
        if self.config.team == 1:
            with k.below(row, rows):
                passes = _TeamPasses(k, self, teams, stretch, None)
                passes.emit(self.locate(Emitter(k), nest.outer, row))
        else:  # A team without a row still has to reach the barriers, so it repeats the last.
            last = self.locate(Emitter(k), nest.outer, k.min(row, rows - 1))
            _TeamPasses(k, self, teams, stretch, k.value(row) < rows).emit(last)


class _TeamPasses:
    """One member's work on its row: each reduction in turn, then the stores."""

    def __init__(
        self,
        k: WorkGroupBuilder,
        loops: GridLoops,
        teams: Teams,
        stretch: Int,
        has_row: Value | None,
    ) -> None:
        self.k, self.loops, self.nest = k, loops, loops.nest
        self.teams, self.member, self.stretch, self.has_row = teams, teams.member, stretch, has_row
        self.size = loops.config.team
        self.lanes = LANES if loops.along in self.nest.inner else 1
        self.steps = loops.steps(self.nest.inner, loops.along)
        self.rounds = 0
        """If not 0, the member's steps are unrolled, and can leave values in registers."""
        if loops.config.held > 1:
            needed = ceil_div(self.steps, self.size)
            self.rounds = needed if isinstance(needed, int) else -(-loops.config.held // self.lanes)
        self.kept: dict[Expr, Memory] = {}

    def emit(self, row: Emitter) -> None:
        k, nest = self.k, self.nest
        for number, reduction in enumerate(nest.reductions):
            parts = nest.reused_parts(number, lambda _: True) if self.rounds else ()
            new = [part for part in parts if part not in self.kept][:_MOST_KEPT]
            count = self.rounds * self.lanes
            keep = {x: k.private(storage_type(working_type(x.dtype)), count) for x in new}
            row = row.given(number, self._reduce(row, reduction, keep))
            self.kept.update(keep)
        with ExitStack() as blocks:
            if self.has_row is not None:
                blocks.enter_context(k.when(self.has_row))
            if nest.target.indices.isdisjoint(nest.inner):
                blocks.enter_context(k.below(self.member, 1, needed=self.size > 1))
            else:
                row.hoist(nest.body, nest.inner)
                row, _ = blocks.enter_context(self._sweep(row))
            if self.loops.is_atomic:
                target = k.buffer(nest.target.slot, nest.target.dtype)
                k.do("atomic_max", target.at(row.size(nest.target.offset)), row.value(nest.body))
            else:
                row.assign(nest.target, nest.body)

    def _reduce(self, row: Emitter, reduction: Reduction, keep: dict[Expr, Memory]) -> Value:
        k, (combine, body, divisor) = self.k, reduction
        dtype = working_type(body.dtype)
        lanes = row.lanes if row.along in body.indices else self.lanes
        start = k.value(identity_of(combine, dtype), dtype, lanes)
        total = k.variable(start)
        # Not every device has float64, so a mean is summed as a pair of float32.
        residual = k.variable(start) if divisor != 1 else None
        terms = self.rounds or ceil_div(self.steps, self.size)
        totals = Totals(k, [total], terms if combine == "add" and not residual else 0, _BLOCK)
        row.hoist(body, self.nest.inner)
        with self._sweep(row) as (at, turn):
            if residual:
                term = residual.value + at.value(body)
                total.value, residual.value = kahan_add(total.value, term)
            else:
                total.value = total.value.call(combine, at.value(body))
                totals.count()
            for part, memory in keep.items():
                bits = to_storage(at.value(part), working_type(part.dtype))
                memory.store(turn * self.lanes, bits.splat(self.lanes))
        totals.finish()
        if not residual:
            return self._combined((total.value,), lambda a, b: (a[0].call(combine, b[0]),))[0]
        high, low = self._combined((total.value, residual.value), pair_sum)
        return pair_quotient((high, low), k.value(k.size(divisor)))

    def _combined(self, own: Parts, merge: Merge) -> Parts:
        """The result of the whole row, from this member's."""
        while self.lanes > 1 and (half := own[0].lanes // 2):
            sides = range(half), range(half, 2 * half)
            own = merge(*(tuple(part.shuffle(side) for part in own) for side in sides))
        return self.teams.combine(own, merge)

    @contextmanager
    def _sweep(self, row: Emitter) -> Iterator[tuple[Emitter, Int]]:
        """The member's steps through the inner indices, each with its number if they are held."""
        k, loops, inner = self.k, self.loops, self.nest.inner
        if self.rounds:
            with k.unrolled(self.rounds) as turn:
                step = self.member + turn * self.size
                ragged = self.steps != self.rounds * self.size
                with k.below(step, k.size(self.steps), needed=ragged):
                    at = loops.locate(row, inner, step)
                    for part, memory in self.kept.items():
                        lanes = self.lanes if loops.along in part.indices else 1
                        bits = memory.load(turn * self.lanes, lanes)
                        at.known[part] = from_storage(bits, working_type(part.dtype))
                    yield at, turn
        elif self.size > 1 or loops.is_atomic:
            first, end = self.stretch * (_STRETCH * self.size), k.size(self.steps)
            end = k.min(first + _STRETCH * self.size, end) if loops.is_atomic else end
            with k.loop(first + self.member, end, self.size) as step:
                yield loops.locate(row, inner, step), 0
        else:  # Nested loops spare the divisions.
            with ExitStack() as nested:
                counts = [k.size(loops.steps([index], loops.along)) for index in inner]
                steps = [nested.enter_context(k.loop(0, count)) for count in counts]
                yield loops.at(row, inner, steps), 0
