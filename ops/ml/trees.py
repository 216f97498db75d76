"""Tree ensembles.

ONNX says little about binary classifiers, and onnxruntime treats each spelling in its own way.
Those that exporters write are lowered as it computes them, and the others are left to it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mortise.compiler.dtypes import F16, F32, F64, I64, Array
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import concatenate
from mortise.compiler.ir.tensor import Tensor, from_array
from mortise.ops.checks import require_rank
from mortise.ops.ml.features import as_rows, ml_op, precision_of
from mortise.ops.ml.forest import Forest
from mortise.ops.ml.scores import (
    TRANSFORM_CHOICES,
    TRANSFORMS,
    first_highest,
    labelled,
    require,
    transformed,
)
from mortise.ops.ml.tree_lists import pop_floats, read_branches_and_leaves, read_nodes
from mortise.ops.table import Attributes

_AGGREGATES = {"AVERAGE": "add", "SUM": "add", "MIN": "minimum", "MAX": "maximum"}
"""In the order of their numbers in `TreeEnsemble`."""
_MOST_TARGETS = 1 << 24


def _aggregated(x: Tensor, forest: Forest, aggregate: str, base_values: Array | None) -> Tensor:
    totals = forest.totals(as_rows(x, precision_of(x)))
    if aggregate == "AVERAGE":
        totals = totals / forest.trees
    elif aggregate != "SUM":  # All leaves are finite, so infinity means that no tree had a score.
        totals = where(abs(totals) < np.inf, totals, 0)
    return totals if base_values is None else totals + from_array(base_values.astype(totals.dtype))


def _targets(given: Attributes) -> int:
    targets: int = given.get("n_targets", 0)
    require(0 < targets <= _MOST_TARGETS, f"n_targets is {targets}")
    return targets


def _with_forest(attributes: Attributes, leaf_prefix: str, targets: int) -> dict[str, Any]:
    given = dict(attributes)
    base_values = pop_floats(given, "base_values")
    require(len(base_values) in (0, targets), f"it does not have {targets} base values")
    given["base_values"] = base_values if len(base_values) else None
    combine = _AGGREGATES.get(given.get("aggregate_function", "SUM"), "add")
    given["forest"] = read_nodes(given, leaf_prefix, targets, combine)
    return given


def _regression_trees(attributes: Attributes) -> Attributes:
    found = _with_forest(attributes, "target_", _targets(attributes))
    require(
        found["base_values"] is None or found["forest"].always_scored.all(),
        "some rows may get no score for a target that has a base value",
    )
    return found


@ml_op(
    "TreeEnsembleRegressor",
    (F32,),
    choices={**TRANSFORM_CHOICES, "aggregate_function": _AGGREGATES},
    prepare=_regression_trees,
)
def tree_regressor(
    x: Tensor,
    *,
    forest: Forest,
    n_targets: int,
    base_values: Array | None,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
) -> Tensor:
    scores = _aggregated(x, forest, aggregate_function, base_values)
    return transformed(scores.cast(F32), post_transform)


def _classification_trees(attributes: Attributes) -> Attributes:
    classes = len(attributes.get("classlabels_int64s", ()))
    require(classes > 1, "it needs several integer labels")
    found = _with_forest(attributes, "class_", 1 if classes == 2 else classes)
    is_based = classes > 2 and found["base_values"] is not None
    require(
        is_based or found["forest"].always_scored.all(), "some rows may get no score for a class"
    )
    weights = pop_floats(dict(attributes), "class_weights")
    found["has_probabilities"] = classes == 2 and weights.min() >= 0
    transform = found.get("post_transform", "NONE")
    allowed = ("NONE",) if found["has_probabilities"] else ("NONE", "LOGISTIC")
    require(classes > 2 or transform in allowed, f"it applies {transform} to a single score")
    return found


@ml_op(
    "TreeEnsembleClassifier", (I64, F32), choices=TRANSFORM_CHOICES, prepare=_classification_trees
)
def tree_classifier(
    x: Tensor,
    *,
    forest: Forest,
    has_probabilities: bool,
    classlabels_int64s: Sequence[int],
    base_values: Array | None,
    post_transform: str = "NONE",
) -> list[Tensor]:
    """A binary classifier's one score is the second class's probability, or its margin."""
    scores = _aggregated(x, forest, "SUM", base_values)
    if forest.targets > 1:
        winners = first_highest(scores)
    else:
        winners = scores > (0.5 if has_probabilities else 0)
        scores = concatenate([1 - scores if has_probabilities else -scores, scores], 1)
    return [labelled(classlabels_int64s, winners), transformed(scores.cast(F32), post_transform)]


def _numbered_trees(attributes: Attributes) -> Attributes:
    given = {"aggregate_function": 1, "post_transform": 0, **attributes}
    for name, meanings in (("aggregate_function", _AGGREGATES), ("post_transform", TRANSFORMS)):
        require(given[name] in range(len(meanings)), f"{name}={given[name]} is not defined")
        given[name] = list(meanings)[given[name]]
    combine = _AGGREGATES[given["aggregate_function"]]
    given["forest"] = read_branches_and_leaves(given, _targets(given), combine)
    return given


@ml_op("TreeEnsemble", since=5, dtypes=(F16, F32, F64), prepare=_numbered_trees)
def tree_ensemble(
    x: Tensor, *, forest: Forest, n_targets: int, aggregate_function: str, post_transform: str
) -> Tensor:
    require_rank(x, "the input", 2, 2)
    scores = _aggregated(x, forest, aggregate_function, None)
    return transformed(scores, post_transform).cast(x.dtype)
