"""Takes blocks of rows down decision trees, without branching on the data. There are two ways.

A *walk* takes one row down a group of trees side by side, which hides the latency of each step.
It serves large trees, blocks of a few rows, and devices, where each work-item has one row.

A *sweep* passes over all of a tree's branches in order, with a row in each lane, and moves on the
rows that stand at each. It makes many more tests, but each takes a few vector instructions and no
gather, so it is the faster way for small trees.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, cast

from mortise.compiler.dtypes import I32
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.procedures import TreeEnsemble
from mortise.compiler.ir.tensor import Tensor, identity_of
from mortise.compiler.kernel.builder import Int, KernelBuilder, Value
from mortise.compiler.routines.planner import Routine, RoutinePlanner, temporary
from mortise.compiler.routines.work_group import Access, Span, WorkGroup
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.symbolic import ceil_div, minimum

_BLOCK = 64
"""The rows that share a tree while it is in the cache."""
_FEWEST_WALKS = 8
"""A smaller group of trees takes several rows at once."""
_LEVELS_PER_TEST = 2
"""A walk that has reached its leaf stays there, so it does no harm to go on."""
_VECTORS_PER_SWEEP = 4
"""They share the loads of a branch, and fit the registers of every CPU."""
_WALK_CYCLES = 3
"""For one row, per level of a balanced tree of the same size. Real trees are deeper than that."""
_SWEEP_CYCLES = 1.25
"""For one branch and a vector of rows."""
_GATHER_CYCLES = 2


def plan_trees(planner: RoutinePlanner, step: Step, form: TreeEnsemble) -> None:
    x, tables = step.operands[0], list(map(planner.stored, step.operands[1:]))
    (rows, targets), dtype = step.output.shape, step.output.dtype
    groups, members, _ = cast(tuple[int, ...], step.operands[1].output.shape)
    block = _BLOCK if planner.lanes > 1 else 1
    blocks, trees = ceil_div(rows, block), groups * members
    levels = trees * (form.branches // trees + 1).bit_length()
    vectors = block / planner.lanes * dtype.itemsize / I32.itemsize
    sweep = int(form.branches * vectors * _SWEEP_CYCLES) + trees * block * _GATHER_CYCLES
    walk = levels * _WALK_CYCLES
    may_sweep = block > 1 and sweep < walk * block
    columns = temporary((blocks, x.output.shape[1] * block), dtype)
    totals = temporary((blocks, targets, block), dtype)

    def describe(of: Callable[[Step | Tensor], Access]) -> _Trees:
        return _Trees(
            rows=of(x),
            forest=_Forest(*map(of, tables)),
            target=of(step.output),
            columns=of(columns),
            totals=of(totals) if may_sweep else None,
            combine=form.combine,
            block=block,
            most_walked=sweep // walk,
            items=blocks,
            item_cost=minimum(rows * walk, sweep if may_sweep else walk * block),
            cooperative=False,
        )

    planner.launch(step, describe)


class _Forest(NamedTuple):
    trees: Access
    links: Access
    thresholds: Access
    leaves: Access

    @property
    def members(self) -> int:
        return cast(int, self.trees.shape[1])

    @property
    def branches(self) -> int:
        return cast(int, self.links.shape[0] - self.leaves.shape[0])


@dataclass(frozen=True, kw_only=True)
class _Trees(Routine):
    rows: Access
    forest: _Forest
    target: Access
    columns: Access
    """Each block's copy of its rows: one after another for walks, and transposed for sweeps."""
    totals: Access | None
    """Each block's transposed result, unless the trees are never swept."""
    combine: str
    block: int
    most_walked: int
    """A block with more rows is swept."""

    def emit(self, group: WorkGroup, item: Value) -> None:
        k = group.k
        count = (k.size(self.target.shape[0]) - item * self.block).minimum(self.block)
        if self.totals is None:
            self._walk_block(group, item, count)
            return
        with k.when(count <= self.most_walked):
            self._walk_block(group, item, count)
        with k.otherwise():
            self._sweep_block(group, item, count, self.totals)

    @property
    def _identity(self) -> float:
        return identity_of(self.combine, self.target.element.dtype)

    def _walk_block(self, group: WorkGroup, item: Value, count: Value) -> None:
        k, forest, first = group.k, self.forest, item * self.block
        width, members = k.size(self.rows.shape[1]), forest.members
        with group.distribute_spans(count, width) as (row, span):
            value = self.rows.load(k, first + row, span)
            self.columns.store(k, (item, span.moved(row * width)), value)
        with k.loop(0, count) as row, k.loop(0, k.size(self.target.shape[1])) as column:
            self.target.store(k, (first + row, column), self._identity)
        together = min(max(_FEWEST_WALKS // members, 1), self.block)
        with k.loop(0, k.size(forest.trees.shape[0])) as trees, k.loop(0, count, together) as row:
            starts = [(k.min(row + n, count - 1) if n else row) * width for n in range(together)]
            found = self._walk(k, item, trees, [(at, n) for at in starts for n in range(members)])
            for n in range(together):
                leaves = found[n * members : (n + 1) * members]
                with k.when(row + n < count), k.loop(0, k.size(forest.leaves.shape[1])) as offset:
                    self._add(k, first + row + n, trees, leaves, offset)

    def _walk(
        self, k: KernelBuilder, item: Value, trees: Value, pairs: list[tuple[Int, int]]
    ) -> list[Value]:
        """The leaf for each pair of a row's start in `columns` and a member of the group."""
        forest = self.forest
        walks = [(at, k.variable(_index(k, forest.trees, trees, n, 0))) for at, n in pairs]
        with k.forever():
            for start, walk in walks * _LEVELS_PER_TEST:
                node = walk.value
                value = self.columns.load(k, item, start + _index(k, forest.links, node, 0))
                side = ~(value <= forest.thresholds.load(k, node))
                walk.value = _index(k, forest.links, node, side.cast(k.index_type) + 1)
            k.leave_if(reduce(Value.minimum, (walk.value for _, walk in walks)) >= forest.branches)
        return [walk.value - forest.branches for _, walk in walks]

    def _add(
        self, k: KernelBuilder, row: Value, trees: Value, leaves: list[Value], offset: Value
    ) -> None:
        values = [self.forest.leaves.load(k, leaf, offset) for leaf in leaves]
        if self.forest.leaves.shape[1] == self.target.shape[1]:
            total = self.target.load(k, row, offset)
            for value in values:
                total = total.call(self.combine, value)
            self.target.store(k, (row, offset), total)
            return
        for number, value in enumerate(values):
            at = row, _index(k, self.forest.trees, trees, number, 1) + offset
            self.target.store(k, at, self.target.load(k, *at).call(self.combine, value))

    def _sweep_block(self, group: WorkGroup, item: Value, count: Value, totals: Access) -> None:
        k, lanes, forest, first = group.k, group.lanes, self.forest, item * _BLOCK
        targets, width = k.size(self.target.shape[1]), k.size(self.rows.shape[1])
        with k.loop(0, _BLOCK) as row, k.loop(0, width) as column:
            value = self.rows.load(k, first + row.minimum(count - 1), column)
            self.columns.store(k, (item, column * _BLOCK + row), value)
        with group.distribute_spans(targets, _BLOCK) as (target, span):
            totals.store(k, (item, target, span), self._identity)
        with (
            k.loop(0, k.size(forest.trees.shape[0])) as trees,
            k.loop(0, forest.members) as member,
            k.loop(0, count, lanes * _VECTORS_PER_SWEEP) as start,
        ):
            root, lowest, end = (_index(k, forest.trees, trees, member, n) for n in range(3))
            spans = [Span(start + n * lanes, lanes) for n in range(_VECTORS_PER_SWEEP)]
            found = self._sweep(k, item, root, end, spans)
            with k.loop(0, k.size(forest.leaves.shape[1])) as offset:
                for span, leaves in zip(spans, found, strict=True):
                    at, values = (
                        (item, lowest + offset, span),
                        forest.leaves.load(k, leaves, offset),
                    )
                    totals.store(k, at, totals.load(k, *at).call(self.combine, values))
        with k.loop(0, count) as row, k.loop(0, targets) as target:
            self.target.store(k, (first + row, target), totals.load(k, item, target, row))

    def _sweep(
        self, k: KernelBuilder, item: Value, root: Value, end: Value, spans: list[Span]
    ) -> list[Value]:
        """The leaves that these rows of the block reach in one tree."""
        forest = self.forest
        places = [k.variable(root.cast(I32).splat(span.lanes)) for span in spans]
        with k.loop(root, end) as node:
            column = _index(k, forest.links, node, 0) * _BLOCK
            threshold = forest.thresholds.load(k, node)
            left, right = (forest.links.load(k, node, side) for side in (1, 2))
            for span, place in zip(spans, places, strict=True):
                values = self.columns.load(k, item, span.moved(column))
                child = where(values <= threshold, left, right)
                place.value = where(place.value.equals(node.cast(I32)), child, place.value)
        return [(place.value - forest.branches).cast(k.index_type) for place in places]


def _index(k: KernelBuilder, table: Access, *at: Int) -> Value:
    return table.load(k, *at).cast(k.index_type)
