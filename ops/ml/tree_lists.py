"""Reads the two ways in which ONNX lists a tree ensemble's nodes in attributes.

The readers remove the attributes that they use up. Hit rates are only hints.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mortise.compiler.dtypes import F32, F64, I64, Array
from mortise.ops.ml.forest import MEMBER, Branches, Forest, Scores, build_forest
from mortise.ops.ml.scores import require

_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "LEAF")
_LEAF = _MODES.index("LEAF")


def pop_floats(given: dict[str, Any], name: str) -> Array:
    """An attribute that is a list of float32, or else a tensor under a longer name."""
    listed, tensor = given.pop(name, ()), given.pop(f"{name}_as_tensor", None)
    if tensor is None:
        return np.array(listed, F32)
    require(not listed, f"it has both {name} and {name}_as_tensor")
    return _vector(tensor, f"{name}_as_tensor")


def _vector(tensor: Array, name: str) -> Array:
    require(tensor.ndim == 1 and tensor.dtype.kind == "f", f"{name} is not a vector of floats")
    return tensor


def _integers(given: dict[str, Any], prefix: str, names: Sequence[str], count: int) -> list[Array]:
    lists = [np.array(given.pop(prefix + name, ()), I64) for name in names]
    is_complete = count and all(x.shape == (count,) for x in lists)
    require(is_complete, f"its {prefix}* are not lists of one length")
    return lists


def _nan_is_true(given: dict[str, Any], count: int) -> Array:
    name = "missing_value_tracks_true"
    given["nodes_" + name] = given.get("nodes_" + name) or np.zeros(count)
    return np.asarray(_integers(given, "nodes_", [name], count)[0] == 1)


def read_nodes(given: dict[str, Any], leaf_prefix: str, targets: int, combine: str) -> Forest:
    """Before opset 5, branches and leaves are in one list, and have a number within their tree."""
    codes = {name: code for code, name in enumerate(_MODES)}
    given["nodes_modes"] = [codes.get(name, -1) for name in given.get("nodes_modes", ())]
    pop_floats(given, "nodes_hitrates")
    values = pop_floats(given, "nodes_values").astype(F64)
    names = "treeids", "nodeids", "featureids", "modes", "truenodeids", "falsenodeids"
    tree, node, feature, mode, *sides = _integers(given, "nodes_", names, len(values))
    require(mode.min() >= 0, "a node's test is unknown")
    require((np.diff(tree, prepend=0) >= 0).all(), "its trees are out of order")
    is_branch, roots = mode != _LEAF, np.flatnonzero(np.diff(tree, prepend=-1))
    number = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))

    nodes = _NodeIndex(tree, node)
    children = np.stack([nodes.find(tree[is_branch], x[is_branch]) for x in sides], 1)
    tests = (x[is_branch] for x in (feature, mode, values, _nan_is_true(given, len(mode))))
    branches = Branches._make([*tests, number[children], np.empty(0)])

    weights = pop_floats(given, leaf_prefix + "weights")
    *place, target = _integers(given, leaf_prefix, ("treeids", "nodeids", "ids"), len(weights))
    owners = nodes.find(*place)
    require(not is_branch[owners].any(), "a branch has a value")
    scores, leaves = Scores(~number[owners], target, weights), int(np.sum(~is_branch))
    return build_forest(number[roots], branches, scores, leaves, targets, combine)


def read_branches_and_leaves(given: dict[str, Any], targets: int, combine: str) -> Forest:
    """From opset 5 on, branches and leaves are in a list each, and are known by their places."""
    given.pop("nodes_hitrates", None)
    splits, weights, members = (
        _vector(given.pop(name, np.empty(0)), name)
        for name in ("nodes_splits", "leaf_weights", "membership_values")
    )
    names = "featureids", "modes", "truenodeids", "falsenodeids", "trueleafs", "falseleafs"
    feature, mode, *sides = _integers(given, "nodes_", names, len(splits))
    (target,) = _integers(given, "leaf_", ["targetids"], len(weights))
    require(0 <= mode.min() <= mode.max() <= MEMBER, "a node's test is unknown")
    roots = np.array(given.pop("tree_roots", ()), I64)
    require(len(roots) and 0 <= roots.min() <= roots.max() < len(mode), "a root does not exist")
    child, is_leaf = np.stack(sides[:2], 1), np.stack(sides[2:], 1) != 0
    exists = (child >= 0) & (child < np.where(is_leaf, len(weights), len(mode)))
    require(exists.all(), "it refers to a node that does not exist")
    tests = feature, mode, splits.astype(F64), _nan_is_true(given, len(mode))
    branches = Branches(*tests, np.where(is_leaf, ~child, child), members.astype(F64))
    scores = Scores(np.arange(len(weights)), target, weights)
    return build_forest(roots, branches, scores, len(weights), targets, combine)


class _NodeIndex:
    def __init__(self, tree: Array, node: Array) -> None:
        keys = self._key(tree, node)
        self._order = np.argsort(keys, kind="stable")
        self._keys = keys[self._order]
        require(np.diff(self._keys).all(), "two nodes have one number")

    @staticmethod
    def _key(tree: Array, node: Array) -> Array:
        require(not ((tree | node) >> 31).any(), "a node's number is out of range")
        return np.asarray(tree << 31 | node)

    def find(self, tree: Array, node: Array) -> Array:
        keys = self._key(tree, node)
        places = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        require((self._keys[places] == keys).all(), "it refers to a node that does not exist")
        return np.asarray(self._order[places])
