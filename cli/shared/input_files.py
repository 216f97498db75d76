"""Reads inputs from NumPy's files, JSON and images, and gives them the types that a model wants."""

import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mortise.adapters.metadata import NodeArg
from mortise.cli.shared.display import printable, say
from mortise.compiler.dtypes import Array, DType
from mortise.compiler.errors import InvalidArgument
from mortise.providers import ValueType

_IMAGES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
_IMAGE_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read_all(files: Sequence[str] | None, declared: Sequence[NodeArg]) -> dict[str, Array]:
    return {name: x for entry in files or () for name, x in _read(entry, declared).items()}


def _read(entry: str, declared: Sequence[NodeArg]) -> dict[str, Array]:
    name, _, file = ("", "", entry) if Path(entry).exists() else entry.partition("=")
    name, file = (name, file) if file else ("", name)
    inputs, suffix = {argument.name: argument for argument in declared}, Path(file).suffix.lower()

    def only_input() -> str:
        if not name and len(inputs) != 1:
            raise InvalidArgument(
                f"say which of {list(inputs)} is in {file!r}: --input NAME={file}"
            )
        return name or next(iter(inputs))

    def known(key: str) -> NodeArg:
        if key not in inputs:
            raise InvalidArgument(f"input {key!r} was given, but the model wants {list(inputs)}")
        return inputs[key]

    try:
        if suffix in _IMAGES:
            return {only_input(): _image(file, known(only_input()))}
        content = _json(file) if suffix == ".json" else _arrays(file)
    except OSError as error:
        raise InvalidArgument(f"cannot read {file!r}: {error.strerror or error}") from None
    if isinstance(content, dict) and name:
        raise InvalidArgument(f"{file!r} names its own arrays: leave out '{name}='")
    named = content if isinstance(content, dict) else {only_input(): content}
    # A name that is not declared may be that of an initializer, which the session judges.
    return {k: converted(x, inputs[k]) if k in inputs else np.asarray(x) for k, x in named.items()}


def _arrays(file: str) -> Array | dict[str, Array]:
    try:
        with open(file, "rb") as stream:
            content = np.load(stream, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InvalidArgument(
            f"{file!r} is not a complete .npy or .npz of plain arrays, nor a .json or image file"
        ) from None


def _json(file: str) -> Any:
    try:
        return json.loads(Path(file).read_bytes())
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{file!r} is not valid JSON: {error}") from None


def converted(value: Any, argument: NodeArg) -> Array:
    """Floats may be rounded. Any other change of a value is refused."""
    title, wanted = f"input {argument.name!r}", ValueType.parse(argument.type).dtype
    try:
        array = np.asarray(value)
    except ValueError:
        raise InvalidArgument(f"the lists of {title} differ in length") from None
    if wanted is None or wanted.hasobject or array.dtype == wanted:
        return array
    if array.dtype.kind in "OSUc":
        raise InvalidArgument(
            f"{title} holds text, a null or a complex number, but the model wants {wanted}"
        )
    with np.errstate(all="ignore"):
        result = array.astype(wanted)
        may_round = "float" in wanted.name and "float" in array.dtype.name
        kept = np.isfinite(result) == np.isfinite(array) if may_round else result == array
    if not kept.all():
        example = array[~kept].flat[0]
        raise InvalidArgument(f"{title} holds {example}, but the model wants {wanted}")
    if isinstance(value, np.ndarray):  # JSON's numbers have no type to convert from.
        say(printable(f"Converted {title} from {array.dtype} to {wanted}."), err=True)
    return result


def _image(file: str, argument: NodeArg) -> Array:
    from PIL import Image, ImageOps

    shape, dtype = argument.shape[-3:], ValueType.parse(argument.type).dtype
    if len(argument.shape) not in (3, 4) or dtype is None or dtype.hasobject:
        raise InvalidArgument(
            f"input {argument.name!r} is a {argument.type} {argument.shape}, which is no image"
        )
    channels_last = shape[2] in _IMAGE_MODES and shape[0] not in _IMAGE_MODES
    channels, height, width = (shape[2], *shape[:2]) if channels_last else shape
    if isinstance(channels, int) and channels not in _IMAGE_MODES:
        raise InvalidArgument(f"input {argument.name!r} has {channels} channels, unlike an image")
    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
    except Image.DecompressionBombError as error:
        raise InvalidArgument(f"{file!r} is too large: {error}") from None
    mode = _IMAGE_MODES[channels if isinstance(channels, int) else 3]
    size = _size_for(image.size, (width, height))
    if image.mode[0] in "FI":  # Pillow would clip these deep greys to bytes, and not scale them.
        greys = np.asarray(image, np.float32) / (1 if image.mode == "F" else 65535)
        if not ((greys >= 0) & (greys <= 1)).all():
            raise InvalidArgument(f"{file!r} has values beyond black and white; give an .npy file")
        greys = np.asarray(Image.fromarray(greys).resize(size), float).clip(0, 1)
        pixels = 255 * np.dstack([np.ones_like(greys) if band == "A" else greys for band in mode])
    else:
        pixels = np.atleast_3d(np.asarray(image.convert(mode).resize(size)))
    pixels = pixels if channels_last else pixels.transpose(2, 0, 1)
    batch = [n if isinstance(n, int) else 1 for n in argument.shape[:-3]]
    array, values = _scaled(np.broadcast_to(pixels, (*batch, *pixels.shape)), dtype)
    note = f"Read {file!r} as {mode}, {dtype} {'x'.join(map(str, array.shape))}, from {values}."
    say(printable(f"{note} For any other preprocessing, give an .npy file."), err=True)
    return array


def _size_for(own: tuple[int, int], wanted: Sequence[object]) -> tuple[int, int]:
    """A side that the model leaves free keeps its proportion to the other."""
    sides = list(zip(own, wanted, strict=True))
    scale = next((n / side for side, n in sides if isinstance(n, int)), 1)
    width, height = (n if isinstance(n, int) else max(round(side * scale), 1) for side, n in sides)
    return width, height


def _scaled(pixels: Array, dtype: DType) -> tuple[Array, str]:
    if "float" in dtype.name:
        return np.ascontiguousarray(pixels / 255, dtype), "0 to 1"
    if dtype == np.int8:
        return np.ascontiguousarray(pixels.round().astype(int) - 128, dtype), "-128 to 127"
    return np.ascontiguousarray(pixels.round(), dtype), "0 to 255"
