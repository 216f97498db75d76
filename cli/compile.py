"""`mortise compile`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from mortise.adapters.compiled_models import NATIVE, compile_model
from mortise.adapters.metadata import NodeArg
from mortise.adapters.store import SUFFIX
from mortise.cli.shared import inputs, options
from mortise.cli.shared.display import say
from mortise.cli.shared.input_files import read_all
from mortise.providers.simd.native.target import NAMED_TARGETS

_TARGETS = ", ".join(sorted(NAMED_TARGETS))


def compile(
    model: options.Model,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="By default the model's name with .mortise, here."),
    ] = None,
    examples: Annotated[
        list[str] | None,
        typer.Option(
            "--example",
            "-e",
            metavar="SIZES|FILE",
            help="One run to prepare for: sizes such as batch=8,x=8x128, or a file of inputs.",
        ),
    ] = None,
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            metavar="CPU,...",
            help=f"The CPUs to compile for: {NATIVE} (this one, and the default), {_TARGETS}.",
        ),
    ] = None,
    files: inputs.InputFiles = None,
    dimensions: inputs.Dimensions = None,
    providers: options.Providers = None,
) -> None:
    """Compile a model into a file that sessions map, so that they start without compiling.

    All of --input and --dim together are one more example.

    \b
    Examples:
      mortise compile resnet50.onnx -o resnet50.mortise
      mortise compile minilm.onnx -e batch_size=1 -e batch_size=8 --target avx2,avx512-vnni,neon
    """
    requests = options.provider_requests(providers, None)
    declared = options.open_session(model, requests).get_inputs()
    given = [_example(entry, declared) for entry in examples or ()]
    if files or dimensions:
        given.append(read_all(files, declared) | inputs.sizes_given(dimensions, declared))
    names = [name.strip() for entry in targets or [NATIVE] for name in entry.lower().split(",")]
    path = output or Path(model.stem + SUFFIX)
    compile_model(model, path, *given, targets=names, providers=requests)
    say(f"Wrote {path} ({path.stat().st_size / 1e6:,.1f} MB) for {', '.join(names)}.")
    folder = ", or its folder in MORTISE_COMPILED_DIR" * (path.suffix == SUFFIX)
    say(f"To use it, name it in the config entry session.compiled_model{folder}.")


def _example(entry: str, declared: Sequence[NodeArg]) -> dict[str, Any]:
    if "=" not in entry or Path(entry).is_file():
        return read_all([entry], declared)
    return inputs.sizes_given([entry], declared)
