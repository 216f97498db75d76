"""A model's inputs: read from files, or generated."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from mortise.adapters.examples import dimension_names, feeds_like
from mortise.adapters.metadata import NodeArg
from mortise.adapters.session import InferenceSession
from mortise.cli.shared.display import printable, say, working
from mortise.cli.shared.input_files import read_all
from mortise.cli.shared.options import assignments
from mortise.compiler.dtypes import Array
from mortise.compiler.errors import Fail, InvalidArgument

_NAMES_SHOWN = 3

InputFiles = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="FILE",
        help="An .npz or .json file of named inputs, or NAME=FILE with an .npy, .json or image "
        "file. Missing inputs are generated.",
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


class Feeds(dict[str, Array]):
    generated: Sequence[NodeArg] = ()
    """The inputs that were made up."""


def gather_feeds(
    session: InferenceSession, files: Sequence[str] | None, dimensions: Sequence[str] | None
) -> Feeds:
    """Read the inputs of `--input`, generate the others, and describe those on stderr."""
    declared = session.get_inputs()
    given = read_all(files, declared)
    missing = [argument for argument in declared if argument.name not in given]
    known = {x.name: given[x.name] for x in declared if x.name in given}
    example = known | sizes_given(dimensions, missing)
    try:
        feeds = Feeds(given | feeds_like(example, declared, free_length=1))
    except InvalidArgument as error:
        raise InvalidArgument(f"{error}; give it with --input") from None
    feeds.generated = missing
    alike = defaultdict(list)
    for argument in missing:
        alike[_described(argument, feeds[argument.name])].append(argument.name)
    for description, names in alike.items():
        say(printable(f"Generated input {_some(names)}: {description}"), err=True)
    return feeds


def _described(argument: NodeArg, array: Array) -> str:
    shape = "x".join(map(str, array.shape)) or "scalar"
    if None in argument.shape:
        return f"{array.dtype} {shape} (--dim {argument.name}={shape} sets its shape)"
    free = ", ".join(n for n in argument.shape if isinstance(n, str))
    return f"{array.dtype} {shape}" + f" (--dim sets its free dimensions: {free})" * bool(free)


def _some(names: Sequence[str]) -> str:
    """A decoder has dozens of inputs."""
    more = len(names) - _NAMES_SHOWN
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + f" and {more} more" * (more > 0)


def sizes_given(entries: Sequence[str] | None, inputs: Sequence[NodeArg]) -> dict[str, Any]:
    """A shape for each of the inputs that the entries name, and a length for each dimension."""
    axes, names = dimension_names(inputs), [argument.name for argument in inputs]
    sizes: dict[str, Any] = {}
    for name, text in assignments(entries, "--dim").items():
        if not inputs:
            raise InvalidArgument(f"--dim cannot set {name!r}, because no input is generated")
        if name not in axes and name not in names:
            raise InvalidArgument(
                f"--dim cannot set {name!r}: the generated inputs are {names}, "
                f"and their free dimensions are {axes}"
            )
        parts = text.lower().split("x")
        if not all(map(str.isdecimal, parts)) or (len(parts) > 1 and name not in names):
            wanted = "a shape such as 1x128" if name in names else "a non-negative integer"
            raise InvalidArgument(f"--dim {name!r} takes {wanted}, not {text!r}")
        sizes[name] = int(parts[0]) if name in axes and not parts[1:] else list(map(int, parts))
    return sizes


def first_run(session: InferenceSession, feeds: Feeds) -> list[Any]:
    with working("compiling the kernels and running the model"):
        return run_explained(session, feeds)


def run_explained(session: InferenceSession, feeds: Feeds) -> list[Any]:
    try:
        return session.run(None, feeds)
    except (InvalidArgument, Fail) as error:
        if not feeds.generated:
            raise
        names, axes = _some([x.name for x in feeds.generated]), dimension_names(feeds.generated)
        free = f" Their free dimensions are {axes}." if axes else ""
        raise InvalidArgument(
            f"{error}\nThe inputs [{names}] were generated, and may not suit the model. "
            f"Give real ones with --input, or other sizes with --dim.{free}"
        ) from None
