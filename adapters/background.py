"""Compiles a session on another thread, while onnxruntime answers its runs."""

import contextlib
import copy
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mortise.adapters.opening import Opened
from mortise.compiler import progress
from mortise.compiler.process import compiling
from mortise.providers.run_state import AmendedRun

Outcome = Opened | Exception


class Background:
    def __init__(
        self, load: Callable[[], Opened], finish: Callable[["Background", Outcome], None]
    ) -> None:
        """`finish` is a method, which is called once unless its object has gone."""
        self._load, self._finish = load, weakref.WeakMethod(finish)
        self._opened: Opened | None = None
        self._pending: list[dict[str, Any]] = []
        self._shapes: object = None
        self._thread: threading.Thread | None = None
        self._is_over = False

    def offer(self, feeds: Mapping[str, Any]) -> None:
        """Compile for inputs like these, which onnxruntime has just accepted."""
        if (shapes := {name: _shape_of(x) for name, x in feeds.items()}) != self._shapes:
            self._shapes = shapes
            self._pending[:] = [{name: _copied(x) for name, x in feeds.items()}]
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self.work, name="mortise-compiler", daemon=False)
            with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
                self._thread.start()

    def work(self) -> None:
        """On any thread. It returns once the session has switched, or never will."""
        # With the lock, a fork never leaves its child with a model that is half loaded.
        with compiling, progress.hidden():
            if self._is_over:
                return
            try:
                with AmendedRun(cancelled=self._is_needless, copies=None, events=None):
                    outcome: Outcome = self._compiled()
            except Exception as error:
                outcome = error
            self._is_over = True
            if not self._is_needless() and (finish := self._finish()):
                finish(self, outcome)

    def _is_needless(self) -> bool:
        return self._finish() is None or not threading.main_thread().is_alive()

    def _compiled(self) -> Opened:
        """It goes on with the latest inputs until they need nothing new, as a decoder's do."""
        self._opened = self._opened or self._load()
        session, counted = self._opened[0], 0
        while self._pending:
            session.run(None, self._pending.pop())
            before, counted = counted, sum(x.counts.compilations for x in session.providers)
            if counted == before:
                break
        return self._opened


def _shape_of(value: Any) -> object:
    shape = getattr(value, "shape", None)
    return shape() if callable(shape) else shape


def _copied(value: Any) -> Any:
    """The caller may write to its inputs again."""
    if hasattr(value, "numpy"):
        with contextlib.suppress(Exception):  # An `OrtValue` may hold what is no array.
            return np.array(value.numpy())
        return value
    return copy.deepcopy(value)
