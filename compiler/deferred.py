"""Marks the attributes that a stored session reads from its file only when they are first used.

They are those that only compiling, explaining or recovering needs, such as graphs. An object that
is reachable both with and without them comes back as two equal objects.
"""

from collections.abc import Callable
from typing import Any, TypeVar

C = TypeVar("C", bound=type)

FETCH = "_fetch_deferred"
"""The attribute of a loaded object that holds a function, which gives the others by name."""


class _Deferred:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, kind: type) -> Any:
        if instance is None:
            return self
        state = vars(instance)
        return state.setdefault(self._name, state[FETCH]()[self._name])


def deferring(*names: str) -> Callable[[C], C]:
    def mark(kind: C) -> C:
        for name in names:
            setattr(kind, name, _Deferred(name))
        kind._deferred = names  # type: ignore[attr-defined]
        return kind

    return mark


def state_of(instance: object, *, without: tuple[str, ...] = ()) -> dict[str, Any]:
    """Its attributes, with the deferred ones."""
    deferred = {name: getattr(instance, name) for name in getattr(instance, "_deferred", ())}
    state = vars(instance) | deferred
    return {name: value for name, value in state.items() if name not in (FETCH, *without)}
