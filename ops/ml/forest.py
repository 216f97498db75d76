"""Turns the branches and leaves of a tree ensemble into the tables of `TreeEnsemble`.

Every kind of test becomes `value <= threshold`, which NaN fails. If NaN has to go the other way,
the test is made on the negated feature, with the children exchanged. A test for equality or for
membership becomes a binary search among such comparisons.
"""

import math
from typing import NamedTuple

import numpy as np

from mortise.compiler.dtypes import F32, F64, I32, I64, Array, DType
from mortise.compiler.errors import Unsupported
from mortise.compiler.ir.movement import narrow
from mortise.compiler.ir.procedures import TreeEnsemble, take
from mortise.compiler.ir.tensor import Tensor, from_weight, full, identity_of
from mortise.compiler.sizes import guards
from mortise.compiler.weights import Weight
from mortise.ops.ml.scores import require

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(7)
"""ONNX's numbers for the tests."""
_DEEPEST = 4096
_TREES_AT_ONCE = 8
"""Each step down a tree waits for the one before, so several trees are walked side by side."""


class Branches(NamedTuple):
    feature: Array
    mode: Array
    threshold: Array
    """In float64, which holds the thresholds of every type."""
    nan_is_true: Array
    children: Array
    """Where a row goes if the test holds, and if not. Leaves are numbered from -1 downwards."""
    members: Array = np.empty(0)
    """The sets of the tests for membership, each followed by NaN."""


class Scores(NamedTuple):
    """Each value that a leaf gives to a target."""

    leaf: Array
    target: Array
    weight: Array


class Forest(NamedTuple):
    trees: int
    targets: int
    combine: str
    branches: int
    features: int
    """How many the input needs."""
    columns: list[Weight]
    """The feature and the sign of each column that is tested, unless they are just the features."""
    tables: list[Weight]
    always_scored: Array
    """For each target, whether some tree gives it a value in all of its leaves."""

    def totals(self, rows: Tensor) -> Tensor:
        """In the type of the rows."""
        if guards.is_less(rows.shape[1], self.features):
            raise guards.invalid("the trees need {} features, not {}", self.features, rows.shape[1])
        shape, dtype = (rows.shape[0], self.targets), rows.dtype
        if rows.shape[0] == 0:
            return full(shape, 0, dtype)
        tested = narrow(rows, 1, 0, self.features)
        if self.columns:
            features, signs = map(from_weight, self.columns)
            tested = take(rows, features, 1) * signs.cast(dtype)
        trees, links, exact, values = self.tables
        thresholds = exact.derived(dtype, lambda: Weight(_rounded_down(exact.array(), dtype)))
        leaves = values.derived(dtype, lambda: Weight(values.array().astype(dtype, copy=False)))
        tables = map(from_weight, (trees, links, thresholds, leaves))
        operands = tested, *tables
        return Tensor(shape, dtype, TreeEnsemble(operands, self.combine, self.branches))


def build_forest(
    roots: Array, branches: Branches, scores: Scores, leaves: int, targets: int, combine: str
) -> Forest:
    require((branches.feature >= 0).all(), "a feature's number is negative")
    column, threshold, links, roots = _comparisons(branches, roots)
    order, roots, links, tree_of, is_shared = _in_order(roots, links, leaves)
    count = len(order)
    firsts, values, always_scored = _leaf_values(
        tree_of[count:], scores, len(roots), targets, combine, is_shared
    )
    # A last leaf that changes nothing fills up the last group of trees.
    own = count + np.arange(len(values))
    groups = math.ceil(len(roots) / _TREES_AT_ONCE)
    trees = np.tile([own[-1], 0, 0], (groups * math.ceil(len(roots) / groups), 1))
    ends = np.searchsorted(tree_of[:count], np.arange(len(roots)), "right")
    ends = np.full_like(ends, count) if is_shared else ends
    trees[: len(roots)] = np.stack([roots, firsts, ends], 1)
    used, column = np.unique(np.r_[column[order], 0 * own], return_inverse=True)
    tables = (
        trees.reshape(groups, -1, 3).astype(I32),
        np.column_stack([column, np.r_[links, np.stack([own, own], 1)]]).astype(I32),
        np.pad(threshold[order], (0, len(own))),
        values,
    )
    columns = [Weight(used // 2), Weight((1 - 2 * (used % 2)).astype(F32))]
    return Forest(
        trees=len(roots),
        targets=targets,
        combine=combine,
        branches=int((ends - roots).clip(0).sum()),
        features=int(used.max()) // 2 + 1,
        columns=[] if np.array_equal(used, 2 * np.arange(len(used))) else columns,
        tables=[*map(Weight, tables)],
        always_scored=always_scored,
    )


@np.errstate(over="ignore", under="ignore")
def _rounded_down(thresholds: Array, dtype: DType) -> Array:
    """No value of the type lies between a threshold and this, so every test keeps its result."""
    nearest = thresholds.astype(dtype)
    return np.where(nearest > thresholds, np.nextafter(nearest, dtype.type(-np.inf)), nearest)


@np.errstate(over="ignore", under="ignore")
def _below(thresholds: Array) -> Array:
    """The largest value that is less. NaN stands for none, since nothing is at most NaN."""
    return np.where(thresholds > -np.inf, np.nextafter(thresholds, -np.inf), np.nan)


def _sets(branches: Branches) -> tuple[Array, Array]:
    """The branch and the value of each distinct member, sorted. Equality has a set of one."""
    listed, single = (np.flatnonzero(np.isin(branches.mode, x)) for x in ([MEMBER], [EQ, NEQ]))
    is_end = np.isnan(branches.members)
    is_closed = is_end.sum() == len(listed) and is_end[-1:].all()
    require(is_closed, f"membership_values does not hold {len(listed)} sets that end in NaN")
    owner = np.r_[listed[np.cumsum(is_end)[~is_end]], single]
    pairs = np.stack([owner, np.r_[branches.members[~is_end], branches.threshold[single]] + 0.0], 1)
    owner, member = np.unique(pairs, axis=0).T
    return owner.astype(I64), member


def _comparisons(branches: Branches, roots: Array) -> tuple[Array, Array, Array, Array]:
    """Each comparison's column, threshold and children, and the roots among them.

    A column is twice the feature, plus 1 if it is negated. A branch becomes a sorted list of
    thresholds, and the stretches between them lead to its two children in turn.
    """
    feature, mode, threshold, nan_is_true, children, _ = branches
    require(not np.isnan(threshold[mode != MEMBER]).any(), "a threshold is NaN")
    is_order = mode < EQ
    # A test's opposite looks the other way, and is strict unless the test is.
    is_above = is_order & (np.isin(mode, (GTE, GT)) ^ nan_is_true)
    is_strict = np.isin(mode, (LT, GT)) ^ nan_is_true
    threshold = np.where(is_above, -threshold, threshold)
    threshold = np.where(is_strict, _below(threshold), threshold)
    swaps = np.where(is_order, nan_is_true, mode != NEQ)
    outcomes = np.where(swaps[:, None], children[:, ::-1], children)

    # NaN ends up above all thresholds, so one more at infinity gives it a stretch of its own.
    owner, member = _sets(branches)
    plain, catching = map(np.flatnonzero, (is_order, ~is_order & (mode != NEQ) & nan_is_true))
    empty = np.setdiff1d(np.flatnonzero(mode == MEMBER), owner)
    # Nothing lies between two thresholds at infinity, so they stand for an empty set.
    endless = np.r_[empty.repeat(2), catching]
    owner = np.r_[plain, owner.repeat(2), endless]
    pairs = np.stack([_below(member), member], 1).ravel()
    cuts = np.r_[threshold[plain], pairs, np.full(len(endless), np.inf)]
    order = np.argsort(owner, kind="stable")
    owner, cuts = owner[order], cuts[order]
    return (2 * feature + is_above)[owner], cuts, *_searches(owner, outcomes, roots)


def _searches(owner: Array, outcomes: Array, roots: Array) -> tuple[Array, Array]:
    """The children that make a binary search of each branch's thresholds, and the new roots."""
    bounds = np.searchsorted(owner, np.arange(len(outcomes) + 1))
    low, high = bounds[:-1], bounds[1:]

    def entry(node: Array) -> Array:
        node = node.copy()
        node[node >= 0] = ((bounds[:-1] + bounds[1:]) // 2)[node[node >= 0]]
        return node

    links, outcomes = np.empty((len(owner), 2), I64), entry(outcomes)
    while len(low):
        middle = (low + high) // 2
        branch = owner[middle, None]
        low, high = np.stack([low, middle + 1], 1), np.stack([middle, high], 1)
        found = outcomes[branch, (low - bounds[branch]) % 2]
        links[middle] = np.where(low < high, (low + high) // 2, found)
        low, high = low[low < high], high[low < high]
    return links, entry(roots)


def _in_order(roots: Array, links: Array, leaves: int) -> tuple[Array, Array, Array, Array, bool]:
    """Sorts the branches by tree, parents first, drops those out of reach, and adds the leaves.

    Gives the old numbers of the branches, the new roots and links, each node's tree (the last
    that reaches it, or -1), and whether trees share nodes.
    """
    count = len(links)
    roots, links = (np.where(x < 0, count + ~x, x) for x in (roots, links))
    tree, depth = np.full(count + leaves, -1), np.zeros(count + leaves, I64)
    np.maximum.at(tree, roots, np.arange(len(roots)))
    level = np.unique(roots)
    while (level := level[level < count]).size:
        if (reached := depth[level[0]] + 1) > _DEEPEST:
            raise Unsupported(f"a tree has a cycle, or more than {_DEEPEST} levels")
        np.maximum.at(tree, links[level].ravel(), tree[level].repeat(2))
        level = np.unique(links[level])
        depth[level] = reached
    # Exporters' depth-first order keeps a large tree's paths in fewer cache lines, so it stays.
    depth *= (links < np.arange(count)[:, None]).any()
    order = np.lexsort((depth[:count], tree[:count]))[np.count_nonzero(tree[:count] < 0) :]
    is_own = (tree[roots] == np.arange(len(roots))).all()
    is_shared = not (is_own and (tree[links[order]] == tree[order, None]).all())
    kept, number = np.r_[order, count + np.arange(leaves)], np.zeros_like(tree)
    number[kept] = np.arange(len(kept))
    return order, number[roots], number[links[order]], tree[kept], is_shared


def _leaf_values(
    tree_of: Array, scores: Scores, trees: int, targets: int, combine: str, is_shared: bool
) -> tuple[Array, Array, Array]:
    """Each tree's first target, the leaves' values from there on, and `always_scored`."""
    leaf, target, weight = scores
    require(0 <= target.min() <= target.max() < targets, "a leaf's target does not exist")
    require(np.diff(np.sort(leaf * targets + target)).all(), "a leaf has two values for a target")
    require(combine == "add" or np.isfinite(weight).all(), "it compares leaves that are not finite")
    leaf, target, weight = (x[tree_of[leaf] >= 0] for x in scores)
    tree, leaves = tree_of[leaf], np.bincount(tree_of[tree_of >= 0])
    firsts = np.full(trees, 0 if is_shared else targets)
    np.minimum.at(firsts, tree, target)
    width = (target - firsts[tree]).max(initial=0) + 1
    firsts = firsts.clip(max=targets - width)
    values = np.full((len(tree_of) + 1, width), identity_of(combine, F64), weight.dtype)
    values[leaf, target - firsts[tree]] = weight
    pairs, counts = np.unique(tree * targets + target, return_counts=True)
    complete = pairs[counts == leaves[pairs // targets]] % targets
    return firsts, values, np.isin(np.arange(targets), () if is_shared else complete)
