"""Carries the takeover into the processes that a program starts, and reports on all of them."""

import atexit
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from mortise.adapters import routing, session
from mortise.adapters.takeover import install
from mortise.providers import registry
from mortise.runtime.selection import Request

_SETTINGS = "MORTISE_EXEC"
_STARTUP_FOLDER = str(Path(__file__).with_name("startup"))


def share(requests: Sequence[Request], *, explain: bool) -> None:
    """Set the environment for this process and its descendants, and warn at exit if in vain."""
    markers = json.loads(os.environ.get(_SETTINGS, "{}")).get("markers", [])
    with contextlib.suppress(OSError):  # Without a temporary folder, only the warning is lost.
        markers.append(_make_marker())
    settings = {"providers": requests, "explain": explain, "markers": markers}
    os.environ[_SETTINGS] = json.dumps(settings)
    paths = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    others = [path for path in paths if path != _STARTUP_FOLDER]
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP_FOLDER, *others])


def _make_marker() -> str:
    """A file that the first process to use our kernels removes, so a later kill leaves none."""
    descriptor, marker = tempfile.mkstemp(prefix="mortise-exec-")
    with open(descriptor, "w") as file:
        file.write("No session has run on Mortise's kernels yet.\n")
    os.chmod(marker, 0o622)  # A server's workers may run as another user.
    atexit.register(_warn_if_unused, marker, os.getpid())
    return marker


def take_over(shared: str | None = None) -> None:
    """Call `install` with the settings that `share` left in the environment."""
    settings = json.loads(shared or os.environ[_SETTINGS])
    install(settings["providers"])
    routing.on_open[:] = [_explain] if settings["explain"] else []
    routing.on_first_run[:] = [lambda ran: _note_run(ran, settings["markers"])]


def _explain(opened: session.InferenceSession) -> None:
    title = "a model in memory" if opened._model_path is None else repr(str(opened._model_path))
    print(f"mortise: {title}\n{opened.get_placement()}", file=sys.stderr)


def _note_run(ran: session.InferenceSession, markers: Sequence[str]) -> None:
    waiting = list(filter(_is_waiting, markers))
    # The whole placement would have a stored session load its graphs.
    if waiting and ran._reason is None and ran._runtime.first_providers - {*registry.FALLBACKS}:
        for marker in waiting:
            with contextlib.suppress(OSError):
                os.truncate(marker, 0)  # Another user may do this much.
                os.remove(marker)


def _is_waiting(marker: str) -> bool:
    try:
        return os.path.getsize(marker) > 0
    except OSError:
        return False


def _warn_if_unused(marker: str, process: int) -> None:
    if os.getpid() != process:  # A forked child inherits the handlers.
        return
    if _is_waiting(marker):
        print(
            "warning: no session ran on Mortise's kernels; `mortise exec --explain` says where "
            "each session's nodes go",
            file=sys.stderr,
        )
    with contextlib.suppress(OSError):
        os.remove(marker)
