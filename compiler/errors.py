"""The errors that Mortise raises. An `except` for onnxruntime's counterpart catches them too.

Inheriting from onnxruntime's classes would mean importing it, which most programs never need. But a
program that names those classes has imported it. So once it is loaded, each new error is an
instance of a subclass that has both bases, much as `OSError(2, ...)` is a `FileNotFoundError`.
"""

from __future__ import annotations

import copyreg
import sys
from functools import cache
from typing import TYPE_CHECKING, Any, Self

from mortise.compiler.lazy import LazyModule

if TYPE_CHECKING:
    import pkgutil
else:
    pkgutil = LazyModule("pkgutil")

ONNXRUNTIME_NATIVE = "onnxruntime.capi.onnxruntime_pybind11_state"


class ProviderWarning(UserWarning):
    """A provider that was asked for cannot run here, or has failed. The session goes on."""


class MortiseError(Exception):
    """The base of every error that Mortise raises on purpose."""

    def __new__(cls, *arguments: object) -> Self:
        kind: type[Self] = cls if isinstance(cls, _Combined) else catchable_as(cls)
        return super().__new__(kind, *arguments)


class InvalidArgument(MortiseError, ValueError):
    """The caller's inputs or options are wrong."""


class TooLarge(InvalidArgument):
    """A size exceeds a sanity limit. No other provider is tried, since none could hold it."""


class NoSuchFile(MortiseError, FileNotFoundError):
    """The model, or data that it points to, is not there."""


class InvalidProtobuf(MortiseError):
    """The bytes are not an ONNX model."""


class InvalidGraph(MortiseError):
    """The model breaks the rules of ONNX."""


class Unsupported(MortiseError, NotImplementedError):
    """The model is valid, but the allowed providers cannot run it."""


class Fail(MortiseError, RuntimeError):
    """A provider failed while it compiled or ran a partition."""


class DeviceFault(Fail):
    """The device failed, not the model or its inputs, so another provider may take the nodes."""

    inputs_intact = False
    """Whether it is certain that no in-place update of an input had begun."""


class Declined(Exception):
    """Tells the runtime that a provider cannot run its partition, and that another one may.

    Callers never see it: if no provider takes over, they get `error`.
    """

    def __init__(self, error: Exception, value: str | None = None) -> None:
        """`value` is an output of the node that is at fault, if that is known."""
        super().__init__(error, value)
        self.error, self.value = error, value


_COUNTERPARTS = {
    DeviceFault: "EPFail",
    Fail: "Fail",
    InvalidArgument: "InvalidArgument",
    InvalidGraph: "InvalidGraph",
    InvalidProtobuf: "InvalidProtobuf",
    NoSuchFile: "NoSuchFile",
    Unsupported: "NotImplemented",
}


class _Combined(type):
    """The metaclass of those subclasses. Each compares and pickles as the class that it extends."""

    def __eq__(cls, other: object) -> bool:
        return _original(cls) is _original(other)

    def __hash__(cls) -> int:
        return hash(_original(cls))


copyreg.pickle(
    _Combined, lambda cls: (pkgutil.resolve_name, (f"{cls.__module__}:{cls.__qualname__}",))
)


def catchable_as(ours: type[MortiseError], *others: type[Exception]) -> Any:
    """A class like ours that also inherits from the others, and from onnxruntime's if loaded."""
    bases = list(others)
    if native := sys.modules.get(ONNXRUNTIME_NATIVE):
        bases += (getattr(native, n) for kind, n in _COUNTERPARTS.items() if issubclass(ours, kind))
    ours = _original(ours)
    missing: list[Any] = [base for base in dict.fromkeys(bases) if not issubclass(ours, base)]
    return _combine(ours, *missing) if missing else ours


@cache
def _combine(ours: type, *others: type) -> type:
    names = {"__module__": ours.__module__, "__qualname__": ours.__qualname__}
    return _Combined(ours.__name__, (ours, *others), names)


def _original(kind: Any) -> Any:
    return kind.__bases__[0] if isinstance(kind, _Combined) else kind


class OutOfRoom(Exception):
    """A loop needs memory for more iterations. Its stage then runs again, with more."""


class IncompleteProgram(Exception):
    """A program lacks usable kernels for this run, and has changed no input. It is built again."""


FROM_ZERO, FROM_EITHER_END = "\0from zero", "\0from either end"
"""A check's message ends with one of these if the value that it checks is an index."""


def failed_check(message: str, found: tuple[int, int] | None) -> InvalidArgument:
    """`found` has the value that the kernel has checked, and its bound."""
    text = message.removesuffix(FROM_ZERO).removesuffix(FROM_EITHER_END)
    if found is None or text == message:
        return InvalidArgument(text)
    index, length = found
    lowest = -length if message.endswith(FROM_EITHER_END) else 0
    index += lowest if index < 0 else 0  # The kernel had added the length.
    allowed = f"it has to lie from {lowest} to {length - 1}" if length else "the axis is empty"
    return InvalidArgument(f"{text}: it is {index}, and {allowed}")
