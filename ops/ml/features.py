"""What prepares the features of a classical model, or scales its scores."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from mortise.compiler.dtypes import F32, F64, I32, I64, DType
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import concatenate, load_or, reduce, reshape
from mortise.compiler.ir.scalar import Expr, checked_index
from mortise.compiler.ir.tensor import Tensor, from_array, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import product
from mortise.ops.checks import check_message, require_count, require_rank
from mortise.ops.foreign import foreign_op
from mortise.ops.gathers import after_checks

ml_op = partial(foreign_op, domain="ai.onnx.ml", dtypes=(F32, F64, I32, I64))


def as_rows(x: Tensor, dtype: DType = F32) -> Tensor:
    """As `[rows, features]`. A vector is one row."""
    require_rank(x, "the input", 1, 2)
    return (x if x.rank == 2 else reshape(x, (1, x.size))).cast(dtype)


def precision_of(x: Tensor) -> DType:
    """The type in which onnxruntime compares the input with a float32 attribute, or subtracts."""
    return F64 if x.dtype == F64 else F32


def _per_feature(values: Sequence[float], x: Tensor, what: str) -> Tensor:
    require_rank(x, "the input", 1, None if len(values) == 1 else 2)
    if len(values) != 1 and not guards.is_equal(len(values), x.shape[-1]):
        raise guards.invalid("it has {} {} for the shape {}", len(values), what, x.shape)
    return from_array(np.array(values, x.dtype))


@ml_op("Scaler", (F32,))
def scaler(x: Tensor, *, offset: Sequence[float], scale: Sequence[float]) -> Tensor:
    x = x.cast(precision_of(x))
    require_count(len(offset), len(scale), "offsets")
    return ((x - _per_feature(offset, x, "offsets")) * _per_feature(scale, x, "scales")).cast(F32)


@ml_op("Imputer")
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    is_float = x.dtype.kind == "f"
    values = imputed_value_floats if is_float else imputed_value_int64s
    if not values or (imputed_value_floats and imputed_value_int64s):
        name = "imputed_value_floats" if is_float else "imputed_value_int64s"
        raise InvalidArgument(f"for {x.dtype} it needs {name}, and no other imputed values")
    require_rank(x, "the input", 1)
    if not guards.is_equal(len(values), x.shape[min(x.rank - 1, 1)]):
        values = values[:1]  # As in onnxruntime.
    wide = x if is_float else x.cast(I64)
    missing = replaced_value_float if is_float else replaced_value_int64
    is_missing = x.is_nan() if np.isnan(missing) else wide.equals(missing)
    return where(is_missing, _per_feature(values, wide, "imputed values"), wide).cast(x.dtype)


@ml_op("Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return (x.cast(F32 if x.dtype == F32 else F64) > threshold).cast(x.dtype)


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


@ml_op("ArrayFeatureExtractor")
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    require_rank(x, "the input", 1)
    if 0 in (x.shape[-1], indices.size):
        raise guards.invalid("it cannot take {} elements of {}", indices.size, x.shape)
    rows = x if x.rank > 1 else reshape(x, (1, x.size))
    listed, message = reshape(indices, (indices.size,)), check_message("an index is out of range")

    def element(at: Shape) -> Expr:
        index = checked_index(listed[at[-1:]], x.shape[-1], message)
        return after_checks(rows[*at[:-1], index], [index])

    return tabulate((*rows.shape[:-1], listed.size), element)


@ml_op("FeatureVectorizer", (F32,))
def feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    """Each input's rows are cut to their stated length, or filled up with zeros."""
    require_count(len(inputdimensions), len(inputs), "inputdimensions")
    require_rank(inputs[0], "an input", 1)
    count = inputs[0].shape[0] if inputs[0].rank > 1 else 1

    def fitted(x: Tensor, width: int) -> Tensor:
        require_rank(x, "an input", 1)
        rows = as_rows(x if x.rank == 1 else reshape(x, (x.shape[0], product(x.shape[1:]))))
        guards.require_equal(rows.shape[0], count, "the inputs' numbers of rows")
        return tabulate((count, width), lambda at: load_or(rows, at, 0))

    return concatenate(list(map(fitted, inputs, inputdimensions)), 1)
