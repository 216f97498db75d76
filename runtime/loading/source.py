"""Reads a model's bytes, and says what they are if they are no model."""

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from mortise.compiler.errors import InvalidProtobuf, NoSuchFile

Source = str | os.PathLike[str] | bytes

_LOOKALIKES = {
    b"version https://git-lfs": "is a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"<": "is a web page; download the raw file instead",
    b"PK\x03\x04": "is a zip archive or a PyTorch checkpoint; unpack or export it first",
}


def read_model(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    """The model, and its path if it has one."""
    if isinstance(source, bytes):
        return _parse(source, "the model"), None
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a model is a path or bytes, not {type(source).__name__}")
    path = Path(source)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise NoSuchFile(f"cannot read the model {str(path)!r}: {error.strerror}") from None
    return _parse(content, repr(str(path))), path.absolute()


def _parse(content: bytes, what: str) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(content)
        if model.HasField("graph"):
            return model
    except DecodeError:
        pass
    start = content[:200].lstrip()
    guesses = [guess for prefix, guess in _LOOKALIKES.items() if start.startswith(prefix)]
    problem = "is not an ONNX model, or is cut short" if content else "is empty"
    raise InvalidProtobuf(f"{what} {guesses[0] if guesses else problem}")
