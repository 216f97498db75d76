"""Encoders of numeric categories."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mortise.compiler.dtypes import F32, F64, I16, I32, I64, Array
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import reduce, reshape
from mortise.compiler.ir.procedures import arange
from mortise.compiler.ir.scalar import Expr, constant, trusted_position
from mortise.compiler.ir.tensor import Tensor, elementwise, from_array
from mortise.ops.checks import checked_values
from mortise.ops.ml.features import ml_op
from mortise.ops.ml.scores import require
from mortise.ops.table import Attributes, op

_NUMBERS = F32, F64, I16, I32, I64
_DENSE_SPAN = 1 << 14
"""Whole keys that lie this close together index a table directly, which spares the search."""


@ml_op("OneHotEncoder", (F32,))
def one_hot_encoder(x: Tensor, *, cats_int64s: Sequence[int], zeros: int = 1) -> Tensor:
    """Floats are cut to integers. As in onnxruntime, a repeated category counts only at its end."""
    if not cats_int64s:
        raise InvalidArgument("it has no categories")
    column = reshape(x, (*x.shape, 1))
    hits = column.cast(I64).equals(from_array(np.array(cats_int64s, I64)))
    if x.dtype.kind == "f":
        hits = hits & ~column.is_nan()
    last = {category: place for place, category in enumerate(cats_int64s)}
    if len(last) < len(cats_int64s):
        places = from_array(np.array([last[category] for category in cats_int64s], I64))
        hits = hits & places.equals(arange(len(cats_int64s)))
    y = hits.cast(F32)
    if zeros:
        return y
    problem = "a value is none of its categories, and zeros is 0"
    return y * checked_values(reduce("add", y, [x.rank]), lambda n: n.equals(0), problem)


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
    # This keeps the first of equal keys, as onnxruntime does, and sorts NaN last.
    keys, firsts = np.unique(keys, return_index=True)
    return {**given, "keys": keys, "values": values[firsts], "default": default.item()}


def _element(table: Array, position: Expr) -> Expr:
    return from_array(table)[trusted_position(position, len(table)),]


def _indexed(x: Expr, keys: Array, values: Array, default: float) -> Expr:
    first, last = keys[0].item(), keys[-1].item()
    table = np.full(int(last - first) + 1, default, values.dtype)
    table[keys.astype(I64) - int(first)] = values
    inside = where((x >= first) & (x <= last), x, first).cast(I32)
    found = _element(table, inside - int(first))
    return where(inside.cast(x.dtype).equals(x), found, default)


def _searched(x: Expr, keys: Array, values: Array, default: float) -> Expr:
    position, count = constant(0, I32), len(keys)
    while half := count // 2:
        position = where(_element(keys, position + half) <= x, position + half, position)
        count -= half
    return where(_element(keys, position).equals(x), _element(values, position), default)


@op("LabelEncoder", domain="ai.onnx.ml", since=2, dtypes=_NUMBERS, prepare=_mapping)
def label_encoder(x: Tensor, *, keys: Array, values: Array, default: float) -> Tensor:
    """Before opset 2 its keys or its values are strings. NaN equals no key."""
    if x.dtype != keys.dtype:
        raise InvalidArgument(f"its keys are {keys.dtype}, but its input is {x.dtype}")
    wide = keys.astype(F64)
    is_whole = (abs(wide) < 1 << 24).all() and (wide == wide.round()).all()
    look_up = _indexed if is_whole and wide[-1] - wide[0] < _DENSE_SPAN else _searched
    return elementwise(lambda value: look_up(value, keys, values, default), x)


@op("LabelEncoder", domain="ai.onnx.ml", since=4, dtypes=_NUMBERS, prepare=_mapping)
def label_encoder_with_nan(x: Tensor, *, keys: Array, values: Array, default: float) -> Tensor:
    y = label_encoder(x, keys=keys, values=values, default=default)
    return where(x.is_nan(), values[-1].item(), y) if np.isnan(keys[-1]) else y
