"""How the compiler shares the process: with other threads, with forks, and with Ctrl-C."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from typing import Any

from mortise.system import host

_SWITCH_INTERVAL_S = 3e-4
_INTERRUPT_AGAIN_S = 0.01


class _CompilerLock:
    """It protects the shared caches. Compiling holds the GIL anyway, so it costs no parallelism."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        _make_forks_wait(self._lock)
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


@cache
def _make_forks_wait(lock: Any) -> None:
    # A fork takes locks in the reverse order of their registration. It must take this one before
    # that of `logging`, which a compiling thread may need.
    import_module("logging")
    host.hold_over_forks(lock)


compiling = _CompilerLock()


@contextmanager
def suited_to_compiling() -> Iterator[None]:
    """Pauses the garbage collector, which would walk the growing graph again and again, and lets
    other threads have the GIL sooner: those that run LLVM, and those that serve requests."""
    collecting, interval, hook = gc.isenabled(), sys.getswitchinterval(), sys.unraisablehook
    gc.disable()
    if is_first := interval > _SWITCH_INTERVAL_S:
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        sys.unraisablehook = partial(_keep_interrupts, hook)
    try:
        yield
    finally:
        if is_first:
            sys.setswitchinterval(interval)
            sys.unraisablehook = hook
        if collecting:
            gc.enable()


def _keep_interrupts(usual: Callable[[Any], object], unraisable: Any) -> None:
    """Python drops a Ctrl-C that arrives in a finaliser, and the compiler runs many of those."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(_INTERRUPT_AGAIN_S, host.interrupt).start()
    else:
        usual(unraisable)
