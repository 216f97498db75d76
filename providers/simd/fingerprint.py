"""Names a kernel's description in the same way in every process."""

import hashlib
from dataclasses import fields, is_dataclass

import numpy as np

from mortise.compiler.ir.scalar import Expr, walk
from mortise.compiler.memo import memoised
from mortise.compiler.sizes.symbolic import Atom, SymInt


def fingerprint(value: object) -> str:
    """For numbers, text, types, sizes and expressions, in tuples, sets and dataclasses."""
    if value is None or isinstance(value, int | float | str | np.dtype):
        return repr(value)
    if isinstance(value, SymInt):
        return _of_symbolic(value)
    if isinstance(value, Expr):
        return [*map(_of_expression, walk(value))][-1]  # Operands first keeps the stack shallow.
    if isinstance(value, tuple):
        return f"({','.join(map(fingerprint, value))})"
    if isinstance(value, frozenset):
        return fingerprint(tuple(sorted(map(fingerprint, value))))
    if is_dataclass(value):
        parts = tuple(getattr(value, field.name) for field in fields(value))
        return f"{type(value).__module__}.{type(value).__qualname__}{fingerprint(parts)}"
    raise TypeError(f"a kernel's description cannot hold a {type(value).__name__}")


def _digest(*parts: object) -> str:
    return hashlib.blake2b(fingerprint(parts).encode(), digest_size=16).hexdigest()


@memoised
def _of_symbolic(size: SymInt) -> str:
    parts = size.operands if isinstance(size, Atom) else size.terms
    return _digest(type(size).__name__, parts)


@memoised
def _of_expression(expr: Expr) -> str:
    operands = tuple(map(_of_expression, expr.operands))
    return _digest(expr.operation, expr.dtype, operands, expr.sizes, expr.fields)
