"""Encoders of numeric categories."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mortise.compiler.dtypes import F32, F64, I16, I32, I64, Array
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import reshape
from mortise.compiler.ir.tensor import Tensor, from_array
from mortise.ops.checks import checked_values
from mortise.ops.ml.features import ml_op
from mortise.ops.ml.hashing import look_up
from mortise.ops.ml.scores import require
from mortise.ops.table import Attributes, op

_NUMBERS = F32, F64, I16, I32, I64


@ml_op("OneHotEncoder", (F32,))
def one_hot_encoder(x: Tensor, *, cats_int64s: Sequence[int], zeros: int = 1) -> Tensor:
    """Floats are cut to integers. As in onnxruntime, a repeated category counts only at its end."""
    if not cats_int64s:
        raise InvalidArgument("it has no categories")
    count = len(cats_int64s)
    keys, numbers = np.array(cats_int64s, I64), np.arange(count, dtype=I32)
    places = look_up(x.cast(I64), keys[::-1], numbers[::-1], -1)
    places = where(x.is_nan(), -1, places) if x.dtype.kind == "f" else places
    if not zeros:
        problem = "a value is none of its categories, and zeros is 0"
        places = checked_values(places, lambda place: place < 0, problem)
    return reshape(places, (*x.shape, 1)).equals(from_array(numbers)).cast(F32)


def _pop_list(given: dict[str, Any], name: str) -> Array:
    kinds = {f"{name}_floats": F32, f"{name}_int64s": I64, f"{name}_tensor": None}
    lists = [np.asarray(given.pop(key), dtype) for key, dtype in kinds.items() if key in given]
    require(len(lists) == 1 and lists[0].dtype in _NUMBERS, f"it needs one list of numeric {name}")
    return lists[0].ravel()


def _mapping(attributes: Attributes) -> Attributes:
    given = dict(attributes)
    keys, values = _pop_list(given, "keys"), _pop_list(given, "values")
    require(len(keys) == len(values) > 0, f"it has {len(keys)} keys and {len(values)} values")
    given.pop("default_string", None)
    stated = {F32: given.pop("default_float", -0.0), I64: given.pop("default_int64", -1)}
    usual = np.array(stated.get(values.dtype, -0.0 if values.dtype == F64 else -1), values.dtype)
    default = given.pop("default_tensor", usual)
    is_fitting = default.size == 1 and default.dtype == values.dtype
    require(is_fitting, f"its default is not one {values.dtype}")
    return {**given, "keys": keys, "values": values, "default": default.item()}


@op("LabelEncoder", domain="ai.onnx.ml", since=4, dtypes=_NUMBERS, prepare=_mapping)
def label_encoder(x: Tensor, *, keys: Array, values: Array, default: float) -> Tensor:
    """As in onnxruntime, the first of equal keys counts."""
    if x.dtype != keys.dtype:
        raise InvalidArgument(f"its keys are {keys.dtype}, but its input is {x.dtype}")
    return look_up(x, keys, values, default)


@op("LabelEncoder", domain="ai.onnx.ml", since=2, dtypes=_NUMBERS, prepare=_mapping)
def label_encoder_without_nan(x: Tensor, *, keys: Array, values: Array, default: float) -> Tensor:
    """Before opset 2, its keys or its values are strings."""
    values = np.where(np.isnan(keys), default, values)
    return label_encoder(x, keys=keys, values=values, default=default)
