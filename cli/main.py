"""Gathers the commands: a module `cli/NAME.py` with a function `NAME` is the command NAME.

Its `PARSING`, if it has one, is the command's context settings.
"""

import importlib
import pkgutil
from typing import Annotated

import typer

import mortise
from mortise import cli
from mortise.cli.shared.display import launch, say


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

    Nodes are run by providers: simd (Mortise's CPU kernels), opencl (its GPU kernels), and
    the fallbacks cpu (onnxruntime) and reference (onnx.reference), which run what is left.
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
    launch(application(), "mortise")
