"""Caches pure functions of interned objects, while one graph is being compiled.

A model's layers repeat, and so does nearly all of the compiler's algebra.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_MOST_ENTRIES = 1 << 15
_memos: list[Any] = []


def memoised(function: F) -> F:
    _memos.append(lru_cache(_MOST_ENTRIES, typed=True)(function))
    return cast(F, _memos[-1])


@contextmanager
def memo_scope() -> Iterator[None]:
    """Empties the caches when the block ends, because an entry can keep a model's weights alive.

    It also pauses the garbage collector, which would walk the growing graph again and again.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        for memo in _memos:
            memo.cache_clear()
        if collecting:
            gc.enable()
