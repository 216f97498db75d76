"""Linear models and tree ensembles.

ONNX says little about binary classifiers, and onnxruntime treats each spelling in its own way.
Those that exporters write are lowered as it computes them, and the others are left to it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mortise.compiler.dtypes import F32, I64, highest
from mortise.compiler.errors import Unsupported
from mortise.compiler.ir.anchors import matmul
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import concatenate, narrow, reduce, reshape, softmax
from mortise.compiler.ir.procedures import arange, take
from mortise.compiler.ir.tensor import Tensor, from_array
from mortise.compiler.sizes import guards
from mortise.ops.activations import sigmoid
from mortise.ops.ml.features import as_rows, ml_op
from mortise.ops.ml.forest import Forest, list_names, read_forest
from mortise.ops.table import Attributes

_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda scores: scores,
    "LOGISTIC": sigmoid,
    "SOFTMAX": lambda scores: softmax(scores, [1]),
}
_CLASSIFIER = {"post_transform": _TRANSFORMS}
_REGRESSOR = {"post_transform": ("NONE",), "aggregate_function": ("SUM", "AVERAGE")}


def _floats(values: Sequence[float]) -> Tensor:
    return from_array(np.array(values, F32))


def _labels(labels: Sequence[int], winners: Tensor) -> Tensor:
    return take(from_array(np.array(labels, I64)), reshape(winners.cast(I64), winners.shape[:1]))


def _winners(scores: Tensor) -> Tensor:
    """The first of each row's highest. NaN beats nothing, and nothing beats a first one."""
    numbers = where(scores.is_nan(), -np.inf, scores)
    wins = numbers.equals(reduce("maximum", numbers, [1])) | narrow(scores, 1, 0, 1).is_nan()
    return reduce("minimum", where(wins, arange(scores.shape[1]), highest(I64)), [1])


def _linear(x: Tensor, coefficients: Sequence[float], targets: int) -> Tensor:
    """As in onnxruntime, surplus coefficients are ignored."""
    rows = as_rows(x)
    features = guards.pin(rows.shape[1])
    if targets < 1 or features * targets > len(coefficients):
        problem = "{} coefficients do not suit {} targets and the shape {}"
        raise guards.invalid(problem, len(coefficients), targets, x.shape)
    weights = np.array(coefficients[: features * targets], F32).reshape(targets, features)
    return matmul(rows, from_array(weights.T.copy()))


@ml_op("LinearRegressor", (F32,), dtypes=(F32,), choices=_REGRESSOR)
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    y = _linear(x, coefficients, targets)
    return y + _floats(intercepts) if len(intercepts) == targets else y


def _with_a_score_for_each_class(attributes: Attributes) -> Attributes:
    if not 1 < len(attributes.get("intercepts", ())) == len(attributes.get("classlabels_ints", ())):
        raise Unsupported("it needs an integer label and an intercept for each of several classes")
    return attributes


@ml_op("LinearClassifier", (I64, F32), choices=_CLASSIFIER, prepare=_with_a_score_for_each_class)
def linear_classifier(
    x: Tensor,
    *,
    classlabels_ints: Sequence[int],
    coefficients: Sequence[float],
    intercepts: Sequence[float],
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Tensor]:
    scores = _linear(x, coefficients, len(intercepts)) + _floats(intercepts)
    return [_labels(classlabels_ints, _winners(scores)), _TRANSFORMS[post_transform](scores)]


def _with_forest(attributes: Attributes, leaf_prefix: str, targets: int) -> dict[str, Any]:
    if len(attributes.get("base_values", ())) not in (0, targets):
        raise Unsupported(f"it does not have {targets} base values")
    used = list_names(leaf_prefix)
    rest = {name: value for name, value in attributes.items() if name not in used}
    return {**rest, "forest": read_forest(attributes, leaf_prefix, targets)}


def _plus(sums: Tensor, base_values: Sequence[float]) -> Tensor:
    return sums + _floats(base_values) if base_values else sums


def _regression_trees(attributes: Attributes) -> Attributes:
    found = _with_forest(attributes, "target_", attributes.get("n_targets", 0))
    if found.get("base_values") and not found["forest"].always_scored.all():
        raise Unsupported("some rows may get no score for a target that has a base value")
    return found


@ml_op("TreeEnsembleRegressor", (F32,), choices=_REGRESSOR, prepare=_regression_trees)
def tree_regressor(
    x: Tensor,
    *,
    forest: Forest,
    n_targets: int,
    aggregate_function: str = "SUM",
    base_values: Sequence[float] = (),
    post_transform: str = "NONE",
) -> Tensor:
    sums = forest.sums(as_rows(x))
    return _plus(sums / forest.trees if aggregate_function == "AVERAGE" else sums, base_values)


def _classification_trees(attributes: Attributes) -> Attributes:
    classes = len(attributes.get("classlabels_int64s", ()))
    if classes < 2:
        raise Unsupported("it needs several integer labels")
    found = _with_forest(attributes, "class_", 1 if classes == 2 else classes)
    if not found["forest"].always_scored.all() and (classes == 2 or not found.get("base_values")):
        raise Unsupported("some rows may get no score for a class")
    found["has_probabilities"] = classes == 2 and min(attributes["class_weights"]) >= 0
    if found["has_probabilities"] and found.get("post_transform", "NONE") != "NONE":
        raise Unsupported("it transforms a single score that is never negative")
    if classes == 2 and found.get("post_transform") == "SOFTMAX":
        raise Unsupported("it takes the softmax of a single score")
    return found


@ml_op("TreeEnsembleClassifier", (I64, F32), choices=_CLASSIFIER, prepare=_classification_trees)
def tree_classifier(
    x: Tensor,
    *,
    forest: Forest,
    has_probabilities: bool,
    classlabels_int64s: Sequence[int],
    base_values: Sequence[float] = (),
    post_transform: str = "NONE",
) -> list[Tensor]:
    """A binary classifier's one score is the second class's probability, or its margin."""
    scores = _plus(forest.sums(as_rows(x)), base_values)
    if forest.targets > 1:
        winners = _winners(scores)
    else:
        winners = scores > (0.5 if has_probabilities else 0)
        scores = concatenate([1 - scores if has_probabilities else -scores, scores], 1)
    return [_labels(classlabels_int64s, winners), _TRANSFORMS[post_transform](scores)]
