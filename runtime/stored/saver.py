"""Keeps a session's entry in the cache up to date, from a thread for which no run waits."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable

from mortise.compiler import cache
from mortise.providers.storable import NotStorable
from mortise.runtime.session import Session
from mortise.runtime.stored import file
from mortise.runtime.stored.pickling import pickled
from mortise.runtime.stored.recipe import Recipe

_QUIET_S = 1.0
"""It waits until nothing has been compiled for so long, since one variant often follows another."""
_POLL_S = 0.02


class Saver:
    """Its owner keeps it alive. Once the owner is gone or the program ends, it writes at once."""

    def __init__(self, owner: object, recipe: Recipe, session: Session, companion: object) -> None:
        """The `companion` is stored with the session."""
        self._owner, self._recipe, self._stored = weakref.ref(owner), recipe, (session, companion)
        self._due: float | None = None
        self._thread: threading.Thread | None = None
        self._moves = 0

    def start(self, *, is_stored: bool) -> None:
        """Call this after the session's first result."""
        session, request = self._stored[0], weakref.WeakMethod(self._request)
        self._moves = 0 if is_stored else session.recovery.moves
        for provider in session.providers:
            provider.counts.on_compilation = lambda: _call(request())
        if not is_stored or any(x.counts.compilations for x in session.providers):
            self._request()

    def _request(self) -> None:
        self._due = time.monotonic() + _QUIET_S
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._serve, name="mortise-saver", daemon=False)
            with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
                self._thread.start()

    def _serve(self) -> None:
        while (due := self._due) is not None:
            is_in_use = self._owner() is not None and threading.main_thread().is_alive()
            if is_in_use and time.monotonic() < due:
                time.sleep(_POLL_S)
                continue
            self._due = None
            try:
                self._save()
            except Exception as error:  # Whatever it is, it only costs the next start its time.
                cache.tell("info", f"a session is not kept in {cache.folder()}: {error}")

    def _save(self) -> None:
        recipe, recovery = self._recipe, self._stored[0].recovery
        content = pickled(self._stored, recipe.providers)
        # A passing fault, or one odd input, must not slow down all later starts.
        if recovery.has_met_a_fault or recovery.moves != self._moves:
            raise NotStorable("some of its nodes have moved to another provider")
        origin, is_secret = recipe.origin(), not recipe.is_public()
        cache.remove_abandoned()
        with cache.writing(recipe.key(), file.size_of(content), is_secret=is_secret) as entry:
            file.write(entry, origin, [content])
            recipe.origin()  # It raises if mapped data changed in the meantime.


def _call(function: Callable[[], object] | None) -> None:
    if function is not None:
        function()
