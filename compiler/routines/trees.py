"""Walks decision trees without branches. A block of rows shares each group while it is cached."""

from dataclasses import dataclass
from functools import partial, reduce
from typing import cast

from mortise.compiler.ir.procedures import TreeSums
from mortise.compiler.kernel.builder import Int, KernelBuilder, Value
from mortise.compiler.routines.planner import Routine, RoutinePlanner
from mortise.compiler.routines.work_group import Access, WorkGroup
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.symbolic import ceil_div, minimum

_ROWS_PER_THREAD = 64
_FEWEST_WALKS = 8
"""A smaller group of trees takes several rows at once."""
_LEVELS_PER_TEST = 2
"""A walk that has reached its leaf stays there, so it does no harm to go on."""
_CYCLES_PER_TREE = 20


def plan_tree_sums(planner: RoutinePlanner, step: Step, form: TreeSums) -> None:
    x, trees, links, thresholds, leaves = map(planner.stored, step.operands)
    rows, (groups, members, _) = step.output.shape[0], step.operands[1].output.shape
    block = _ROWS_PER_THREAD if planner.group_size == 1 else 1
    cost = minimum(rows, block) * groups * members * _CYCLES_PER_TREE
    routine = partial(_Walk, items=ceil_div(rows, block), item_cost=cost, cooperative=False)
    planner.launch(
        step,
        lambda of: routine(
            of(x), of(trees), of(links), of(thresholds), of(leaves), of(step.output), block
        ),
    )


@dataclass(frozen=True)
class _Walk(Routine):
    rows: Access
    trees: Access
    links: Access
    thresholds: Access
    leaves: Access
    target: Access
    block: int

    def emit(self, group: WorkGroup, item: Value) -> None:
        k, first = group.k, item * self.block
        end = k.min(first + self.block, k.size(self.target.shape[0]))
        with k.loop(first, end) as row, k.loop(0, k.size(self.target.shape[1])) as column:
            self.target.store(k, (row, column), 0)
        members = cast(int, self.trees.shape[1])
        together = min(max(_FEWEST_WALKS // members, 1), self.block)
        with k.loop(0, k.size(self.trees.shape[0])) as trees, k.loop(first, end, together) as row:
            rows = [k.min(row + n, end - 1) if n else row for n in range(together)]
            found = self._leaves(k, trees, [(at, n) for at in rows for n in range(members)])
            for n in range(together):
                with k.when(row + n < end), k.loop(0, k.size(self.leaves.shape[1])) as offset:
                    self._add(k, row + n, trees, found[n * members : (n + 1) * members], offset)

    def _leaves(self, k: KernelBuilder, trees: Value, pairs: list[tuple[Int, int]]) -> list[Value]:
        """For each pair of a row and a member of the group."""
        branches = k.size(self.links.shape[0] - self.leaves.shape[0])
        walks = [(row, k.variable(_index(k, self.trees, trees, n, 0))) for row, n in pairs]
        with k.forever():
            for row, walk in walks * _LEVELS_PER_TEST:
                node = walk.value
                value = self.rows.load(k, row, _index(k, self.links, node, 0))
                side = ~(value <= self.thresholds.load(k, node))
                walk.value = _index(k, self.links, node, side.cast(k.index_type) + 1)
            k.leave_if(reduce(Value.minimum, (walk.value for _, walk in walks)) >= branches)
        return [walk.value - branches for _, walk in walks]

    def _add(
        self, k: KernelBuilder, row: Value, trees: Value, leaves: list[Value], offset: Value
    ) -> None:
        values = [self.leaves.load(k, leaf, offset) for leaf in leaves]
        if self.leaves.shape[1] == self.target.shape[1]:
            total = reduce(Value.__add__, values, self.target.load(k, row, offset))
            self.target.store(k, (row, offset), total)
            return
        for number, value in enumerate(values):
            at = row, _index(k, self.trees, trees, number, 1) + offset
            self.target.store(k, at, self.target.load(k, *at) + value)


def _index(k: KernelBuilder, table: Access, *at: Int) -> Value:
    return table.load(k, *at).cast(k.index_type)
