"""The state of one compilation.

Whoever drives a compilation creates the object, passes it on and makes it `active`. Operators are
plain functions from tensors to tensors, and `a + b` has no place for an extra argument, so the code
beneath them finds the object through `current()`. That is the compiler's only context variable.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TYPE_CHECKING, Self

from mortise.compiler.sizes.guard_set import GuardSet
from mortise.compiler.sizes.symbolic import Size

if TYPE_CHECKING:  # The IR is built on this module, which only stores its objects.
    from mortise.compiler.ir.scalar import Expr
    from mortise.compiler.ir.tensor import Tensor

NESTING_LIMIT = 6
"""The window partitions and pixel shuffles of real models take up to 4, with symbolic sizes."""

_current: ContextVar[Compilation] = ContextVar("compilation")


def _no_input(number: int, position: tuple[int, ...]) -> Size:
    raise AssertionError("a compilation of constants has no input to read")


@dataclass(frozen=True, eq=False)
class Compilation:
    """The defaults suit tensors that depend only on constants.

    A block that needs another value in a field activates a copy, which shares the tables.
    """

    guards: GuardSet = field(default_factory=GuardSet)
    """The symbolic sizes, and all that has been assumed about them."""
    read_input: Callable[[int, tuple[int, ...]], Size] = _no_input
    """Gives one element of an integer input as a size, from the input's number and a position."""
    nesting_limit: int = NESTING_LIMIT
    """How deeply the divisions in an index may nest before a view is stored instead."""
    origin: str = ""
    """The nodes that new tensors are attributed to, for messages and profiles but not for code."""
    shape_reads: Iterator[int] = field(default_factory=count)
    """Numbers the current node's calls of `read_sizes` and `kept`."""
    computed_shapes: Mapping[int, Tensor] = field(default_factory=dict)
    """By that number, the tensors that an earlier stage has computed for the current node."""
    kept: dict[int, Tensor] = field(default_factory=dict)
    """Likewise, those that the next stage should be given if the current node has to wait."""
    shape_values: dict[Expr, Expr] = field(default_factory=dict)
    """The elements of shape tensors that have been evaluated so far."""
    shared_maps: dict[object, Tensor] = field(default_factory=dict)
    """The table of `tensor.shared`."""

    @contextmanager
    def active(self) -> Iterator[Self]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def for_node(self, computed_shapes: Mapping[int, Tensor]) -> Self:
        return replace(self, shape_reads=count(), computed_shapes=computed_shapes, kept={})


def current() -> Compilation:
    """The active compilation, or else a blank one, which is enough for sizes without symbols."""
    return _current.get(None) or Compilation()


def attributed_to(origin: str) -> AbstractContextManager[Compilation]:
    """Within the block, new tensors and run-time checks have this origin."""
    now = current()
    return (now if now.origin == origin else replace(now, origin=origin)).active()
