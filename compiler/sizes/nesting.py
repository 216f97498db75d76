"""How deeply a formula's divisions and comparisons may nest before a tensor is stored instead.

Each reshape in a chain of views divides the results of the last one's divisions. Without a limit,
the formula, its compile time and the integers within it would all grow with the chain's length.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from mortise.compiler.memo import memoised
from mortise.compiler.sizes.symbolic import OPERATIONS, Size, varies

_DEEPEST = 6
"""The window partitions and pixel shuffles of real models take up to 4, with symbolic sizes."""

_limit: ContextVar[int] = ContextVar("nesting", default=_DEEPEST)


@memoised
def nesting(size: Size) -> int:
    """The longest path through the divisions, minima and maxima that a kernel has to compute."""
    if isinstance(size, int):
        return 0
    compound = (atom for atom in size.atoms if type(atom) in OPERATIONS and varies(atom))
    return max((1 + max(map(nesting, atom.operands)) for atom in compound), default=0)


@memoised
def depth_of(size: Size) -> int:
    """The same for all of the formula, with the parts that the host computes."""
    if isinstance(size, int):
        return 0
    compound = (atom for atom in size.atoms if type(atom) in OPERATIONS)
    return max((1 + max(map(depth_of, atom.operands)) for atom in compound), default=0)


def is_allowed(depth: int) -> bool:
    return depth <= _limit.get()


@contextmanager
def without_nesting() -> Iterator[None]:
    """Within the block, every tensor whose positions are divided or compared is stored."""
    token = _limit.set(0)
    try:
        yield
    finally:
        _limit.reset(token)
