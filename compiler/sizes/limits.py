"""What no tensor may exceed, whether it is ever stored or not."""

from collections.abc import Sequence

from mortise.compiler.errors import InvalidArgument, TooLarge
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.symbolic import Size, product

MOST_AXES = 32
"""NumPy holds 64, and the interpreter needs some of those for the indices of sums."""

MOST_ELEMENTS = 1 << 39
"""Room for attention scores that fusion never stores, and far from overflowing 64 bits."""

MOST_SHAPE_TENSOR_ELEMENTS = 1 << 16
"""Of a tensor that gives axes or lengths. Each becomes a formula while compiling."""


def require_feasible(shape: Sequence[Size]) -> None:
    """Later runs are held to the limits too, by a guard."""
    if len(shape) > MOST_AXES:
        raise InvalidArgument(f"its result would have {len(shape)} axes; the limit is {MOST_AXES}")
    # The strides of an empty tensor have to fit as well.
    if guards.is_less(MOST_ELEMENTS, product(map(guards.or_one, shape))):
        raise TooLarge(
            f"its result would have the shape {guards.describe(shape)}; "
            f"the limit is {MOST_ELEMENTS:,} elements"
        )
