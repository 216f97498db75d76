"""Gathers the commands: the function `NAME` in the module `cli/NAME.py` is the command NAME.

If the module defines `PARSING`, that becomes the command's context settings.
"""

import importlib
import pkgutil
from typing import Annotated

import typer

import mortise
from mortise import cli
from mortise.cli.shared.display import run_app, say


def _show_version(asked: bool) -> None:
    if asked:
        say(f"mortise {mortise.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version)
    ] = False,
) -> None:
    """Run ONNX models on kernels that are generated for the model and for this machine.

    Mortise's providers are simd, for the CPU, and opencl, for GPUs. What they
    cannot run falls back to cpu (onnxruntime) or reference (onnx.reference).
    """


def application() -> typer.Typer:
    app = typer.Typer(callback=_root, no_args_is_help=True, add_completion=False)
    for module in pkgutil.iter_modules(cli.__path__):
        if not module.ispkg and module.name != "main":
            source = importlib.import_module(f"{cli.__name__}.{module.name}")
            parsing = getattr(source, "PARSING", None)
            app.command(context_settings=parsing)(getattr(source, module.name))
    return app


def main() -> None:
    run_app(application(), "mortise")
