"""Evaluates small integer tensors to symbolic sizes, so that shape arithmetic needs no kernels."""

import itertools
import operator
from collections.abc import Callable
from functools import reduce

from mortise.compiler.compilation import Compilation, current
from mortise.compiler.dtypes import BOOL, I32, I64, INTEGERS
from mortise.compiler.errors import TooLarge
from mortise.compiler.ir import scalar
from mortise.compiler.ir.interpreter import interpret, is_static
from mortise.compiler.ir.movement import replaced
from mortise.compiler.ir.scalar import Const, Expr, Load, NonNegative, Rewriter, SizeValue
from mortise.compiler.ir.tensor import Concat, Input, Map, Reduce, Tensor, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.limits import MOST_SHAPE_TENSOR_ELEMENTS
from mortise.compiler.sizes.symbolic import Size, maximum, minimum

_MOST_TERMS = 16
"""A longer reduction is data, not shape arithmetic."""
_DEEPEST = 40
"""Keeps within Python's stack; a longer chain is computed by a kernel instead."""

_EXACT: dict[str, Callable[..., Size]] = {"add": operator.add, "subtract": operator.sub}
_EXACT |= {"multiply": operator.mul, "negate": operator.neg, "maximum": maximum, "minimum": minimum}


class NeedsData(Exception):
    """The tensor's elements are not known until kernels have run."""

    def __init__(self, tensor: Tensor, read: int) -> None:
        """`read` is the key under which `Compilation.computed_shapes` should supply them."""
        self.tensor, self.read = tensor, read


class _Unknown(Exception):
    pass


def read_sizes(tensor: Tensor) -> list[Size]:
    """The elements of an integer tensor, in row-major order. May raise `NeedsData`."""
    compilation = current()
    read = next(compilation.shape_reads)
    tensor = compilation.computed_shapes.get(read, tensor)
    if guards.is_less(MOST_SHAPE_TENSOR_ELEMENTS, tensor.size):
        raise TooLarge(
            f"it is given {guards.hint(tensor.size):,} sizes or axes; "
            f"the limit is {MOST_SHAPE_TENSOR_ELEMENTS:,}"
        )
    ranges = [range(guards.pin(length)) for length in tensor.shape]
    evaluator = _ShapeEvaluator(compilation)
    try:
        return [_size(evaluator.resolve(tensor[at])) for at in itertools.product(*ranges)]
    except _Unknown:
        if is_static(tensor):
            return [int(value) for value in interpret([tensor])[0].flat]
        raise NeedsData(tensor, read) from None


def kept(tensor: Tensor) -> Tensor:
    """For a costly tensor on the way to `read_sizes`, which the next stage is then given."""
    compilation = current()
    read = next(compilation.shape_reads)
    if (given := compilation.computed_shapes.get(read)) is None:
        return compilation.kept.setdefault(read, tensor)
    for lengths in zip(given.shape, tensor.shape, strict=True):
        guards.require_equal(*lengths, "the lengths in two stages")
    return tabulate(tensor.shape, given.__getitem__)


class _ShapeEvaluator:
    def __init__(self, compilation: Compilation) -> None:
        self._read_input, self._known = compilation.read_input, compilation.shape_values
        self._depth = 0

    def resolve(self, expr: Expr) -> Expr:
        return Rewriter(visit=self._visit)(expr)

    def _visit(self, expr: Expr) -> Expr:
        if isinstance(expr, Const | SizeValue):
            return expr
        if any(isinstance(x, NonNegative) for x in expr.operands):
            return self.resolve(expr)  # Simplifying a comparison has only just made that test.
        if expr not in self._known:
            if self._depth > _DEEPEST:
                raise _Unknown
            self._depth += 1
            try:
                self._known[expr] = self._load(expr) if isinstance(expr, Load) else _fold(expr)
            finally:
                self._depth -= 1
        return self._known[expr]

    def _load(self, load: Load) -> Expr:
        tensor, at = load.tensor, load.sizes
        match tensor.form:
            case Map(body):
                return self.resolve(scalar.substitute(body, tensor.position, at))
            case Concat(pieces, axis):
                index = at[axis]
                for piece in pieces:
                    if guards.is_less(index, piece.shape[axis]):
                        return self.resolve(piece[replaced(at, axis, index)])
                    index -= piece.shape[axis]
            case Reduce(body, combine, (inner,)):
                if isinstance(inner.extent, int) and inner.extent <= _MOST_TERMS:
                    old = (*tensor.position, inner)
                    terms = [scalar.substitute(body, old, (*at, n)) for n in range(inner.extent)]
                    return self.resolve(reduce(lambda a, b: a.call(combine, b), terms))
            case Input(number) if tensor.dtype in INTEGERS or tensor.dtype == BOOL:
                # A symbolic position, such as a loop's `offsets[i]`, would compile once per value.
                position = tuple(index for index in at if isinstance(index, int))
                if len(position) == len(at):
                    return _typed(self._read_input(number, position), load)
        raise _Unknown


def _size(expr: Expr) -> Size:
    """Resolved integers are a constant, a size, or a size cast to their type."""
    if expr.operation == "cast":
        expr = expr.operands[0]
    if isinstance(expr, SizeValue):
        return expr.sizes[0]
    if isinstance(expr, Const) and not isinstance(expr.value, float):
        return int(expr.value)
    raise _Unknown


def _typed(size: Size, like: Expr) -> Expr:
    if like.dtype == BOOL:
        return scalar.constant(not guards.is_equal(size, 0), BOOL)
    if like.dtype not in (I32, I64):
        return scalar.size_value(guards.pin(size)).cast(like.dtype)
    limit = 1 << (8 * like.dtype.itemsize - 1)
    if guards.is_less(size, -limit) or not guards.is_less(size, limit):
        size = guards.pin(size)  # It wraps round, which no formula does.
    return scalar.size_value(size).cast(like.dtype)


def _fold(expr: Expr) -> Expr:
    """An operation on resolved operands."""
    if isinstance(expr, NonNegative):
        return scalar.constant(not guards.is_less(expr.sizes[0], 0), BOOL)
    if expr.dtype not in INTEGERS and expr.dtype != BOOL:
        raise _Unknown
    sizes = [_size(operand) for operand in expr.operands]
    a, b = sizes[0], sizes[-1]
    match expr.operation:
        case name if name in _EXACT:
            return _typed(_EXACT[name](*sizes), expr)
        case "cast":
            return _typed(a, expr)
        case "abs":
            return _typed(-a if guards.is_less(a, 0) else a, expr)
        case "less":
            return scalar.constant(guards.is_less(a, b), BOOL)
        case "less_equal":
            return scalar.constant(not guards.is_less(b, a), BOOL)
        case "equal" | "not_equal":
            return scalar.constant(guards.is_equal(a, b) == (expr.operation == "equal"), BOOL)
        case "divide" | "remainder" if guards.is_less(0, b):
            quotient = -(-a // b) if guards.is_less(a, 0) else a // b
            return _typed(quotient if expr.operation == "divide" else a - quotient * b, expr)
        case "checked" if not guards.is_less(a, 0) and guards.is_less(a, expr.sizes[0]):
            return scalar.size_value(a)
    raise _Unknown
