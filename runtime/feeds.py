"""Checks the caller's values against the inputs and outputs that the model declares."""

from collections.abc import Callable, Collection, Mapping
from operator import countOf
from typing import Any

import numpy as np

from mortise.compiler.arrays import Array, DType
from mortise.compiler.errors import InvalidArgument
from mortise.providers import Tensor, ValueType, stock
from mortise.providers.run_state import record_copy
from mortise.providers.tensors.bound import require_ready


class Wrapped:
    """The base of an adapter's own type of value, which is fed as its content."""

    content: Any


def _plainly_wrong(message: str) -> InvalidArgument:
    error = InvalidArgument(message)
    vars(error)["is_refused_by_onnxruntime"] = True
    return error


def is_refused_by_onnxruntime(error: Exception) -> bool:
    """Whether the error is about a feed's name, element type or shape, which it checks too."""
    return "is_refused_by_onnxruntime" in vars(error)


def check_names(feeds: object, required: Mapping[str, ValueType], allowed: Collection[str]) -> None:
    if not isinstance(feeds, Mapping):
        example = ", ".join(f"{name!r}: ..." for name in required)
        raise InvalidArgument(
            f"feeds come as a dict by name, such as {{{example}}}, not as {_kind_of(feeds)}"
        )
    for name in feeds:
        if name not in allowed and feeds[name] is not None:  # onnxruntime skips those too.
            raise _plainly_wrong(f"input {name!r} was given, but the model wants {list(required)}")
    for name, known in required.items():
        if name not in feeds and known.kind != "optional":
            raise _plainly_wrong(
                f"input {name!r} is missing: {list(feeds)} came, but the model wants "
                f"{list(required)}"
            )


def check_target(name: str, target: Tensor, made: ValueType, *, now: bool = True) -> None:
    """Unless it is to be written `now`, the target may still be mapped or lack memory."""
    if made.dtype is None or target.dtype != made.dtype:
        raise InvalidArgument(f"output {name!r} is a {made}, but is bound to {target}")
    if now:
        require_ready(target, f"output {name!r}", written=True)


class InputCheck:
    def __init__(self, name: str, declared: ValueType) -> None:
        self._name = name
        self._title = f"input {name!r}"
        self._declared = declared
        self._fixed = [(n, x) for n, x in enumerate(declared.shape or ()) if isinstance(x, int)]
        self._is_text = declared.dtype is not None and declared.dtype.hasobject
        self.dtype = None if self._is_text else declared.dtype
        """An array of this type needs no conversion."""
        self.last_shape: tuple[int, ...] | None = None
        """The last that was allowed."""

    def __call__(self, value: Any) -> Any:
        """The value as the runtime takes it."""
        if isinstance(value, Wrapped):
            value = value.content
        elif stock.is_value(value):
            value = stock.from_value(value)
        if isinstance(value, Tensor) and self.dtype is not None:
            require_ready(value, self._title)
            if value.dtype != self.dtype:
                raise self._error(f"is {value}", str(self.dtype))
        elif type(value) is not np.ndarray or value.dtype is not self.dtype:
            return self._convert(value, self._declared)
        if value.shape != self.last_shape:
            self._check_shape(value.shape)
        return value

    def allows(self, shape: tuple[int, ...]) -> bool:
        # Exporters declare a scalar where they mean that they do not know.
        if (wanted := self._declared.shape) and len(shape) != len(wanted):
            return False
        for axis, length in self._fixed:
            if shape[axis] != length:
                return False
        self.last_shape = shape
        return True

    def equivalent(self, array: Array) -> Array | None:
        """The array as the runtime takes it, if it has the right elements under another dtype.

        That is so for strings, and for an array that was pickled, which has a copy of its dtype.
        """
        if not self._is_text:
            return array if self.dtype is not None and array.dtype == self.dtype else None
        if array.dtype.kind == "U":
            return array.astype(object)
        return array if _holds_only_strings(array) else None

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
                return self._as_text(np.array(value, dtype))
            except (ValueError, TypeError, OverflowError) as error:
                raise self._error(f"cannot become an array ({error})", f"{dtype}") from None
        if not hasattr(value, "__array__"):
            raise self._error(f"is {_kind_of(value)}", f"a NumPy array of {dtype}")
        array = np.asarray(value)
        is_text = dtype.hasobject and array.dtype.kind in "US"
        if not is_text and array.dtype.newbyteorder("=") != dtype:
            module = "np" if dtype.isbuiltin == 1 else "ml_dtypes"
            advice = "strings" if dtype.hasobject else f"{dtype}; use .astype({module}.{dtype})"
            kind = _plainly_wrong if array.dtype.kind in "biuf" else InvalidArgument
            raise self._error(f"is {array.dtype}", advice, kind)
        if not array.dtype.isnative:
            record_copy(self._name, array.nbytes, "its byte order is not this machine's")
        return self._as_text(array.astype(dtype, copy=False))

    def _as_text(self, array: Array) -> Array:
        """Of an array of objects, bytes are decoded, and others are printed as by onnxruntime."""
        if not array.dtype.hasobject or _holds_only_strings(array):
            return array
        try:
            texts = [x.decode() if isinstance(x, bytes) else str(x) for x in array.flat]
        except UnicodeDecodeError as error:
            raise self._error(f"holds other bytes ({error})", "strings, or UTF-8") from None
        return np.array(texts, object).reshape(array.shape)

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if not self.allows(shape):
            axes = ", ".join("?" if n is None else str(n) for n in self._declared.shape or ())
            raise self._error(f"has the shape {list(shape)}", f"[{axes}]", _plainly_wrong)

    def _error(
        self, found: str, wanted: str, kind: Callable[[str], InvalidArgument] = InvalidArgument
    ) -> InvalidArgument:
        return kind(f"{self._title} {found}, but the model wants {wanted}")


def _holds_only_strings(array: Array) -> bool:
    return array.dtype.kind == "O" and countOf(map(type, array.flat), str) == array.size


def _kind_of(value: object) -> str:
    name = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
    return "None" if value is None else f"a {name}"
