"""Caches pure functions of interned objects, while one graph is being compiled.

A model's layers repeat, and so does nearly all of the compiler's algebra.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar, cast

from mortise.compiler.process import suited_to_compiling

F = TypeVar("F", bound=Callable[..., Any])

_MOST_ENTRIES = 1 << 15
_memos: list[Any] = []


def memoised(function: F) -> F:
    _memos.append(lru_cache(_MOST_ENTRIES, typed=True)(function))
    return cast(F, _memos[-1])


@contextmanager
def memo_scope() -> Iterator[None]:
    """Empties the caches when the block ends, because an entry can keep a model's weights alive."""
    with suited_to_compiling():
        try:
            yield
        finally:
            for memo in _memos:
                memo.cache_clear()
