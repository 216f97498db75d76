"""A model's inputs: read from NumPy's files, or generated."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from mortise.adapters.examples import made_up
from mortise.adapters.metadata import NodeArg
from mortise.adapters.session import InferenceSession
from mortise.cli.shared.display import printable, say, working
from mortise.cli.shared.options import assignments
from mortise.compiler.dtypes import Array
from mortise.compiler.errors import InvalidArgument

Feeds = Mapping[str, Array]

InputFiles = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="FILE",
        help="An .npz file of named inputs, or NAME=FILE.npy. Missing inputs are generated.",
    ),
]
Dimensions = Annotated[
    list[str] | None,
    typer.Option(
        "--dim",
        "-d",
        metavar="NAME=SIZE",
        help="The size of a generated input's free dimension (batch=8), or its shape (x=8x128).",
    ),
]


def gather_feeds(
    session: InferenceSession, files: Sequence[str] | None, dimensions: Sequence[str] | None
) -> dict[str, Array]:
    """Read the inputs of `--input`, generate the others, and describe those on stderr."""
    declared = session.get_inputs()
    feeds = read_all(files, declared)
    missing = [argument for argument in declared if argument.name not in feeds]
    sizes = _sizes_in(feeds, declared) | _sizes_given(dimensions, missing)
    random = np.random.default_rng(0)
    for argument in missing:
        array = feeds[argument.name] = made_up(argument, _shape(argument, sizes), random)
        shape = "x".join(map(str, array.shape)) or "scalar"
        free = ", ".join(str(n or "?") for n in argument.shape if not isinstance(n, int))
        note = f" (--dim sets its free dimensions: {free})" if free else ""
        say(printable(f"Generated input {argument.name!r}: {array.dtype} {shape}{note}"), err=True)
    return feeds


def read_all(files: Sequence[str] | None, declared: Sequence[NodeArg]) -> dict[str, Array]:
    return {name: x for entry in files or () for name, x in _read(entry, declared).items()}


def _read(entry: str, declared: Sequence[NodeArg]) -> dict[str, Array]:
    name, _, file = ("", "", entry) if Path(entry).exists() else entry.rpartition("=")
    try:
        with open(file, "rb") as stream:
            content = np.load(stream, allow_pickle=False)
            arrays = content if isinstance(content, np.ndarray) else dict(content)
    except OSError as error:
        raise InvalidArgument(f"cannot read {file!r}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InvalidArgument(f"{file!r} is not a complete .npy or .npz of plain arrays") from None
    if isinstance(arrays, dict):
        if name:
            raise InvalidArgument(f"{file!r} names its own arrays: leave out '{name}='")
        return arrays
    names = [argument.name for argument in declared]
    if not name and len(names) != 1:
        raise InvalidArgument(f"say which of {names} is in {file!r}: --input NAME={file}")
    return {name or names[0]: arrays}


def _sizes_in(feeds: Feeds, declared: Sequence[NodeArg]) -> dict[str, list[int]]:
    """The given inputs' named dimensions. A generated input, such as a mask, has to match them."""
    return {
        axis: [size]
        for argument in declared
        if argument.name in feeds
        for axis, size in zip(argument.shape, np.shape(feeds[argument.name]), strict=False)
        if isinstance(axis, str)
    }


def _sizes_given(entries: Sequence[str] | None, missing: Sequence[NodeArg]) -> dict[str, list[int]]:
    axes = {axis: None for argument in missing for axis in argument.shape if isinstance(axis, str)}
    names = [argument.name for argument in missing]
    sizes = {}
    for name, text in assignments(entries, "--dim").items():
        if name not in axes and name not in names:
            raise InvalidArgument(
                f"--dim cannot set {name!r}: the generated inputs are {names}, "
                f"and their free dimensions are {list(axes)}"
            )
        parts = text.split("x")
        if not all(map(str.isdecimal, parts)) or (len(parts) > 1 and name not in names):
            wanted = "a shape such as 1x128" if name in names else "a non-negative integer"
            raise InvalidArgument(f"--dim {name!r} takes {wanted}, not {text!r}")
        sizes[name] = list(map(int, parts))
    return sizes


def _shape(argument: NodeArg, sizes: Mapping[str, list[int]]) -> list[int]:
    if argument.name in sizes and argument.name not in argument.shape:
        return sizes[argument.name]
    return [n if isinstance(n, int) else sizes.get(n or "", [1])[0] for n in argument.shape]


def first_run(session: InferenceSession, feeds: Feeds) -> list[Any]:
    with working("compiling the kernels and running the model"):
        return session.run(None, feeds)
