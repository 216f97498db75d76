"""`mortise exec`."""

import runpy
import sys
import traceback
from importlib.util import find_spec
from itertools import dropwhile
from pathlib import Path
from typing import Annotated, Any

import typer

import mortise
from mortise.cli.shared import options
from mortise.cli.shared.display import say

PARSING = {"allow_interspersed_args": False}
"""Whatever follows the script is the script's."""


def exec(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="For the script.")] = None,
    providers: options.Providers = None,
    provider_options: options.ProviderOptions = None,
    module: Annotated[
        bool, typer.Option("--module", "-m", help="SCRIPT is a module, as for python -m.")
    ] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say on stderr where each session's nodes go.")
    ] = False,
) -> None:
    """Run a Python program, unchanged, with its onnxruntime sessions on Mortise's providers.

    \b
    Examples:
      mortise exec transcribe.py talk.wav
      mortise exec -p opencl,simd --explain serve.py --port 8000
      mortise exec -m piper --model voice.onnx --output-file hello.wav
    """
    requests = options.provider_requests(providers, provider_options)
    sys.path.insert(0, str(Path.cwd() if module else Path(script).resolve().parent))
    if not (find_spec(script.partition(".")[0]) if module else Path(script).exists()):
        raise mortise.NoSuchFile(f"there is no {'module' if module else 'script'} {script!r}")
    mortise.install(requests)
    if explain:
        _explain_sessions()
    sys.argv = [script, *(arguments or ())]
    try:
        if module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    except Exception as error:
        _show_failure(error)
        raise typer.Exit(1) from None


def _explain_sessions() -> None:
    create = mortise.InferenceSession.__init__

    def explaining(session: mortise.InferenceSession, *args: Any, **kwargs: Any) -> None:
        create(session, *args, **kwargs)
        say(f"mortise: {session._model_path or 'a model in memory'!s}", err=True)
        say(session.get_placement(), err=True)

    mortise.InferenceSession.__init__ = explaining  # type: ignore[method-assign, assignment]


def _show_failure(error: Exception) -> None:
    """The program's own traceback, as Python would print it."""
    report = traceback.TracebackException.from_exception(error)
    ours = (__file__, runpy.run_path.__code__.co_filename)
    report.stack[:] = dropwhile(lambda frame: frame.filename in ours, list(report.stack))
    report.print()
