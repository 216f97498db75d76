"""Turns the lists of a tree ensemble into the tables that `TreeSums` walks.

Every kind of test becomes `value <= threshold`, which NaN fails. If NaN has to go the other way,
the test is made on the negated feature, with the children exchanged.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mortise.compiler.dtypes import F32, I32, I64, Array
from mortise.compiler.errors import Unsupported
from mortise.compiler.ir.procedures import TreeSums, take
from mortise.compiler.ir.tensor import Tensor, from_weight, full
from mortise.compiler.sizes import guards
from mortise.compiler.weights import Weight
from mortise.ops.table import Attributes

_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "LEAF")
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _LEAF = range(len(_MODES))
_DEEPEST = 4096
_TREES_AT_ONCE = 8
"""Each step down a tree waits for the one before, so several trees are walked side by side."""
_NODE_LISTS = ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids", "values", "modes")
_LEAF_LISTS = ("treeids", "nodeids", "ids", "weights")


class Forest(NamedTuple):
    trees: int
    targets: int
    features: int
    """How many the input needs."""
    columns: list[Weight]
    """The feature and the sign of each column that is tested."""
    tables: list[Weight]
    always_scored: Array
    """For each target, whether some tree gives it a value in all of its leaves."""

    def sums(self, rows: Tensor) -> Tensor:
        if guards.is_less(rows.shape[1], self.features):
            raise guards.invalid("the trees need {} features, not {}", self.features, rows.shape[1])
        if rows.shape[0] == 0:
            return full((0, self.targets), 0, F32)
        features, signs = map(from_weight, self.columns)
        operands = take(rows, features, 1) * signs, *map(from_weight, self.tables)
        return Tensor((rows.shape[0], self.targets), F32, TreeSums(operands))


def list_names(leaf_prefix: str) -> set[str]:
    """The attributes that `read_forest` uses up. Hit rates are only hints."""
    optional = {"nodes_missing_value_tracks_true", "nodes_hitrates"}
    return {
        *(f"nodes_{x}" for x in _NODE_LISTS),
        *(leaf_prefix + x for x in _LEAF_LISTS),
        *optional,
    }


def read_forest(attributes: Attributes, leaf_prefix: str, targets: int) -> Forest:
    *numbers, values, names = _lists(attributes, "nodes_", _NODE_LISTS)
    tree, node, feature, if_true, if_false = (np.array(x, I64) for x in numbers)
    codes = {name: code for code, name in enumerate(_MODES)}
    mode = np.array([codes.get(name, -1) for name in names])
    nan_is_true = np.array(attributes.get("nodes_missing_value_tracks_true") or 0 * mode) == 1
    is_branch, roots = mode != _LEAF, np.flatnonzero(np.diff(tree, prepend=-1))
    _require(mode.min() >= 0 and len(nan_is_true) == len(mode), "a node's test is unknown")
    _require((np.diff(tree, prepend=0) >= 0).all(), "its trees are out of order")
    _require((feature[is_branch] >= 0).all(), "a feature's number is negative")

    nodes = _NodeIndex(tree, node)
    children = np.stack([nodes.find(tree[is_branch], x[is_branch]) for x in (if_true, if_false)], 1)
    # Until the branches are counted, the leaves are numbered from -1 downwards.
    number = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))
    given = feature, np.array(values, F32), mode, nan_is_true
    column, threshold, links = _comparisons(number[children], *(x[is_branch] for x in given))
    _require_no_cycle(links, number[roots])

    ordinal = np.searchsorted(roots, np.arange(len(tree)), "right") - 1
    *places, weights = _lists(attributes, leaf_prefix, _LEAF_LISTS)
    owners = nodes.find(np.array(places[0], I64), np.array(places[1], I64))
    _require(not is_branch[owners].any(), "a branch has a value")
    firsts, leaves, always_scored = _leaf_values(
        ordinal[~is_branch], ~number[owners], np.array(places[2], I64), weights, targets
    )

    # A last leaf of zeros fills up the last group of trees.
    own = len(links) + np.arange(len(leaves))
    groups = math.ceil(len(roots) / _TREES_AT_ONCE)
    trees = np.tile([own[-1], 0], (groups * math.ceil(len(roots) / groups), 1))
    trees[: len(roots)] = np.stack([_placed(number[roots], len(links)), firsts], 1)
    used, column = np.unique(np.r_[column, 0 * own], return_inverse=True)
    links = np.r_[_placed(links, len(links)), np.stack([own, own], 1)]
    tables = (
        trees.reshape(groups, -1, 2).astype(I32),
        np.column_stack([column, links]).astype(I32),
        np.pad(threshold, (0, len(own))),
        leaves,
    )
    columns = [Weight(used // 2), Weight((1 - 2 * (used % 2)).astype(F32))]
    needed = int(used.max()) // 2 + 1
    return Forest(len(roots), targets, needed, columns, [*map(Weight, tables)], always_scored)


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise Unsupported(problem)


def _lists(attributes: Attributes, prefix: str, names: Sequence[str]) -> list[Any]:
    lists = [attributes.get(prefix + name, ()) for name in names]
    is_complete = len(set(map(len, lists))) == 1 and len(lists[0])
    _require(is_complete, f"its {prefix}* are not lists of one length")
    return lists


def _placed(number: Array, branches: int) -> Array:
    return np.where(number < 0, branches + ~number, number)


class _NodeIndex:
    def __init__(self, tree: Array, node: Array) -> None:
        keys = self._key(tree, node)
        self._order = np.argsort(keys, kind="stable")
        self._keys = keys[self._order]
        _require(np.diff(self._keys).all(), "two nodes have one number")

    @staticmethod
    def _key(tree: Array, node: Array) -> Array:
        _require(not ((tree | node) >> 31).any(), "a node's number is out of range")
        return np.asarray(tree << 31 | node)

    def find(self, tree: Array, node: Array) -> Array:
        keys = self._key(tree, node)
        places = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        _require((self._keys[places] == keys).all(), "it refers to a node that does not exist")
        return np.asarray(self._order[places])


def _comparisons(
    links: Array, feature: Array, threshold: Array, mode: Array, nan_is_true: Array
) -> tuple[Array, Array, Array]:
    """Each branch's column (twice the feature, plus 1 if it is negated), threshold and children."""
    _require(not np.isnan(threshold).any(), "a threshold is NaN")
    is_above, is_strict = np.isin(mode, (_GTE, _GT)), np.isin(mode, (_LT, _GT))
    swaps = np.where(mode == _NEQ, True, nan_is_true & (mode != _EQ))
    is_equality = mode >= _EQ
    # A test's opposite looks the other way, and is strict unless the test is.
    is_above, is_strict = (x ^ (swaps & ~is_equality) for x in (is_above, is_strict))
    links = np.where(swaps[:, None], links[:, ::-1], links)
    threshold = np.where(is_above, -threshold, threshold)
    with np.errstate(over="ignore"):
        below = np.nextafter(threshold, F32.type(-np.inf))
    threshold = np.where(is_strict, np.where(threshold > -np.inf, below, np.nan), threshold)
    column = 2 * feature + is_above

    # Equality is "at most", and then "at least". NaN, which fails the first, may be picked out.
    at = np.flatnonzero(is_equality)
    (equal, different), catches = links[at].T, nan_is_true[at] & (mode[at] == _EQ)
    second = len(links) + np.arange(len(at))
    third = second + len(at)
    links[at] = np.stack([second, np.where(catches, third, different)], 1)
    more = np.stack([equal, different], 1), np.stack([different, equal], 1)
    return (
        np.r_[column, column[at] + 1, column[at]],
        np.r_[threshold, -threshold[at], np.full(len(at), np.inf)].astype(F32),
        np.concatenate([links, *more]),
    )


def _require_no_cycle(links: Array, level: Array) -> None:
    for _ in range(_DEEPEST):
        level = np.unique(links[level[level >= 0]])
        if not level.size:
            return
    raise Unsupported(f"a tree has a cycle, or more than {_DEEPEST} levels")


def _leaf_values(
    tree_of: Array, leaf: Array, target: Array, weights: Sequence[float], targets: int
) -> tuple[Array, Array, Array]:
    """Each tree's first target, the leaves' values from there on, and `always_scored`."""
    _require(0 <= target.min() <= target.max() < targets, "a leaf's target does not exist")
    _require(np.diff(np.sort(leaf * targets + target)).all(), "a leaf has two values for a target")
    tree, leaves = tree_of[leaf], np.bincount(tree_of)
    firsts = np.full(len(leaves), targets)
    np.minimum.at(firsts, tree, target)
    width = (target - firsts[tree]).max() + 1
    firsts = firsts.clip(max=targets - width)
    values = np.zeros((len(tree_of) + 1, width), F32)
    values[leaf, target - firsts[tree]] = weights
    pairs, counts = np.unique(tree * targets + target, return_counts=True)
    complete = pairs[counts == leaves[pairs // targets]] % targets
    return firsts, values, np.isin(np.arange(targets), complete)
