"""`mortise exec`."""

import builtins
import os
import pkgutil
import runpy
import shutil
import signal
import subprocess
import sys
import sysconfig
import traceback
import warnings
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from importlib.util import find_spec
from itertools import dropwhile
from pathlib import Path
from types import ModuleType
from typing import Annotated, NoReturn

import typer

import mortise
from mortise.adapters.takeover import children
from mortise.cli.shared import options
from mortise.system import host

PARSING = {"allow_interspersed_args": False}
"""Whatever follows the script is the script's."""

_SHOW_WARNING = warnings.showwarning
"""Python's own, which the other commands replace."""
_EXCEPT_HOOK = sys.excepthook
"""The one from before Typer sets its own."""
_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")
_LONGEST_SHEBANG = 4096


def exec(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file, or a command.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Its arguments.")] = None,
    providers: options.Providers = None,
    provider_options: options.ProviderOptions = None,
    module: Annotated[
        bool, typer.Option("--module", "-m", help="Run SCRIPT as a module, like python -m.")
    ] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Print each session's placement on stderr.")
    ] = False,
) -> None:
    """Run a Python program, unchanged, with its onnxruntime sessions on Mortise's providers.

    This also covers the child processes that the program starts.

    \b
    Examples:
      mortise exec transcribe.py talk.wav
      mortise exec -p opencl,simd --explain serve.py --port 8000
      mortise exec gunicorn --workers 4 app:server
      mortise exec -m piper --model voice.onnx --output-file hello.wav
    """
    requests = options.provider_requests(providers, provider_options)
    is_command = not Path(script).is_file()
    if module:
        sys.path.insert(0, str(Path.cwd()))
        if not find_spec(script.partition(".")[0]):
            raise mortise.NoSuchFile(f"there is no module {script!r}")
    else:
        script = _find(script)
    children.share(requests, explain=explain)
    if not module:
        if not _is_python(script, is_command=is_command):
            _run_apart(os.path.abspath(script), arguments or [])
        sys.path.insert(0, str(Path(script).resolve().parent))
    _run_here(script, arguments or [], module=module)


def _find(script: str) -> str:
    """A file, or else a command, such as one that was installed beside Mortise."""
    if Path(script).is_file():
        return script
    command = shutil.which(script) or shutil.which(script, path=sysconfig.get_path("scripts"))
    if command is None and not Path(script).exists():
        raise mortise.NoSuchFile(f"there is no script {script!r}, and no such command")
    return command or script


def _is_python(script: str, *, is_command: bool) -> bool:
    """Whether it is for this Python, unlike a shell script or another environment's command."""
    if script.endswith((".py", ".pyz")) or os.path.isdir(script) or not host.is_program(script):
        return True
    with open(script, "rb") as file:
        line = file.readline(_LONGEST_SHEBANG).decode(errors="surrogateescape").strip()
    if not line.startswith("#!"):
        return "\0" not in line and not script.lower().endswith((".bat", ".cmd"))
    if "python" not in line:
        return False
    home = Path(line.removeprefix("#!")).parent
    # Another environment's console scripts lie beside its interpreter, and need its packages.
    is_installed = is_command or home == Path(script).resolve().parent
    return home == Path(sys.executable).parent or not is_installed


def _run_here(script: str, arguments: list[str], *, module: bool) -> None:
    """In this process, which has imported Mortise already."""
    children.take_over()
    sys.argv = [script, *arguments]
    warnings.showwarning, sys.excepthook = _SHOW_WARNING, _EXCEPT_HOOK
    try:
        _run_as_main(script, module=module)
    except Exception as error:
        _show_failure(error)
        raise typer.Exit(1) from None


def _run_as_main(script: str, *, module: bool) -> None:
    """As Python itself does it.

    The public functions of `runpy` drop `__main__` when the script ends, though threads and exit
    handlers still pickle its classes, and spawn workers that import it.
    """
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    path = os.path.abspath(script)
    if module:
        runpy._run_module_as_main(script)  # type: ignore[attr-defined]
    elif pkgutil.get_importer(path) is not None:  # A folder or a zip file.
        sys.path.insert(0, path)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        kind = SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader
        loader = kind("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        # For a source file, `get_code` would leave a cache beside it.
        code = (
            loader.get_code("__main__")
            if kind is SourcelessFileLoader
            else compile(loader.get_data(path), path, "exec")
        )
        assert code is not None
        builtins.exec(code, vars(main))


def _run_apart(command: str, arguments: list[str]) -> NoReturn:
    """As a child process, which gets the signals that are meant for the program."""
    child = subprocess.Popen([command, *arguments], close_fds=False)

    def pass_on(number: int, _: object) -> None:
        if number != signal.SIGINT or not host.is_in_foreground():  # Ctrl-C reaches both processes.
            child.send_signal(number)

    for name in _PASSED_ON:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), pass_on)
    status = child.wait()
    raise typer.Exit(status if status >= 0 else 128 - status)


def _show_failure(error: Exception) -> None:
    """The program's own traceback, as Python would print it."""
    if sys.excepthook is not _EXCEPT_HOOK:  # The program has its own, such as a crash reporter.
        sys.excepthook(type(error), error, error.__traceback__)
        return
    report = traceback.TracebackException.from_exception(error)
    ours = (__file__, runpy.run_path.__code__.co_filename)
    report.stack[:] = dropwhile(lambda frame: frame.filename in ours, list(report.stack))
    report.print()
