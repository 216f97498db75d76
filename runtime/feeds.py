"""Checks the caller's values against the inputs that the model declares."""

from typing import Any

import numpy as np

from mortise.compiler.dtypes import Array, DType
from mortise.compiler.errors import InvalidArgument
from mortise.providers import ValueType


class InputCheck:
    def __init__(self, name: str, declared: ValueType) -> None:
        self._name = name
        self._declared = declared
        self._dtype = declared.dtype
        self._accepted_shape: tuple[int, ...] | None = None

    def __call__(self, value: Any) -> Any:
        """The value as providers take it."""
        if type(value) is np.ndarray and value.dtype is self._dtype:
            if value.shape != self._accepted_shape:
                self._check_shape(value.shape)
                self._accepted_shape = value.shape
            return value
        return self._convert(value, self._declared)

    def _convert(self, value: Any, wanted: ValueType) -> Any:
        if wanted.kind == "optional" and wanted.element:
            return None if value is None else self._convert(value, wanted.element)
        if wanted.kind == "sequence" and wanted.element:
            if not isinstance(value, list | tuple):
                raise self._error(f"is {_kind_of(value)}", f"a list, for {wanted}")
            return [self._convert(item, wanted.element) for item in value]
        if wanted.dtype is None:
            return value
        array = self._array(value, wanted.dtype)
        if wanted is self._declared:
            self._check_shape(array.shape)
        return array

    def _array(self, value: Any, dtype: DType) -> Array:
        if isinstance(value, list | tuple | int | float):
            try:
                return np.array(value, dtype)
            except (ValueError, TypeError, OverflowError) as error:
                raise self._error(f"cannot become an array ({error})", f"{dtype}") from None
        if not isinstance(value, np.ndarray | np.generic):
            raise self._error(f"is {_kind_of(value)}", f"a NumPy array of {dtype}")
        array = np.asarray(value)
        is_text = dtype.hasobject and array.dtype.kind in "US"
        if not is_text and array.dtype.newbyteorder("=") != dtype:
            module = "np" if dtype.isbuiltin == 1 else "ml_dtypes"
            advice = "strings" if dtype.hasobject else f"{dtype}; use .astype({module}.{dtype})"
            raise self._error(f"is {array.dtype}", advice)
        return (array.astype(str) if is_text else array).astype(dtype, copy=False)

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        wanted = self._declared.shape
        if not wanted:  # Exporters declare a scalar where they mean that they do not know.
            return
        pairs = zip(shape, wanted, strict=False)
        if len(shape) != len(wanted) or any(isinstance(n, int) and n != got for got, n in pairs):
            axes = ", ".join("?" if length is None else str(length) for length in wanted)
            raise self._error(f"has the shape {list(shape)}", f"[{axes}]")

    def _error(self, found: str, wanted: str) -> InvalidArgument:
        return InvalidArgument(f"input {self._name!r} {found}, but the model wants {wanted}")


def _kind_of(value: object) -> str:
    return (
        "None"
        if value is None
        else f"a {type(value).__module__}.{type(value).__name__}".replace("builtins.", "")
    )
