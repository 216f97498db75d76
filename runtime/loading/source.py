"""Reads a model's bytes, and says what they are if they are no model."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from mortise.compiler.errors import InvalidProtobuf, NoSuchFile, Unsupported
from mortise.compiler.lazy import LazyModule
from mortise.runtime.loading.limits import MOST_NESTING

if TYPE_CHECKING:
    import onnx
    from google.protobuf import message

    from mortise.runtime.loading import wire
else:
    onnx = LazyModule("onnx")
    message = LazyModule("google.protobuf.message")
    wire = LazyModule("mortise.runtime.loading.wire")

Source = str | os.PathLike[str] | bytes

_LOOKALIKES = {
    b"version https://git-lfs": "is a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"<": "is a web page; download the raw file instead",
    b"PK\x03\x04": "is a zip archive or a PyTorch checkpoint; unpack or export it first",
}


class NeedsOnnxruntime(Unsupported):
    """The model uses a feature that only a whole onnxruntime session has."""


class Stored(NamedTuple):
    proto: onnx.ModelProto
    payloads: list[bytes | None]
    """The raw data of each of the graph's initializers, which `proto` is without."""
    path: Path | None


def read_model(source: Source) -> Stored:
    if isinstance(source, bytes):
        return _parse(io.BytesIO(source), "the model", None)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a model is a path or bytes, not {type(source).__name__}")
    path = Path(source)
    try:
        with path.open("rb") as file:
            whole = file if file.seekable() else io.BytesIO(file.read())
            return _parse(whole, repr(str(path)), path.absolute())
    except OSError as error:
        raise NoSuchFile(f"cannot read the model {str(path)!r}: {error.strerror}") from None


def is_ort_format(start: bytes) -> bool:
    return start[4:8] == b"ORTM"


def _parse(file: BinaryIO, what: str, path: Path | None) -> Stored:
    if is_ort_format(file.read(8)):
        raise NeedsOnnxruntime(f"{what} is in onnxruntime's own .ort format")
    try:
        model, payloads = wire.parse_model(file)
        if model.HasField("graph"):
            return Stored(model, payloads, path)
    except message.DecodeError as error:
        if "depth" in str(error).lower():
            raise Unsupported(f"{what} is nested more than {MOST_NESTING} deep") from None
    file.seek(0)
    start = file.read(200)
    guesses = [guess for prefix, guess in _LOOKALIKES.items() if start.lstrip().startswith(prefix)]
    problem = "is not an ONNX model, or is cut short" if start else "is empty"
    raise InvalidProtobuf(f"{what} {guesses[0] if guesses else problem}")
