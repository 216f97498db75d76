"""Support vector machines, as libsvm lays them out."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from mortise.compiler.dtypes import F32, F64, I64, Array
from mortise.compiler.ir.anchors import matmul
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import concatenate, reduce, swap_last_axes
from mortise.compiler.ir.procedures import PairwiseCoupling, take
from mortise.compiler.ir.scalar import Expr, size_value
from mortise.compiler.ir.tensor import Tensor, fold, from_array, from_weight, full, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size
from mortise.compiler.weights import Weight
from mortise.ops.activations import sigmoid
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

_LEAST_PROBABILITY = 1e-7
_HIGHEST_MULTIPLIED_POWER = 8


class _Kernel(NamedTuple):
    name: str
    gamma: float
    coef0: float
    degree: float

    def between(self, rows: Tensor, vectors: Weight) -> Tensor:
        """`[rows, count]`, for the vectors `[features, count]`."""
        columns, (features, count) = from_weight(vectors), vectors.shape
        if not guards.is_equal(rows.shape[1], features):
            raise guards.invalid("its vectors have {} features, not {}", features, rows.shape[1])
        if self.name == "RBF":
            # A matrix product would be faster, but loses the distances between large features.
            def square(at: Shape, inner: Shape) -> Expr:
                difference = rows[at[0], *inner] - columns[*inner, at[1]]
                return difference * difference

            distances = fold("add", (rows.shape[0], count), [features], square)
            return (distances * -self.gamma).call("exp")
        products = matmul(rows, columns)
        if self.name == "LINEAR":
            return products
        base = products * self.gamma + self.coef0
        if self.name == "SIGMOID":
            return base.call("tanh")
        if self.degree not in range(1, _HIGHEST_MULTIPLIED_POWER + 1):
            return base.call("pow", self.degree)
        power = base
        for _ in range(1, int(self.degree)):
            power = power * base
        return power


_LINEAR = _Kernel("LINEAR", 0, 0, 0)


class _Machine(NamedTuple):
    kernel: _Kernel
    vectors: list[Weight]
    """For each class, `[features, count]`."""
    coefficients: list[Weight]
    """For each class, `[count, other classes]`. A linear machine has none, only its weights."""

    def margins(self, x: Tensor) -> Tensor:
        """Without rho. A classifier has one for each pair of classes."""
        rows = as_rows(x)
        parts = [self.kernel.between(rows, vectors) for vectors in self.vectors]
        if not self.coefficients:
            return parts[0]
        sums = concatenate(list(map(_weighted, parts, self.coefficients)), 1)
        if len(parts) == 1:
            return sums
        own, other = (take(sums, from_array(places), 1) for places in _halves(len(parts)))
        return own + other


def _weighted(kernels: Tensor, coefficients: Weight) -> Tensor:
    """A single column would leave most of a product's tile idle, so it is a sum along the rows."""
    factors = from_weight(coefficients)
    if coefficients.shape[1] > 1:
        return matmul(kernels, factors)
    return reduce("add", kernels * swap_last_axes(factors), [1])


def _halves(classes: int) -> tuple[Array, Array]:
    """Each class has a sum for each other class. These are the two that make each pair's margin."""
    first, second = np.array(np.triu_indices(classes, 1), I64)
    return first * (classes - 1) + second - 1, second * (classes - 1) + first


def _matrix(given: dict[str, Any], name: str, rows: int, columns: int | None = None) -> Array:
    values = np.array(given.pop(name, ()), F32)
    length = len(values) // rows if columns is None else columns
    require(len(values) == rows * length > 0, f"its {len(values)} {name} do not make {rows} rows")
    return values.reshape(rows, length)


def _pop_machine(given: dict[str, Any], counts: Sequence[int], sums: int) -> _Machine:
    name, parameters = given.pop("kernel_type", "LINEAR"), given.pop("kernel_params", ())
    require(name in ("LINEAR", "POLY", "RBF", "SIGMOID"), f"there is no kernel {name!r}")
    require(len(parameters) in (0, 3), "kernel_params is not gamma, coef0 and degree")
    require(min(counts, default=0) >= 0, "a number of support vectors is negative")
    if not any(counts):
        given.pop("support_vectors", None)
        weights = _matrix(given, "coefficients", sums)
        return _Machine(_LINEAR, [Weight(weights.T.copy())], [])
    vectors = _matrix(given, "support_vectors", sum(counts))
    coefficients = _matrix(given, "coefficients", sums, sum(counts))
    starts = list(accumulate(counts))[:-1]
    classes = list(zip(np.split(vectors, starts), np.split(coefficients.T, starts), strict=True))
    if name == "LINEAR":
        with np.errstate(all="ignore"):  # The two halves nearly cancel, so they meet in float64.
            weights = np.hstack([x.T.astype(F64) @ factors for x, factors in classes])
            if len(classes) > 1:
                weights = weights[:, np.stack(_halves(len(classes)))].sum(1)
            return _Machine(_LINEAR, [Weight(weights.astype(F32, order="C"))], [])
    return _Machine(
        _Kernel(name, *(parameters or (0, 0, 0))),
        [Weight(x.T.copy()) for x, _ in classes],
        [Weight(factors.copy()) for _, factors in classes],
    )


def _regression_machine(attributes: Attributes) -> Attributes:
    given = dict(attributes)
    require(given.get("rho"), "it has no rho")
    given["machine"] = _pop_machine(given, [given.pop("n_supports", 0)], 1)
    return given


@ml_op("SVMRegressor", (F32,), choices={"post_transform": ("NONE",)}, prepare=_regression_machine)
def svm_regressor(
    x: Tensor,
    *,
    machine: _Machine,
    rho: Sequence[float],
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Tensor:
    y = machine.margins(x) + rho[0]
    return where(y > 0, full((), 1, F32), -1) if one_class else y


def _classification_machine(attributes: Attributes) -> Attributes:
    given = dict(attributes)
    counts, classes = given.pop("vectors_per_class", ()), len(given.get("classlabels_ints", ()))
    require(classes > 1, "it needs several integer labels")
    given["machine"] = _pop_machine(given, counts, classes - any(counts))
    rho, slopes, offsets = (len(given.get(name, ())) for name in ("rho", "prob_a", "prob_b"))
    require(slopes == offsets, "prob_a and prob_b differ in length")
    given["is_pairwise"] = any(counts)
    if not any(counts):
        require(rho, "it has no rho")
        require(classes > 2, "it is a binary classifier without support vectors")
        return given
    pairs = classes * (classes - 1) // 2
    require(len(counts) == classes, f"vectors_per_class does not have {classes} numbers")
    require(rho == pairs and slopes in (0, pairs), f"rho, prob_a and prob_b need {pairs} values")
    transform = given.get("post_transform", "NONE")
    require(classes > 2 or slopes or transform == "NONE", f"it applies {transform} to one score")
    return given


def _duels(values: Tensor, classes: int, opposite: Tensor) -> Tensor:
    """`[classes, classes, rows]`, from each pair's `[rows, pairs]` for its first and second class.

    The diagonal is 0.
    """
    pair = np.zeros((classes, classes), I64)
    pair[np.triu_indices(classes, 1)] = range(classes * (classes - 1) // 2)
    listed = from_array((pair + pair.T).ravel())
    first, second = (take(swap_last_axes(x), listed) for x in (values, opposite))

    def element(at: Shape) -> Expr:
        own, other, place = size_value(at[0]), size_value(at[1]), (at[0] * classes + at[1], at[2])
        return where(own < other, first[place], where(other < own, second[place], 0))

    return tabulate((classes, classes, values.shape[0]), element)


def _coupled(odds: Tensor) -> Tensor:
    """The classes' probabilities, from each one's chance against each other one.

    This is the second method of Wu, Lin and Weng, which libsvm uses.
    """
    classes, _, rows = odds.shape
    if rows == 0:
        return full((0, classes), 0, F32)

    def square(winner: Size, loser: Size, row: Size) -> Expr:
        return odds[winner, loser, row] * odds[winner, loser, row]

    losses = fold("add", (classes, rows), [classes], lambda at, other: square(*other, *at))

    def element(at: Shape) -> Expr:
        is_diagonal = size_value(at[0]).equals(size_value(at[1]))
        return where(is_diagonal, losses[at[1:]], -odds[at] * odds[at[1], at[0], at[2]])

    form = PairwiseCoupling((tabulate(odds.shape, element),))
    return swap_last_axes(Tensor((classes, rows), F32, form))


@ml_op("SVMClassifier", (I64, F32), choices=TRANSFORM_CHOICES, prepare=_classification_machine)
def svm_classifier(
    x: Tensor,
    *,
    machine: _Machine,
    is_pairwise: bool,
    classlabels_ints: Sequence[int],
    rho: Sequence[float],
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    post_transform: str = "NONE",
) -> list[Tensor]:
    """Each pair of classes has a margin, which is a vote for the first if it is positive."""
    margins, classes = machine.margins(x), len(classlabels_ints)
    if not is_pairwise:
        scores = standings = margins + rho[0]
    else:
        scores = margins + floats(rho)
        wins = (scores > 0).cast(F32)
        votes = _duels(wins, classes, 1 - wins)
        shape = scores.shape[0], classes
        standings = fold("add", shape, [classes], lambda at, rival: votes[at[1], *rival, at[0]])
        if prob_a:
            chances = sigmoid(-(scores * floats(prob_a) + floats(prob_b)))
            chances = chances.maximum(_LEAST_PROBABILITY).minimum(1 - _LEAST_PROBABILITY)
            scores = _coupled(_duels(chances, classes, 1 - chances))
        elif classes == 2:
            scores = concatenate([-scores, scores], 1)
    labels = labelled(classlabels_ints, first_highest(standings))
    return [labels, transformed(scores, post_transform)]
