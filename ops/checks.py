"""Checks of an operator's inputs, whose errors say what was given and what was wanted."""

from collections.abc import Callable, Sequence

from mortise.compiler.compilation import current
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.scalar import Expr, checked
from mortise.compiler.ir.tensor import Tensor, broadcast_shapes, elementwise
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size


def require_rank(x: Tensor, what: str, least: int, most: int | None = None) -> None:
    if x.rank < least or (most is not None and x.rank > most):
        bounded = " to ".join(map(str, sorted({least, most or least})))
        wanted = f"{least} or more" if most is None else bounded
        raise guards.invalid("{} has the shape {}, not rank {}", what, x.shape, wanted)


def require_shape(x: Tensor, shape: Sequence[Size], what: str) -> None:
    if x.rank != len(shape) or not all(map(guards.is_equal, x.shape, shape)):
        raise guards.invalid("{} has the shape {}, not {}", what, x.shape, shape)


def require_count(found: int, wanted: int, what: str) -> None:
    if found != wanted:
        raise InvalidArgument(f"{found} {what} were given, not {wanted}")


def broadcast_one_way(x: Tensor, shape: Shape, what: str) -> Tensor:
    """`x` itself, once it is sure that broadcasting it to `shape` does not enlarge that."""
    joined = broadcast_shapes(shape, x.shape)
    if len(joined) > len(shape) or not all(map(guards.is_equal, joined, shape)):
        raise guards.invalid(
            "{} has the shape {}, which does not broadcast to {}", what, x.shape, shape
        )
    return x


def divided(length: Size, divisor: int, problem: str) -> Size:
    """The exact quotient. The two `{}` in `problem` stand for the length and the divisor."""
    if divisor < 1 or not guards.is_equal(length % divisor, 0):
        raise guards.invalid(problem, length, divisor)
    return length // divisor


def require_together(first: Tensor | None, second: Tensor | None, what: str) -> None:
    if (first is None) != (second is None):
        raise InvalidArgument(f"{what} have to be given together")


def check_message(text: str) -> str:
    """The message for a check that is made while the model runs."""
    return f"{current().origin}: {text}"


def checked_values(x: Tensor, is_wrong: Callable[[Expr], Expr], problem: str) -> Tensor:
    """The tensor itself, but a run fails if it uses an element that is wrong."""
    message = check_message(problem)
    return elementwise(lambda v: v + checked(is_wrong(v), 1, message).cast(v.dtype), x)
