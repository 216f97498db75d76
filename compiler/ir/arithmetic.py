"""The scalar operations, and Python's operators for everything that supports them.

Tensors, scalar expressions and a kernel's vector values all derive from `Arithmetic`, so one
formula serves each level. Python numbers take the type of the other operands.
"""

from collections.abc import Callable
from typing import Any, Self, TypeVar

from mortise.compiler.dtypes import BOOL, DType, Number

COMPARISONS = frozenset({"less", "less_equal", "equal", "not_equal"})
LIBRARY_FUNCTIONS = frozenset(
    {"exp", "log", "tanh", "erf", "pow", "sin", "cos", "tan", "asin", "acos", "atan"}
    | {"sinh", "cosh", "asinh", "acosh", "atanh", "expm1", "log1p"}
)
"""Operations on floats that no instruction performs. `interpreter` defines every operation."""


A = TypeVar("A", bound="Arithmetic")


def _operator(operation: str) -> Callable[[A, A | Number], A]:
    return lambda self, other: self.apply(operation, self, other)


def _reflected(operation: str) -> Callable[[A, A | Number], A]:
    return lambda self, other: self.apply(operation, other, self)


class Arithmetic:
    dtype: DType

    def apply(self, operation: str, *operands: Any, dtype: DType | None = None) -> Self:
        """An operation on `operands`, one of which is `self`. Conversions give `dtype`."""
        raise NotImplementedError

    def call(self, operation: str, *others: Self | Number) -> Self:
        return self.apply(operation, self, *others)

    def cast(self, dtype: DType) -> Self:
        return self if dtype == self.dtype else self.apply("cast", self, dtype=dtype)

    def bitcast(self, dtype: DType) -> Self:
        return self if dtype == self.dtype else self.apply("bitcast", self, dtype=dtype)

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _operator("multiply"), _reflected("multiply")
    # For integers, `/` rounds towards zero. `%` is what it leaves, with the sign of the dividend.
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __mod__ = _operator("remainder")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    __lt__, __gt__ = _operator("less"), _reflected("less")
    __le__, __ge__ = _operator("less_equal"), _reflected("less_equal")
    # `==` keeps meaning identity, because these objects are dictionary keys.
    equals, differs = _operator("equal"), _operator("not_equal")
    # Both give NaN if either operand is NaN.
    maximum, minimum = _operator("maximum"), _operator("minimum")

    def __neg__(self) -> Self:
        return self.apply("negate", self)

    def __abs__(self) -> Self:
        return self.apply("abs", self)

    def __invert__(self) -> Self:
        return self ^ (True if self.dtype == BOOL else -1)

    def is_nan(self) -> Self:
        return self.differs(self)

    def __bool__(self) -> bool:
        raise TypeError("a computed value has no truth until it runs; use where()")


def where(condition: A, chosen: A | Number, otherwise: A | Number) -> A:
    return condition.apply("select", condition, chosen, otherwise)


class MixedTypes(TypeError):
    """An operation's operands differ in type."""


def operand_type(operation: str, operands: tuple[Any, ...]) -> DType:
    """The type that an operation's Python numbers take."""
    values = operands[1:] if operation in ("select", "when") else operands
    dtypes = {value.dtype for value in values if isinstance(value, Arithmetic)}
    if len(dtypes) != 1:
        raise MixedTypes(f"{operation} needs operands of one type, not {sorted(map(str, dtypes))}")
    return dtypes.pop()


def result_type(operation: str, operands: DType, requested: DType | None) -> DType:
    if requested is not None:
        return requested
    return BOOL if operation in COMPARISONS else operands
