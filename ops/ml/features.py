"""What prepares the features of a classical model, or scales its scores."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from mortise.compiler.dtypes import F32, F64, I32, I64
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import reduce, reshape
from mortise.compiler.ir.scalar import Expr, checked, trusted_position
from mortise.compiler.ir.tensor import Tensor, from_array, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.ops.checks import check_message, require_count, require_rank
from mortise.ops.foreign import foreign_op
from mortise.ops.gathers import after_checks

ml_op = partial(foreign_op, domain="ai.onnx.ml", dtypes=(F32, I32, I64))
"""In float64, onnxruntime mixes precisions in its own way, so that is left to it."""


def as_rows(x: Tensor) -> Tensor:
    """As float32 `[rows, features]`. A vector is one row."""
    require_rank(x, "the input", 1, 2)
    return (x if x.rank == 2 else reshape(x, (1, x.size))).cast(F32)


def _per_feature(values: Sequence[float], x: Tensor, what: str) -> Tensor:
    require_rank(x, "the input", 1, 2)
    if len(values) != 1 and not guards.is_equal(len(values), x.shape[-1]):
        raise guards.invalid("it has {} {} for the shape {}", len(values), what, x.shape)
    return from_array(np.array(values, x.dtype))


@ml_op("Scaler", (F32,))
def scaler(x: Tensor, *, offset: Sequence[float], scale: Sequence[float]) -> Tensor:
    x = x.cast(F32)
    require_count(len(offset), len(scale), "offsets")
    return (x - _per_feature(offset, x, "offsets")) * _per_feature(scale, x, "scales")


@ml_op("Imputer", dtypes=(F32,))
def imputer(
    x: Tensor, *, imputed_value_floats: Sequence[float], replaced_value_float: float = 0.0
) -> Tensor:
    is_missing = x.is_nan() if np.isnan(replaced_value_float) else x.equals(replaced_value_float)
    require_rank(x, "the input", 1, 2)
    fits = guards.is_equal(len(imputed_value_floats), x.shape[-1])
    values = imputed_value_floats if fits else imputed_value_floats[:1]  # As in onnxruntime.
    return where(is_missing, _per_feature(values, x, "imputed values"), x)


@ml_op("Binarizer", dtypes=(F32,))
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return (x > threshold).cast(F32)


@ml_op("Normalizer", (F32,), choices={"norm": ("MAX", "L1", "L2")})
def normalizer(x: Tensor, *, norm: str) -> Tensor:
    """As in onnxruntime, `MAX` is the largest value that is a number, not the largest magnitude."""
    rows = as_rows(x)
    if norm == "MAX":
        least = float(np.finfo(F32).min)
        divisor = reduce("maximum", where(rows > least, rows, least), [1])
    elif norm == "L1":
        divisor = reduce("add", abs(rows), [1])
    else:
        divisor = reduce("add", rows * rows, [1]).call("sqrt")
    return reshape(where(divisor.equals(0), rows, rows / divisor), x.shape)


@ml_op("ArrayFeatureExtractor", dtypes=(F32, F64, I32, I64))
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    require_rank(x, "the input", 1)
    if 0 in (x.shape[-1], indices.size):
        raise guards.invalid("it cannot take {} elements of {}", indices.size, x.shape)
    rows = x if x.rank > 1 else reshape(x, (1, x.size))
    listed, message = reshape(indices, (indices.size,)), check_message("an index is out of range")

    def element(at: Shape) -> Expr:
        index = trusted_position(checked(listed[at[-1:]], x.shape[-1], message), x.shape[-1])
        return after_checks(rows[*at[:-1], index], [index])

    return tabulate((*rows.shape[:-1], listed.size), element)
