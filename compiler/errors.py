"""What Mortise raises. The names are onnxruntime's, and its classes catch these too."""

import sys
from typing import Self


class MortiseError(Exception):
    """The base of every error that Mortise raises on purpose."""

    def __new__(cls, *arguments: object) -> Self:
        # Whoever names onnxruntime's classes has imported it, and nobody else should have to.
        theirs = sys.modules.get("onnxruntime.capi.onnxruntime_pybind11_state")
        if theirs is not None:
            for ours, name in list(_counterparts.items()):  # Two threads may both get here.
                ours.__bases__ = tuple(dict.fromkeys((*ours.__bases__, getattr(theirs, name))))
            _counterparts.clear()
        return super().__new__(cls, *arguments)


class InvalidArgument(MortiseError, ValueError):
    """The caller's inputs or options are wrong."""


class TooLarge(InvalidArgument):
    """A size is past a limit that guards against absurd ones, so no other provider tries it."""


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
    """Whether it is sure that an update of an input in place had not begun."""


class Declined(Exception):
    """Tells the runtime that a provider cannot run its partition, and that another one may.

    Callers never see it: if no provider takes over, they get `error`.
    """

    def __init__(self, error: Exception, value: str | None = None) -> None:
        """`value` is an output of the node that is at fault, if that is known."""
        super().__init__(error, value)
        self.error, self.value = error, value


_counterparts: dict[type[MortiseError], str] = {
    DeviceFault: "EPFail",
    Fail: "Fail",
    InvalidArgument: "InvalidArgument",
    InvalidGraph: "InvalidGraph",
    InvalidProtobuf: "InvalidProtobuf",
    NoSuchFile: "NoSuchFile",
    Unsupported: "NotImplemented",
}
"""The classes of onnxruntime's that have yet to become bases of ours."""
