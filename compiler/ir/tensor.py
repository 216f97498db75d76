"""Tensors, and the forms that define them.

A form's expressions are written over the tensor's own `position`, whose indices are numbered by
axis. Indices that a form sums over are numbered after those.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from mortise.compiler.compilation import current
from mortise.compiler.dtypes import COMPUTABLE, Array, DType, Number, highest, lowest
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir import scalar
from mortise.compiler.ir.arithmetic import Arithmetic, where
from mortise.compiler.ir.scalar import Const, Expr, Load, NonNegative, Result, SizeValue
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape, loop_indices
from mortise.compiler.sizes.limits import MOST_ELEMENTS, require_feasible
from mortise.compiler.sizes.nesting import is_allowed, nesting
from mortise.compiler.sizes.symbolic import Index, Size, flag, maximum, product, total, varies
from mortise.compiler.weights import Weight

_serial_numbers = itertools.count()


class Form:
    """How a tensor's elements come about."""

    def sources(self) -> Iterable[Tensor]:
        return ()


@dataclass(eq=False)
class Input(Form):
    number: int


@dataclass(eq=False)
class Constant(Form):
    weight: Weight


@dataclass(eq=False)
class Pointwise(Form):
    """A form that one expression describes."""

    body: Expr

    @cached_property
    def exprs(self) -> list[Expr]:
        return scalar.walk(self.body)

    @cached_property
    def loads(self) -> list[Load]:
        return [expr for expr in self.exprs if isinstance(expr, Load)]

    @cached_property
    def has_result(self) -> bool:
        """Whether it depends on a value that exists only inside its anchor, as scores do."""
        return any(isinstance(expr, Result) for expr in self.exprs)

    def nesting(self, rewrite: Callable[[Size], Size] = lambda size: size) -> int:
        """Of the body's formulas, after `rewrite`. The test of a sign counts as one more level."""
        pairs = ((size, isinstance(x, NonNegative)) for x in self.exprs for size in x.sizes)
        return max((nesting(rewrite(size)) + is_test for size, is_test in pairs), default=0)

    def sources(self) -> Iterable[Tensor]:
        return (load.tensor for load in self.loads)


class Map(Pointwise):
    """Each element is `body` at its position."""


@dataclass(eq=False)
class Reduce(Pointwise):
    """Each element is `body` over all values of the `inner` indices, combined by an operation.

    The operation may also be "mean": a float32 sum that is divided before it is rounded.
    """

    combine: str
    inner: tuple[Index, ...]


@dataclass(eq=False)
class Concat(Form):
    """Kept whole, so that each piece can be computed straight into its place."""

    pieces: tuple[Tensor, ...]
    axis: int

    def sources(self) -> Iterable[Tensor]:
        return self.pieces


@dataclass(eq=False)
class Anchor(Form):
    """A computation that each provider schedules by hand, with its neighbours fused in."""

    operands: tuple[Tensor, ...]

    def sources(self) -> Iterable[Tensor]:
        return self.operands

    def expand(self, shape: Shape) -> Tensor:
        """The same values in plainer forms: the anchor's definition, and its general path."""
        raise NotImplementedError

    numpy_function: ClassVar[Callable[..., Array] | None] = None
    """Folds constant operands without holding all terms of the sums at once."""


class Procedure(Anchor):
    """An anchor whose elements depend on one another, so that it has no plain form.

    `compiler.routines` has its kernels, for all providers. The maps that feed it are fused in.
    """

    is_interpreted: ClassVar[bool] = True

    def compute(self, shape: tuple[int, ...], *operands: Array) -> Array:
        """The definition, if `is_interpreted`."""
        raise NotImplementedError


class Tensor(Arithmetic):
    def __init__(self, shape: Sequence[Size], dtype: DType, form: Form) -> None:
        self.shape: Shape = tuple(shape)
        self.dtype = dtype
        self.form = form
        self.serial = next(_serial_numbers)
        self.origin = current().origin

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> Size:
        return product(self.shape)

    @cached_property
    def position(self) -> Shape:
        return loop_indices(self.shape)

    @cached_property
    def is_view(self) -> bool:
        """Whether the elements are another tensor's, or all one number, without any work.

        Positions that nest too deeply count as work, which cuts a long chain of views into parts.
        """
        if not isinstance(self.form, Map):
            return False
        body = self.form.body
        if not isinstance(body, Load):
            return isinstance(body, Const | SizeValue) and not varies(total(body.sizes))
        return not list(scalar.children(body)) and is_allowed(self.form.nesting())

    def __getitem__(self, position: Sequence[Size]) -> Expr:
        """One element. Views dissolve here, so no expression ever loads from one."""
        form = self.form
        if 0 in self.shape:
            return scalar.constant(0, self.dtype)  # Only ever reached under a false condition.
        if isinstance(form, Map) and self.is_view:
            return scalar.substitute(form.body, self.position, position)
        position = [0 if n == 1 else i for i, n in zip(position, self.shape, strict=True)]
        if isinstance(form, Constant) and self.dtype in COMPUTABLE:
            numbers = [i for i in position if isinstance(i, int)]
            inside = all(0 <= i < n for i, n in zip(numbers, form.weight.shape, strict=False))
            if len(numbers) == self.rank and inside:
                return scalar.constant(form.weight.array()[*numbers].item(), self.dtype)
        return Load(self, position)

    def apply(self, operation: str, *operands: Any, dtype: DType | None = None) -> Tensor:
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]

        def element(*values: Expr) -> Expr:
            remaining = iter(values)
            mixed = [next(remaining) if isinstance(x, Tensor) else x for x in operands]
            return values[0].apply(operation, *mixed, dtype=dtype)

        return elementwise(element, *tensors)

    def __repr__(self) -> str:
        return f"{type(self.form).__name__}#{self.serial}{list(self.shape)}"


def settled(shape: Iterable[Size]) -> Shape:
    """A shape in which every length is either the number 0 or guarded to be positive.

    The exception is a compilation with relaxed guards, which `emptiness.py` describes.
    """
    shape = tuple(shape)
    lengths = []
    for length in shape:
        if not guards.may_stay_zero(length) and guards.is_less(length, 1):
            if not guards.is_equal(length, 0):
                raise guards.invalid("the result would have the shape {}", shape)
            length = 0
        lengths.append(guards.shortened(length))
    # A node's results are held to the limit later, but its inner tensors are computed first.
    if math.prod(n for n in lengths if isinstance(n, int) and n) > MOST_ELEMENTS:
        require_feasible(lengths)
    return tuple(lengths)


def from_array(array: Array) -> Tensor:
    return Tensor(array.shape, array.dtype, Constant(Weight(array)))


def from_weight(weight: Weight) -> Tensor:
    return Tensor(weight.shape, weight.dtype, Constant(weight))


def full(shape: Iterable[Size], value: Number, dtype: DType) -> Tensor:
    return Tensor(settled(shape), dtype, Map(scalar.constant(value, dtype)))


def tabulate(shape: Iterable[Size], element: Callable[[Shape], Expr]) -> Tensor:
    """The tensor whose element at each position is `element(position)`."""
    shape = settled(shape)
    # An empty tensor has a type but no positions; lengths of 1 keep the formulas well defined.
    body = element(loop_indices([length or 1 for length in shape]))
    return full(shape, 0, body.dtype) if 0 in shape else _mapped(shape, body)


def _mapped(shape: Shape, body: Expr) -> Tensor:
    """A view that moves nothing is its source: fusion could not store one apart from the other."""
    if isinstance(body, Load) and (body.tensor.shape, body.sizes) == (shape, loop_indices(shape)):
        return body.tensor
    return Tensor(shape, body.dtype, Map(body))


def shared(x: Tensor) -> Tensor:
    """The compilation's first such map, so that nodes which each derive it compute it only once."""
    if not isinstance(x.form, Map):
        return x
    return current().shared_maps.setdefault((x.shape, x.form.body), x)


def identity_of(combine: str, dtype: DType) -> Number:
    """The value that changes nothing when combined with another."""
    if combine in ("maximum", "minimum"):
        return lowest(dtype) if combine == "maximum" else highest(dtype)
    return {"add": 0, "mean": 0, "multiply": 1, "or": 0, "and": -1}[combine]


def fold(
    combine: str,
    shape: Iterable[Size],
    extents: Iterable[Size],
    element: Callable[[Shape, Shape], Expr],
) -> Tensor:
    """The tensor that combines `element(position, inner)` over all `inner` within `extents`."""
    shape, extents = settled(shape), settled(extents)
    inner = loop_indices([length or 1 for length in extents], first=len(shape))
    body = element(loop_indices([length or 1 for length in shape]), inner)
    if 0 in shape or 0 in extents:
        return full(shape, identity_of(combine, body.dtype), body.dtype)
    indices = tuple(index for index in inner if isinstance(index, Index))
    if not indices:
        return _mapped(shape, body)
    return Tensor(shape, body.dtype, Reduce(body, combine, indices))


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, length in enumerate(shape, rank - len(shape)):
            joined = _broadcast_lengths(result[axis], length)
            if joined is None:
                listed = " and ".join(map(guards.describe, shapes))
                raise InvalidArgument(f"the shapes {listed} do not broadcast")
            result[axis] = joined
    return tuple(result)


def _broadcast_lengths(a: Size, b: Size) -> Size | None:
    if a == 1 or b == 1:
        return a * b
    if guards.hint(a) == guards.hint(b):
        return guards.require_equal(a, b, "lengths")
    current().guards.choices += guards.hint(a) == 1, guards.hint(b) == 1
    if isinstance(a, int) or isinstance(b, int) or not current().guards.relaxation.choices:
        return b if guards.is_equal(a, 1) else a if guards.is_equal(b, 1) else None
    # Either may be 1 in a later run; `broadcast_position` then gives it a stride of 0.
    return maximum(a, b) if guards.is_equal((a - 1) * (b - 1) * (a - b), 0) else None


def broadcast_position(position: Shape, shape: Shape, source: Shape) -> Shape:
    """Where `position` in `shape` falls in a `source` shape that was broadcast to it."""
    skipped = len(shape) - len(source)
    found: list[Size] = []
    for index, length, own in zip(position[skipped:], shape[skipped:], source, strict=True):
        found.append(index if own == length else index * flag(own - 1))
    return tuple(found)


def elementwise(function: Callable[..., Expr], *tensors: Tensor) -> Tensor:
    """Apply a scalar function to tensors, broadcast as in NumPy."""
    shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
    return tabulate(
        shape, lambda at: function(*(x[broadcast_position(at, shape, x.shape)] for x in tensors))
    )


def from_sizes(sizes: Sequence[Size]) -> Tensor:
    """A vector of int64 that holds the given sizes."""
    if all(isinstance(size, int) for size in sizes):
        return from_array(np.array(sizes, np.int64))

    def element(at: Shape) -> Expr:
        value = scalar.size_value(sizes[-1])
        for number in reversed(range(len(sizes) - 1)):
            chosen = scalar.size_value(sizes[number])
            value = where(scalar.at_least(number, at[0]), chosen, value)
        return value

    return tabulate([len(sizes)], element)


def ancestry(results: Iterable[Tensor]) -> list[Tensor]:
    """The results and all that they are computed from: sources first, else oldest first."""
    found = set(results)
    pending = list(found)
    while pending:
        for source in pending.pop().form.sources():
            if source not in found:
                found.add(source)
                pending.append(source)
    ordered: dict[Tensor, None] = {}
    pending = sorted(found, key=lambda tensor: -tensor.serial)
    while pending:
        missing = [source for source in pending[-1].form.sources() if source not in ordered]
        if missing:
            pending += missing
        else:
            ordered[pending.pop()] = None
    return list(ordered)
