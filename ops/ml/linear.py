"""Linear models."""

from collections.abc import Sequence

import numpy as np

from mortise.compiler.dtypes import F32, I64
from mortise.compiler.ir.anchors import matmul
from mortise.compiler.ir.movement import concatenate
from mortise.compiler.ir.tensor import Tensor, from_array
from mortise.compiler.sizes import guards
from mortise.ops.ml.features import as_rows, ml_op
from mortise.ops.ml.scores import (
    TRANSFORM_CHOICES,
    first_highest,
    floats,
    labelled,
    require,
    transformed,
)
from mortise.ops.table import Attributes


def _linear(x: Tensor, coefficients: Sequence[float], targets: int) -> Tensor:
    """As in onnxruntime, surplus coefficients are ignored."""
    rows = as_rows(x)
    features = guards.pin(rows.shape[1])
    if targets < 1 or features * targets > len(coefficients):
        problem = "{} coefficients do not suit {} targets and the shape {}"
        raise guards.invalid(problem, len(coefficients), targets, x.shape)
    weights = np.array(coefficients[: features * targets], F32).reshape(targets, features)
    return matmul(rows, from_array(weights.T.copy()))


@ml_op("LinearRegressor", (F32,), choices=TRANSFORM_CHOICES)
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    y = _linear(x, coefficients, targets)
    return transformed(y + floats(intercepts) if len(intercepts) == targets else y, post_transform)


def _with_labels(attributes: Attributes) -> Attributes:
    scores, labels = (len(attributes.get(name, ())) for name in ("intercepts", "classlabels_ints"))
    require(labels > 1, "it needs several integer labels")
    is_plain_binary = labels == 2 and attributes.get("post_transform", "NONE") == "NONE"
    require(
        scores == labels or (scores == 1 and is_plain_binary),
        "it needs an intercept for each class, or one for two classes and no transform",
    )
    require(
        len(attributes.get("coefficients", ())) % scores == 0,
        "its classes' coefficients differ in number",
    )
    return attributes


@ml_op("LinearClassifier", (I64, F32), choices=TRANSFORM_CHOICES, prepare=_with_labels)
def linear_classifier(
    x: Tensor,
    *,
    classlabels_ints: Sequence[int],
    coefficients: Sequence[float],
    intercepts: Sequence[float],
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Tensor]:
    scores = _linear(x, coefficients, len(intercepts)) + floats(intercepts)
    if len(intercepts) == 1:
        return [labelled(classlabels_ints, scores > 0), concatenate([1 - scores, scores], 1)]
    return [labelled(classlabels_ints, first_highest(scores)), transformed(scores, post_transform)]
