"""Shows on a terminal how far a long compilation has come."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from contextvars import ContextVar

_PATIENCE_S = 1.5
_PAUSE_S = 0.5
"""Stages that follow one another within this time count as one compilation."""
_REFRESH_S = 0.1
_CLEAR_LINE = f"\r{' ' * 60}\r"
"""Windows' older consoles have no escape sequences."""

_is_hidden = ContextVar("is_hidden", default=False)


class _Line:
    """Only the thread that is compiling uses it."""

    began = ended = drawn = -_PAUSE_S
    is_open = is_drawn = False


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    token = _is_hidden.set(True)
    try:
        yield
    finally:
        _is_hidden.reset(token)


@contextlib.contextmanager
def shown() -> Iterator[None]:
    if time.monotonic() - _Line.ended > _PAUSE_S:
        _Line.began = time.monotonic()
    _Line.is_open = not _is_hidden.get() and _is_wanted()
    try:
        yield
    finally:
        if _Line.is_drawn:
            _write(_CLEAR_LINE)
        _Line.ended, _Line.is_open, _Line.is_drawn = time.monotonic(), False, False


def report(what: str, done: int, total: int) -> None:
    if _Line.is_open:
        now = time.monotonic()
        if now - _Line.began >= _PATIENCE_S and now - _Line.drawn >= _REFRESH_S:
            _Line.drawn, _Line.is_drawn = now, True
            _write(f"{_CLEAR_LINE}[mortise] {what} {done}/{total} ({now - _Line.began:.0f} s)")


def _is_wanted() -> bool:
    if os.environ.get("MORTISE_PROGRESS") != "0" and os.environ.get("TERM") != "dumb":
        with contextlib.suppress(AttributeError, ValueError):  # It may be None, or closed.
            return sys.stderr.isatty()
    return False


def _write(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(text, end="", file=sys.stderr, flush=True)
