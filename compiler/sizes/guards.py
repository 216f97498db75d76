"""Questions about symbolic sizes, answered for the run that is being compiled.

If the answer cannot be proved for all sizes, it is taken from that run and recorded as a guard in
the current compilation's `GuardSet`. Later runs reuse the code if they pass all of its guards.
"""

from collections.abc import Sequence

from mortise.compiler.compilation import current
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.sizes.nesting import depth_of
from mortise.compiler.sizes.symbolic import (
    Size,
    SymInt,
    iterations_in,
    maximum,
    minimum,
    nonnegative,
)

_DEEPEST_LENGTH = 16
"""Formulas are walked by recursion, and each strided slice of a chain can add a level."""


def hint(size: Size) -> int:
    """The size in the run being compiled. It records no guard, so results must not depend on it."""
    return size if isinstance(size, int) else current().guards.hint(size)


def describe(shape: Sequence[Size]) -> str:
    return str([hint(size) for size in shape])


def invalid(template: str, *parts: str | Size | Sequence[Size]) -> InvalidArgument:
    """An error whose message has a text, a size or a shape of this run in place of each `{}`."""

    def shown(x: str | Size | Sequence[Size]) -> object:
        if isinstance(x, int | SymInt):
            return hint(x)
        return x if isinstance(x, str) else describe(x)

    return InvalidArgument(template.format(*map(shown, parts)))


def is_equal(a: Size, b: Size) -> bool:
    difference = a - b
    if isinstance(difference, int):
        return difference == 0
    if nonnegative(difference - 1) or nonnegative(-difference - 1):
        return False
    answer = hint(difference) == 0
    current().guards.record(difference, "==" if answer else "!=")
    return answer


def is_less(a: Size, b: Size) -> bool:
    if nonnegative(a - b):
        return False
    if nonnegative(b - a - 1):
        return True
    answer = hint(a - b) < 0
    current().guards.record(a - b, "<" if answer else ">=")
    return answer


def clamp(size: Size, low: Size, high: Size) -> Size:
    """The size limited to a range. Unless they are relaxed, guards decide it."""
    guards = current().guards
    if guards.relaxation.choices and not is_iterated(size):
        return maximum(minimum(size, high), low)
    size = high if (is_above := is_less(high, size)) else size
    guards.choices += is_above, (is_below := is_less(size, low))
    return low if is_below else size


def is_iterated(size: Size) -> bool:
    """Whether the size changes between the iterations of a loop."""
    return not isinstance(size, int) and bool(current().guards.loop_guards and iterations_in(size))


def may_stay_zero(length: Size) -> bool:
    """Whether a length needs no guard, because the same code serves it when it is 0."""
    if is_iterated(length):
        return not is_less(length, 0)
    relaxation = current().guards.relaxation
    return relaxation.zeros and nonnegative(length) and length not in relaxation.nonzero


def or_one(length: Size) -> Size:
    """The length, or 1 in a run where it is 0."""
    return maximum(length, 1) if length != 0 and may_stay_zero(length) else length or 1


def shortened(length: Size) -> Size:
    """A length that is known to be positive, as a symbol of its own if its formula is too deep."""
    if isinstance(length, int) or depth_of(length) <= _DEEPEST_LENGTH or is_iterated(length):
        return length
    return current().guards.name(length)


def pin(size: Size) -> int:
    """Specialise on the size and return its value. Any other value compiles another variant."""
    value = hint(size)
    is_equal(size, value)
    return value


def require_equal(a: Size, b: Size, what: str) -> Size:
    """The simpler of two sizes that must agree."""
    if not is_equal(a, b):
        raise invalid("{} differ: {} and {}", what, a, b)
    return b if isinstance(b, int) else a
