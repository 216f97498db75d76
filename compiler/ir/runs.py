"""What tells one run from the next, for operators that must not repeat themselves."""

from collections.abc import Callable
from contextvars import ContextVar

from mortise.compiler.sizes.symbolic import Size

source: ContextVar[Callable[[], Size]] = ContextVar("run_number")


def run_number() -> Size:
    """1 in a partition's first run, and one more in each that follows."""
    return source.get()()
