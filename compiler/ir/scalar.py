"""Scalar expressions: the value of one element, in terms of loop indices.

Expressions are interned, so equal ones are one object and are computed once. Beside the
operations of `numerics`, there are:

| operation | detail | meaning |
|---|---|---|
| constant | the number | |
| size | `sizes[0]` | a formula's value, as int64 |
| holds | `sizes[0]` | whether the formula is at least 0 |
| load | a tensor; `sizes` is the position | one of its elements |
| read | a slot; `sizes[0]` is the offset | a load, once memory is laid out |
| result | a number | what the kernel's anchor or n-th reduction gave |
| when | | `select`, but the side not chosen touches no memory |
| checked | a message; `sizes[0]` is the extent | the operand if in range, else 0 and a failure |
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from mortise.compiler.dtypes import BOOL, I64, DType, Number, representable, working_type
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import (
    LIBRARY_FUNCTIONS,
    Arithmetic,
    operand_type,
    result_type,
    where,
)
from mortise.compiler.ir.numerics import compute
from mortise.compiler.sizes.formula import (
    OPERATIONS,
    Atom,
    Index,
    Lookup,
    Size,
    all_atoms,
    indices_of,
    nonnegative,
    order_of,
    replace_atoms,
    within,
)
from mortise.compiler.sizes.indexing import rejoin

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
    detail: Any
    indices: frozenset[Index]
    order: int

    def apply(self, operation: str, *operands: Any, dtype: DType | None = None) -> Expr:
        common = operand_type(operation, operands)
        if operation in _UNDEFINED[working_type(common).kind]:
            raise InvalidArgument(f"{operation} is not defined for {common}")
        values = [x if isinstance(x, Expr) else constant(x, common) for x in operands]
        return _operate(operation, result_type(operation, common, dtype), values)

    @property
    def is_constant(self) -> bool:
        return self.operation == "constant"

    def __repr__(self) -> str:
        parts = (*self.operands, *self.sizes, *([] if self.detail is None else [self.detail]))
        return f"{self.operation}({', '.join(map(repr, parts))})"


def node(
    operation: str,
    dtype: DType,
    operands: Sequence[Expr] = (),
    sizes: Sequence[Size] = (),
    detail: Any = None,
) -> Expr:
    """The one expression with these parts, as they are."""
    # As text, 0.0 differs from -0.0 and NaN equals itself.
    label = repr(detail) if isinstance(detail, float) else detail
    key = (operation, dtype, tuple(operands), tuple(sizes), label)
    expr = _interned.get(key)
    if expr is None:
        expr = Expr()
        expr.operation, expr.dtype, expr.operands, expr.sizes, _ = key
        expr.detail = detail
        parts: tuple[Expr | Size, ...] = (*operands, *sizes)
        expr.indices = frozenset().union(*map(indices_of, parts))
        name = f"{operation}{detail if isinstance(detail, int | float) else ''}"
        expr.order = hash((zlib.crc32(name.encode()), *map(order_of, parts)))
        expr = _interned.setdefault(key, expr)
    return expr


def constant(value: Number, dtype: DType) -> Expr:
    return node("constant", dtype, detail=representable(value, dtype))


def size_value(size: Size) -> Expr:
    return constant(size, I64) if isinstance(size, int) else node("size", I64, sizes=[size])


def at_least(size: Size, bound: Size) -> Expr:
    margin = size - bound
    if nonnegative(margin) or nonnegative(-margin - 1):
        return constant(nonnegative(margin), BOOL)
    return node("holds", BOOL, sizes=[margin])


def in_bounds(position: Iterable[Size], shape: Iterable[Size]) -> Expr:
    inside = constant(True, BOOL)
    for index, extent in zip(position, shape, strict=True):
        inside = inside & at_least(index, 0) & at_least(extent - 1, index)
    return inside


def when(condition: Expr, chosen: Expr | Number, otherwise: Expr | Number) -> Expr:
    return condition.apply("when", condition, chosen, otherwise)


def result(number: int, dtype: DType, depends_on: Iterable[Size]) -> Expr:
    return node("result", dtype, sizes=tuple(depends_on), detail=number)


def checked_position(value: Expr, extent: Size, complaint: str) -> Size:
    """A position along an axis, taken from data. Negative values count from the end."""
    value = value.cast(I64)
    value = where(value < 0, value + size_value(extent), value)
    return trusted_position(checked(value, extent, complaint), extent)


def checked(value: Expr, extent: Size, complaint: str) -> Expr:
    """The value as int64, if it is at least 0 and below the extent. Else the run fails."""
    return _checked(value.cast(I64), extent, complaint)


def trusted_position(value: Expr, extent: Size) -> Size:
    """A position computed from data, which the caller has already held to the range."""
    value = value.cast(I64)
    if value.is_constant:
        return int(value.detail)
    return value.sizes[0] if value.operation == "size" else Lookup(value, extent)


def _checked(value: Expr, extent: Size, complaint: Any) -> Expr:
    known = _as_size(value)
    if known is not None and within(known, extent):
        return value
    return node("checked", I64, [value], [extent], complaint)


def _as_size(value: Expr) -> Size | None:
    if value.is_constant and value.dtype == I64:
        return int(value.detail)
    return value.sizes[0] if value.operation == "size" else None


def _operate(operation: str, dtype: DType, operands: Sequence[Expr]) -> Expr:
    """An operation, simplified only in ways that keep every bit of the result."""
    first, last = operands[0], operands[-1]
    if operation in ("select", "when"):
        if operands[1] is last:
            return last
        if first.is_constant:
            return operands[1] if first.detail else last
    elif all(operand.is_constant for operand in operands):
        arrays = [np.array(x.detail, working_type(x.dtype)) for x in operands]
        return constant(compute(operation, arrays, first.dtype, dtype).item(), dtype)
    elif operation in ("and", "or") and dtype == BOOL:
        for known, other in ((first, last), (last, first)):
            if known.is_constant:
                return other if known.detail == (operation == "and") else known
    elif operation in ("multiply", "divide") and last.is_constant and last.detail == 1:
        return first
    elif operation == "less" and first.operation == "size" and last is constant(0, I64):
        return ~at_least(first.sizes[0], 0)
    return node(operation, dtype, operands)


def children(expr: Expr) -> Iterator[Expr]:
    """The operands, and the expressions that positions are looked up from."""
    yield from expr.operands
    for size in expr.sizes:
        yield from (atom.operands[0] for atom in all_atoms(size) if isinstance(atom, Lookup))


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

    def size(self, size: Size) -> Size:
        new = replace_atoms(size, self._atom)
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
            if condition.is_constant:  # The other side may not even be in range.
                return self(expr.operands[1 if condition.detail else 2])
        operands = tuple(map(self, expr.operands))
        sizes = tuple(map(self.size, expr.sizes))
        if operands == expr.operands and sizes == expr.sizes:
            return expr
        match expr.operation:
            case "size":
                return size_value(sizes[0])
            case "holds":
                return at_least(sizes[0], 0)
            case "checked":
                return _checked(operands[0], sizes[0], expr.detail)
            case "load":
                element: Expr = expr.detail[sizes]
                return element
            case "read" | "result":
                return node(expr.operation, expr.dtype, (), sizes, expr.detail)
        return _operate(expr.operation, expr.dtype, operands)


def substitute(expr: Expr, old: Iterable[Size], new: Iterable[Size]) -> Expr:
    """The expression with each index in `old` replaced, all at once."""
    pairs = zip(old, new, strict=True)
    return Rewriter({index: value for index, value in pairs if isinstance(index, Index)})(expr)
