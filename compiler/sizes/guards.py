"""Answers to questions about symbolic sizes, and the conditions under which they hold.

Code is compiled during a real run, whose integers (input dimensions, and any input elements that
decide a shape) are its *facts*. A question that cannot be proved is answered from the facts and
recorded as a guard. Later runs reuse the code if they pass all its guards.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from mortise.compiler.errors import InvalidArgument
from mortise.compiler.sizes.evaluation import PythonFunction, evaluate
from mortise.compiler.sizes.nesting import depth_of
from mortise.compiler.sizes.symbolic import (
    OPERATIONS,
    Atom,
    Size,
    Symbol,
    SymInt,
    all_atoms,
    nonnegative,
    replace_atoms,
    split_multiples,
)

_DEEPEST_LENGTH = 16
"""Formulas are walked by recursion, and each strided slice of a chain can add a level."""
_DEFINES = "="

_current: ContextVar[Guards] = ContextVar("guards")


class Guards:
    def __init__(self) -> None:
        self.shape_hints: list[int] = []
        self.symbols: list[Symbol] = []
        self._pinned: list[int] = []
        self._conditions: dict[tuple[SymInt, str], None] = {}
        self._solved: dict[Atom, Size] = {}
        self._hints: dict[Atom, int] = {}
        self._names: dict[Size, Symbol] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def add_shape_hint(self, value: int, *, pinned: bool = False) -> Size:
        """A size for the next fact. Symbols are positive, so a fact keeps its sign, or stays 0."""
        number = len(self.shape_hints)
        self.shape_hints.append(value)
        if pinned or value == 0:
            self._pinned.append(number)
            return value
        symbol = Symbol(number)
        self.symbols.append(symbol)
        self._hints[symbol] = abs(value)
        return symbol if value > 0 else -symbol

    def name(self, size: SymInt) -> Size:
        """A symbol that stands for a positive size. Each run computes it from its facts."""
        if size not in self._names:
            # Facts count up from 0, and -1 is left to the providers.
            self._names[size] = symbol = Symbol(-2 - len(self._names))
            self.symbols.append(symbol)
            self._hints[symbol] = self.hint(size)
            self._conditions[size, _DEFINES] = None  # In turn, after the guards on its divisors.
        return self.simplified(self._names[size])

    @property
    def solved_count(self) -> int:
        """How many symbols have turned out to be other sizes in disguise."""
        return len(self._solved)

    def simplified(self, size: Size) -> Size:
        """The size without the symbols that have been solved."""

        def replace(atom: Atom) -> Size:
            if atom in self._solved:
                return self.simplified(self._solved[atom])
            if type(atom) in OPERATIONS and any(a in self._solved for a in all_atoms(atom)):
                return OPERATIONS[type(atom)](*map(self.simplified, atom.operands))
            return atom

        return replace_atoms(size, replace) if self._solved else size

    def hint(self, size: Size) -> int:
        return int(evaluate(size, self._hints.__getitem__, self._hints))

    def record(self, size: Size, relation: str) -> None:
        """Note that `size <relation> 0` holds now and has to hold in later runs."""
        size = self.simplified(size)
        if isinstance(size, SymInt):
            self._conditions[size, relation] = None
            if relation == "==":
                self._solve(size)

    def _solve(self, zero: SymInt) -> None:
        symbols = [atom for atom in zero.atoms if isinstance(atom, Symbol)]
        for symbol in sorted(symbols, key=lambda atom: -atom.operands[0]):
            factor, rest = split_multiples(zero, symbol)
            if not isinstance(factor, int) or symbol in all_atoms(rest):
                continue
            value, inexact = split_multiples(-rest if factor > 0 else rest, abs(factor))
            if inexact == 0 and nonnegative(value):
                self._solved[symbol] = value
                return

    def matcher(self) -> Callable[[Sequence[int]], tuple[int, ...] | None]:
        """A fast function from a run's facts to the symbols' values, or None if a guard fails."""
        function = PythonFunction()
        for number in self._pinned:
            function.lines.append(f"if facts[{number}] != {self.shape_hints[number]}: return None")
        for symbol in self.symbols:
            if (number := symbol.operands[0]) < 0:
                continue
            function.lines.append(
                f"{symbol} = {'-' * (self.shape_hints[number] < 0)}facts[{number}]"
            )
            function.lines.append(f"if {symbol} < 1: return None")
        for size, relation in self._conditions:
            value = function.name(size)
            if relation == _DEFINES:
                function.lines.append(f"{self._names[size]} = {value}")
            else:
                function.lines.append(f"if not {value} {relation} 0: return None")
        return function.finish("facts", f"({''.join(f'{s}, ' for s in self.symbols)})")


def hint(size: Size) -> int:
    """The size in the run being compiled for. It records no guard, so nothing may rest on it."""
    return size if isinstance(size, int) else _current.get().hint(size)


def describe(shape: Sequence[Size]) -> str:
    return str([hint(size) for size in shape])


def is_equal(a: Size, b: Size) -> bool:
    difference = a - b
    if isinstance(difference, int):
        return difference == 0
    if nonnegative(difference - 1) or nonnegative(-difference - 1):
        return False
    answer = hint(difference) == 0
    _current.get().record(difference, "==" if answer else "!=")
    return answer


def is_less(a: Size, b: Size) -> bool:
    if nonnegative(a - b):
        return False
    if nonnegative(b - a - 1):
        return True
    answer = hint(a - b) < 0
    _current.get().record(a - b, "<" if answer else ">=")
    return answer


def clamp(size: Size, low: Size, high: Size) -> Size:
    """The size held to a range, by guards: later formulas stay free of min and max."""
    if is_less(high, size):
        size = high
    return low if is_less(size, low) else size


def shortened(length: Size) -> Size:
    """A length that is known to be positive, as a symbol of its own if its formula is too deep."""
    if isinstance(length, int) or depth_of(length) <= _DEEPEST_LENGTH:
        return length
    return _current.get().name(length)


def pin(size: Size) -> int:
    """The size as a number. Every other value will compile again."""
    value = hint(size)
    is_equal(size, value)
    return value


def require_equal(a: Size, b: Size, what: str) -> Size:
    """The simpler of two sizes that must agree."""
    if not is_equal(a, b):
        raise InvalidArgument(f"{what} differ: {hint(a)} and {hint(b)}")
    return b if isinstance(b, int) else a
