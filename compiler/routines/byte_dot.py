"""How a routine multiplies bytes: by the provider's instruction, or else in plain integers."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

from mortise.compiler.kernel.builder import Value

Prepared = tuple[Value, ...]


class ByteDot(Protocol):
    """Adds to each int32 lane the dot product of four uint8 in a word of A and four int8 of B."""

    a_bias: ClassVar[int]
    """How much `prepare_a` subtracts from each byte."""

    def prepare_a(self, words: Value) -> Prepared: ...

    def prepare_b(self, words: Value) -> Prepared: ...

    def accumulate(self, sums: Value, a: Prepared, b: Prepared) -> Value: ...


@dataclass(frozen=True)
class WideningDot:
    a_bias: ClassVar[int] = 0

    def prepare_a(self, words: Value) -> Prepared:
        return tuple((words >> shift) & 0xFF for shift in (0, 8, 16, 24))

    def prepare_b(self, words: Value) -> Prepared:
        return tuple((words << shift) >> 24 for shift in (24, 16, 8, 0))

    def accumulate(self, sums: Value, a: Prepared, b: Prepared) -> Value:
        return sum((x * y for x, y in zip(a, b, strict=True)), sums)
