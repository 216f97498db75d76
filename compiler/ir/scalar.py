"""Scalar expressions: the value of one element, in terms of loop indices.

Expressions are interned, so equal ones are one object and are computed once. A plain `Expr` applies
one of the operations in `numerics` to its operands, or is a `when`: a `select` whose other side
touches no memory. Everything else is one of the subclasses below.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast
from weakref import WeakValueDictionary

import numpy as np

from mortise.compiler.dtypes import BOOL, I64, DType, Number, representable, working_type
from mortise.compiler.errors import FROM_EITHER_END, FROM_ZERO, InvalidArgument
from mortise.compiler.ir import arithmetic
from mortise.compiler.ir.arithmetic import LIBRARY_FUNCTIONS, Arithmetic
from mortise.compiler.ir.numerics import compute
from mortise.compiler.sizes import symbolic
from mortise.compiler.sizes.indexing import rejoin
from mortise.compiler.sizes.symbolic import OPERATIONS, Atom, Index, Lookup, Size

if TYPE_CHECKING:
    from mortise.compiler.ir.tensor import Tensor

E = TypeVar("E", bound="Expr")

_interned: WeakValueDictionary[object, Expr] = WeakValueDictionary()

_FOR_FLOATS = LIBRARY_FUNCTIONS | {"sqrt", "floor", "ceil", "rint", "trunc"}
_UNDEFINED = {
    "f": frozenset({"and", "or", "xor", "shift_left", "shift_right"}),
    **dict.fromkeys("iub", _FOR_FLOATS),
}
"""By the kind of type. No machine has code for these, and LLVM would end the process."""


class Expr(Arithmetic):
    operation: str
    operands: tuple[Expr, ...]
    sizes: tuple[Size, ...]
    """The symbolic integers that it uses, such as a load's position."""
    fields: tuple[object, ...]
    """The values of a subclass's own attributes."""
    indices: frozenset[Index]
    """The loop indices that its value depends on."""
    order: int
    """A hash that is the same in every process, by which symbolic integers sort their terms."""

    @classmethod
    def interned(
        cls,
        operation: str,
        dtype: DType,
        operands: Iterable[Expr] = (),
        sizes: Iterable[Size] = (),
        **fields: object,
    ) -> Self:
        """The one expression with these parts. Nothing is simplified."""
        # As text, 0.0 differs from -0.0 and NaN equals itself.
        labels = [repr(x) if isinstance(x, float) else x for x in fields.values()]
        operands, sizes = tuple(operands), tuple(sizes)
        key = operation, dtype, operands, sizes, *labels
        if (expr := _interned.get(key)) is None:
            expr = object.__new__(cls)
            expr.operation, expr.dtype = operation, dtype
            expr.operands, expr.sizes = operands, sizes
            expr.fields = tuple(fields.values())
            vars(expr).update(fields)
            parts: tuple[Expr | Size, ...] = (*operands, *sizes)
            expr.indices = frozenset().union(*map(symbolic.indices_of, parts))
            name = operation + "".join(str(x) for x in expr.fields if isinstance(x, int | float))
            expr.order = hash((zlib.crc32(name.encode()), *map(symbolic.order_of, parts)))
            expr = _interned.setdefault(key, expr)
        return cast(Self, expr)

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling has to intern it. A subclass's own attributes are those not set for all."""
        common = {"dtype", *Expr.__annotations__}
        fields = {name: value for name, value in vars(self).items() if name not in common}
        parts = self.operation, self.dtype, self.operands, self.sizes
        return partial(self.interned, **fields), parts

    def apply(self, operation: str, *operands: Any, dtype: DType | None = None) -> Expr:
        common = arithmetic.operand_type(operation, operands)
        if operation in _UNDEFINED[working_type(common).kind]:
            raise InvalidArgument(f"{operation} is not defined for {common}")
        values = [x if isinstance(x, Expr) else constant(x, common) for x in operands]
        return _operate(operation, arithmetic.result_type(operation, common, dtype), values)

    def rebuilt(self, operands: tuple[Expr, ...], sizes: tuple[Size, ...]) -> Expr:
        """The same kind of expression with other parts, simplified where those allow it."""
        return _operate(self.operation, self.dtype, operands)

    def __repr__(self) -> str:
        parts = *self.fields, *self.operands, *self.sizes
        return f"{self.operation}({', '.join(map(repr, parts))})"


class Const(Expr):
    value: Number


class SizeValue(Expr):
    """The value of `sizes[0]`, as int64."""

    def rebuilt(self, operands: tuple[Expr, ...], sizes: tuple[Size, ...]) -> Expr:
        return size_value(sizes[0])


class NonNegative(Expr):
    """Whether `sizes[0]` is at least 0."""

    def rebuilt(self, operands: tuple[Expr, ...], sizes: tuple[Size, ...]) -> Expr:
        return at_least(sizes[0], 0)


class Load(Expr):
    """The element of a tensor at the position `sizes`. Indexing a tensor makes one."""

    tensor: Tensor

    def __new__(cls, tensor: Tensor, position: Iterable[Size] = ()) -> Self:
        return cls.interned("load", tensor.dtype, (), position, tensor=tensor)

    def rebuilt(self, operands: tuple[Expr, ...], sizes: tuple[Size, ...]) -> Expr:
        return self.tensor[sizes]


class Read(Expr):
    """What a load becomes once memory is laid out: an element of the launch's n-th buffer."""

    slot: int

    def __new__(cls, slot: int, dtype: DType, offset: Size) -> Self:
        return cls.interned("read", dtype, (), [offset], slot=slot)

    @property
    def offset(self) -> Size:
        return self.sizes[0]

    def rebuilt(self, operands: tuple[Expr, ...], sizes: tuple[Size, ...]) -> Read:
        return Read(self.slot, self.dtype, sizes[0])


class Result(Expr):
    """What the kernel's anchor, or its n-th reduction, computed for the position `sizes`."""

    number: int

    def __new__(cls, number: int, dtype: DType, position: Iterable[Size]) -> Self:
        return cls.interned("result", dtype, (), position, number=number)

    def rebuilt(self, operands: tuple[Expr, ...], sizes: tuple[Size, ...]) -> Expr:
        return Result(self.number, self.dtype, sizes)


class RangeCheck(Expr):
    """The operand if it lies from 0 to below `sizes[0]`. Otherwise it is 0, and the run fails."""

    error: str | int
    """The error message, or once memory is laid out, its number among those of the launch."""

    def rebuilt(self, operands: tuple[Expr, ...], sizes: tuple[Size, ...]) -> Expr:
        return checked(operands[0], sizes[0], self.error)


def constant(value: Number, dtype: DType) -> Expr:
    return Const.interned("constant", dtype, value=representable(value, dtype))


def size_value(size: Size) -> Expr:
    if isinstance(size, int):
        return constant(size, I64)
    return SizeValue.interned("size", I64, sizes=[size])


def at_least(size: Size, bound: Size) -> Expr:
    margin = size - bound
    if symbolic.nonnegative(margin) or symbolic.nonnegative(-margin - 1):
        return constant(symbolic.nonnegative(margin), BOOL)
    return NonNegative.interned("holds", BOOL, sizes=[margin])


def in_bounds(position: Iterable[Size], shape: Iterable[Size]) -> Expr:
    inside = constant(True, BOOL)
    for index, extent in zip(position, shape, strict=True):
        inside = inside & at_least(index, 0) & at_least(extent - 1, index)
    return inside


def when(condition: Expr, chosen: Expr | Number, otherwise: Expr | Number) -> Expr:
    return condition.apply("when", condition, chosen, otherwise)


def conjuncts(condition: Expr) -> list[Expr]:
    """The conditions that all have to hold for this one to."""
    if condition.operation != "and":
        return [condition]
    return [part for operand in condition.operands for part in conjuncts(operand)]


def checked_position(value: Expr, extent: Size, message: str) -> Size:
    """A position along an axis, taken from data. Negative values count from the end."""
    value = value.cast(I64)
    value = arithmetic.where(value < 0, value + size_value(extent), value)
    return trusted_position(checked(value, extent, message + FROM_EITHER_END), extent)


def checked_index(value: Expr, extent: Size, message: str) -> Size:
    """The same where a negative value is an error."""
    return trusted_position(checked(value, extent, message + FROM_ZERO), extent)


def checked(value: Expr, extent: Size, error: str | int) -> Expr:
    """The value as int64, if it is at least 0 and below the extent. Else the run fails."""
    value = value.cast(I64)
    known = _as_size(value)
    if known is not None and symbolic.within(known, extent):
        return value
    return RangeCheck.interned("checked", I64, [value], [extent], error=error)


def trusted_position(value: Expr, extent: Size) -> Size:
    """A position computed from data, which the caller has already held to the range."""
    value = value.cast(I64)
    known = _as_size(value)
    return Lookup(value, extent) if known is None else known


def _as_size(value: Expr) -> Size | None:
    if isinstance(value, Const) and value.dtype == I64:
        return int(value.value)
    return value.sizes[0] if isinstance(value, SizeValue) else None


def _operate(operation: str, dtype: DType, operands: Sequence[Expr]) -> Expr:
    """An operation, simplified only in ways that keep every bit of the result."""
    first, last = operands[0], operands[-1]
    if operation in ("select", "when"):
        if operands[1] is last:
            return last
        if isinstance(first, Const):
            return operands[1] if first.value else last
    elif all(isinstance(operand, Const) for operand in operands):
        arrays = [np.array(x.value, working_type(x.dtype)) for x in cast(list[Const], operands)]
        return constant(compute(operation, arrays, first.dtype, dtype).item(), dtype)
    elif operation in ("and", "or") and dtype == BOOL:
        for known, other in ((first, last), (last, first)):
            if isinstance(known, Const):
                return other if known.value == (operation == "and") else known
    elif operation in ("multiply", "divide") and isinstance(last, Const) and last.value == 1:
        return first
    elif operation == "less" and isinstance(first, SizeValue) and last is constant(0, I64):
        return ~at_least(first.sizes[0], 0)
    return Expr.interned(operation, dtype, operands)


def children(expr: Expr) -> Iterator[Expr]:
    """The operands, and the expressions that positions are looked up from."""
    yield from expr.operands
    for size in expr.sizes:
        yield from (
            atom.operands[0] for atom in symbolic.all_atoms(size) if isinstance(atom, Lookup)
        )


def walk(*roots: Expr) -> list[Expr]:
    """Every expression under the roots, once, operands first."""
    seen: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in seen:
            for child in children(expr):
                visit(child)
            seen[expr] = None

    for root in roots:
        visit(root)
    return list(seen)


def find(kind: type[E], *roots: Expr) -> list[E]:
    """The expressions of one class under the roots, in the order of `walk`."""
    return [expr for expr in walk(*roots) if isinstance(expr, kind)]


class Rewriter:
    """Rebuilds expressions with indices replaced, and each rebuilt node passed through `visit`."""

    def __init__(
        self,
        indices: Mapping[Size, Size] | None = None,
        visit: Callable[[Expr], Expr] | None = None,
    ) -> None:
        self._indices = {old: new for old, new in (indices or {}).items() if old != new}
        self._visit = visit
        self._exprs: dict[Expr, Expr] = {}
        self._atoms: dict[Atom, Size] = {}

    def __call__(self, expr: Expr) -> Expr:
        if self._visit is None and expr.indices.isdisjoint(self._indices):
            return expr
        if expr not in self._exprs:
            rebuilt = self._rebuild(expr)
            self._exprs[expr] = self._visit(rebuilt) if self._visit else rebuilt
        return self._exprs[expr]

    def read(self, read: Read) -> Read:
        return Read(read.slot, read.dtype, self.size(read.offset))

    def size(self, size: Size) -> Size:
        new = symbolic.replace_atoms(size, self._atom)
        return size if new is size else rejoin(new)

    def _atom(self, atom: Atom) -> Size:
        if atom not in self._atoms:
            new = self._indices.get(atom, atom)
            if isinstance(atom, Lookup):
                new = trusted_position(self(atom.operands[0]), atom.operands[1])
            elif type(atom) in OPERATIONS:
                operands = tuple(map(self.size, atom.operands))
                if operands != atom.operands:
                    new = OPERATIONS[type(atom)](*operands)
            self._atoms[atom] = new
        return self._atoms[atom]

    def _rebuild(self, expr: Expr) -> Expr:
        if expr.operation in ("when", "select"):
            condition = self(expr.operands[0])
            if isinstance(condition, Const):  # The other side may not even be in range.
                return self(expr.operands[1 if condition.value else 2])
        operands = tuple(map(self, expr.operands))
        sizes = tuple(map(self.size, expr.sizes))
        if operands == expr.operands and sizes == expr.sizes:
            return expr
        return expr.rebuilt(operands, sizes)


def substitute(expr: Expr, old: Iterable[Size], new: Iterable[Size]) -> Expr:
    """The expression with each index in `old` replaced, all at once."""
    pairs = zip(old, new, strict=True)
    return Rewriter({index: value for index, value in pairs if isinstance(index, Index)})(expr)
