"""What the models do with their scores `[rows, classes]`: transform them, and choose a label."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from mortise.compiler.dtypes import F32, I64, highest
from mortise.compiler.errors import Unsupported
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import narrow, reduce, reshape, softmax
from mortise.compiler.ir.procedures import arange, take
from mortise.compiler.ir.tensor import Tensor, from_array
from mortise.ops.activations import sigmoid

_NEARLY_ZERO = 1e-7
_WINITZKI = 0.147
"""The constant of Winitzki's approximation to the error function."""


def _softmax_zero(scores: Tensor) -> Tensor:
    """A score of zero stays zero, and takes no share."""
    counts = abs(scores) > _NEARLY_ZERO
    powers = (where(counts, scores, 0) - reduce("maximum", scores, [1])).call("exp")
    shares = where(counts, powers, powers * scores)
    return shares / reduce("add", where(counts, powers, 0), [1])


def _probit(p: Tensor) -> Tensor:
    """onnxruntime and `onnx.reference` both use this approximation, which has three digits.

    The logarithm and the root are taken in forms that do not cancel near one half.
    """
    x = 2 * p - 1
    log = where(abs(x) < 0.5, (-x * x).call("log1p"), ((1 - x) * (1 + x)).call("log"))
    middle, rest = 2 / (math.pi * _WINITZKI) + log / 2, -log / _WINITZKI
    root = (middle * middle + rest).call("sqrt")
    size = (2 * where(middle > 0, rest / (root + middle), root - middle)).call("sqrt")
    return where(x < 0, -size, size)


TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": lambda scores: softmax(scores, [1]),
    "LOGISTIC": sigmoid,
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": _probit,
}
"""In the order of their numbers in `TreeEnsemble`."""
TRANSFORM_CHOICES = {"post_transform": TRANSFORMS}


def transformed(scores: Tensor, name: str) -> Tensor:
    """As in onnxruntime, only `PROBIT` changes a single score."""
    return scores if scores.shape[1] == 1 and name != "PROBIT" else TRANSFORMS[name](scores)


def floats(values: Sequence[float]) -> Tensor:
    return from_array(np.array(values, F32))


def first_highest(scores: Tensor) -> Tensor:
    """NaN beats nothing, and nothing beats a first one."""
    numbers = where(scores.is_nan(), -np.inf, scores)
    wins = numbers.equals(reduce("maximum", numbers, [1])) | narrow(scores, 1, 0, 1).is_nan()
    return reduce("minimum", where(wins, arange(scores.shape[1]), highest(I64)), [1])


def labelled(labels: Sequence[int], winners: Tensor) -> Tensor:
    return take(from_array(np.array(labels, I64)), reshape(winners.cast(I64), winners.shape[:1]))


def require(holds: object, problem: str) -> None:
    """For attributes. A node that fails is left to the next provider, with this reason."""
    if not holds:
        raise Unsupported(problem)
