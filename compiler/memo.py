"""Caches pure functions of interned objects, while one graph is being compiled.

A model's layers repeat, and so does nearly all of the compiler's algebra.
"""

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar, cast

from mortise.system import host

F = TypeVar("F", bound=Callable[..., Any])

_MOST_ENTRIES = 1 << 15
_SWITCH_INTERVAL_S = 3e-4
_memos: list[Any] = []

# Compiling holds the GIL anyway, so this lock costs no parallelism. It protects the shared caches.
compiling = threading.RLock()
host.hold_over_forks(compiling)


def memoised(function: F) -> F:
    _memos.append(lru_cache(_MOST_ENTRIES, typed=True)(function))
    return cast(F, _memos[-1])


@contextmanager
def memo_scope() -> Iterator[None]:
    """Empties the caches when the block ends, because an entry can keep a model's weights alive.

    It also pauses the garbage collector, which would walk the growing graph again and again. And
    it lets other threads have the GIL sooner: those that run LLVM, and those that serve requests.
    """
    collecting, interval = gc.isenabled(), sys.getswitchinterval()
    gc.disable()
    if hurries := interval > _SWITCH_INTERVAL_S:
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
    try:
        yield
    finally:
        for memo in _memos:
            memo.cache_clear()
        if hurries:
            sys.setswitchinterval(interval)
        if collecting:
            gc.enable()
