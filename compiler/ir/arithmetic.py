"""The scalar operations, and Python's operators for everything that supports them.

Tensors, scalar expressions and a kernel's vector values all derive from `Arithmetic`, so one
formula serves each level. Python numbers take the type of the other operands.
"""

from typing import Any, Self, TypeVar

from mortise.compiler.dtypes import BOOL, DType, Number

COMPARISONS = frozenset({"less", "less_equal", "equal", "not_equal"})
LIBRARY_FUNCTIONS = frozenset(
    {"exp", "log", "tanh", "erf", "pow", "sin", "cos", "tan", "asin", "acos", "atan"}
    | {"sinh", "cosh", "asinh", "acosh", "atanh", "expm1", "log1p"}
)
"""Operations on floats that no instruction performs. `interpreter` defines every operation."""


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

    def __add__(self, other: Self | Number) -> Self:
        return self.apply("add", self, other)

    def __radd__(self, other: Number) -> Self:
        return self.apply("add", other, self)

    def __sub__(self, other: Self | Number) -> Self:
        return self.apply("subtract", self, other)

    def __rsub__(self, other: Number) -> Self:
        return self.apply("subtract", other, self)

    def __mul__(self, other: Self | Number) -> Self:
        return self.apply("multiply", self, other)

    def __rmul__(self, other: Number) -> Self:
        return self.apply("multiply", other, self)

    def __truediv__(self, other: Self | Number) -> Self:
        """For integers this rounds towards zero."""
        return self.apply("divide", self, other)

    def __rtruediv__(self, other: Number) -> Self:
        return self.apply("divide", other, self)

    def __mod__(self, other: Self | Number) -> Self:
        """What `/` leaves over: it has the sign of the dividend."""
        return self.apply("remainder", self, other)

    def __neg__(self) -> Self:
        return self.apply("negate", self)

    def __abs__(self) -> Self:
        return self.apply("abs", self)

    def __and__(self, other: Self | Number) -> Self:
        return self.apply("and", self, other)

    def __or__(self, other: Self | Number) -> Self:
        return self.apply("or", self, other)

    def __xor__(self, other: Self | Number) -> Self:
        return self.apply("xor", self, other)

    def __invert__(self) -> Self:
        return self ^ (True if self.dtype == BOOL else -1)

    def __lshift__(self, other: Self | Number) -> Self:
        return self.apply("shift_left", self, other)

    def __rshift__(self, other: Self | Number) -> Self:
        return self.apply("shift_right", self, other)

    def __lt__(self, other: Self | Number) -> Self:
        return self.apply("less", self, other)

    def __le__(self, other: Self | Number) -> Self:
        return self.apply("less_equal", self, other)

    def __gt__(self, other: Self | Number) -> Self:
        return self.apply("less", other, self)

    def __ge__(self, other: Self | Number) -> Self:
        return self.apply("less_equal", other, self)

    # `==` keeps meaning identity, because these objects are dictionary keys.
    def equals(self, other: Self | Number) -> Self:
        return self.apply("equal", self, other)

    def differs(self, other: Self | Number) -> Self:
        return self.apply("not_equal", self, other)

    def is_nan(self) -> Self:
        return self.differs(self)

    def maximum(self, other: Self | Number) -> Self:
        """NaN if either is."""
        return self.apply("maximum", self, other)

    def minimum(self, other: Self | Number) -> Self:
        return self.apply("minimum", self, other)

    def __bool__(self) -> bool:
        raise TypeError("a computed value has no truth until it runs; use where()")


A = TypeVar("A", bound=Arithmetic)


def where(condition: A, chosen: A | Number, otherwise: A | Number) -> A:
    return condition.apply("select", condition, chosen, otherwise)


def operand_type(operation: str, operands: tuple[Any, ...]) -> DType:
    """The type that an operation's Python numbers take."""
    values = operands[1:] if operation in ("select", "when") else operands
    dtypes = {value.dtype for value in values if isinstance(value, Arithmetic)}
    if len(dtypes) != 1:
        raise TypeError(f"{operation} needs operands of one type, not {sorted(map(str, dtypes))}")
    return dtypes.pop()


def result_type(operation: str, operands: DType, requested: DType | None) -> DType:
    if requested is not None:
        return requested
    return BOOL if operation in COMPARISONS else operands
