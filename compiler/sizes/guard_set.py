"""The symbols of one compilation, and the conditions under which its code is valid.

Code is compiled during a real run. That run's input dimensions, and any input elements that decide
a shape, are its *shape hints*. Each hint gets a symbol, and each assumption about them is a guard.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mortise.compiler.sizes import symbolic
from mortise.compiler.sizes.evaluation import PythonFunction, evaluate
from mortise.compiler.sizes.symbolic import (
    OPERATIONS,
    Atom,
    Iteration,
    MaybeZero,
    Size,
    Symbol,
    SymInt,
)

_DEFINES = "="


@dataclass(frozen=True)
class Relaxation:
    """What a compilation leaves to run-time arithmetic, although guards would give simpler code.

    Each such guard doubles the number of variants, so a stage gives them up if they keep failing.
    """

    choices: bool = False
    """Clamps, broadcasts, and the lengths of short last axes."""
    zeros: bool = False
    nonzero: frozenset[object] = frozenset()
    """The lengths, and the labels of the hints, that have to be guarded against 0 all the same."""


class GuardSet:
    def __init__(self, relaxation: Relaxation | None = None) -> None:
        self.relaxation = relaxation or Relaxation()
        self.shape_hints: list[int] = []
        self.symbols: list[Symbol] = []
        self.labels: list[str] = []
        """For each hint, the words in which a message names it."""
        self.choices: list[int] = []
        """The outcomes of the guards that `Relaxation.choices` would do without."""
        self.loop_guards: dict[Iteration, dict[tuple[Size, str], None]] = {}
        """The guards that depend on an iteration. The innermost loop checks them as it runs."""
        self._pinned: list[int] = []
        self._conditions: dict[tuple[SymInt, str], None] = {}
        self._solved: dict[Atom, Size] = {}
        self._hints: dict[Atom, int] = {}
        self._names: dict[Size, Symbol] = {}

    def add_shape_hint(self, value: int, label: str = "", *, pinned: bool = False) -> Size:
        """A size for the next hint. Later runs must keep its sign."""
        number = len(self.shape_hints)
        self.shape_hints.append(value)
        self.labels.append(label)
        may_be_zero = self.relaxation.zeros and value >= 0 and label not in self.relaxation.nonzero
        if pinned or (value == 0 and not may_be_zero):
            self._pinned.append(number)
            return value
        symbol = (MaybeZero if may_be_zero else Symbol)(number)
        self.symbols.append(symbol)
        self._hints[symbol] = abs(value)
        return symbol if value >= 0 else -symbol

    def add_iteration(self) -> Iteration:
        """The symbol of a new loop. Its body is compiled with the hints of the first iteration."""
        symbol = Iteration(len(self.loop_guards))
        self.loop_guards[symbol], self._hints[symbol] = {}, 0
        return symbol

    def name(self, size: SymInt) -> Size:
        """A symbol that stands for a positive size. Each run computes it from its hints."""
        if size not in self._names:
            # Hints count up from 0, and -1 is left to the providers.
            self._names[size] = symbol = Symbol(-2 - len(self._names))
            self.symbols.append(symbol)
            self._hints[symbol] = self.hint(size)
            self._conditions[size, _DEFINES] = None  # Ordered after the guards on its divisors.
        return self.simplified(self._names[size])

    @property
    def solved_count(self) -> int:
        """How many symbols a guard has made equal to a constant or to another size."""
        return len(self._solved)

    def simplified(self, size: Size) -> Size:
        """The size without the symbols that have been solved."""

        def replace(atom: Atom) -> Size:
            if atom in self._solved:
                return self.simplified(self._solved[atom])
            if type(atom) in OPERATIONS and any(
                a in self._solved for a in symbolic.all_atoms(atom)
            ):
                return OPERATIONS[type(atom)](*map(self.simplified, atom.operands))
            return atom

        return symbolic.replace_atoms(size, replace) if self._solved else size

    def hint(self, size: Size) -> int:
        return int(evaluate(size, self._hints.__getitem__, self._hints))

    def hint_at(self, size: Size, iteration: Iteration, number: int) -> int:
        return int(evaluate(size, lambda atom: number if atom is iteration else self._hints[atom]))

    def record(self, size: Size, relation: str) -> None:
        """Note that `size <relation> 0` holds now and has to hold in later runs."""
        size = self.simplified(size)
        if self.loop_guards and (iterations := symbolic.iterations_in(size)):
            self.loop_guards[iterations[0]][size, relation] = None
        elif isinstance(size, SymInt):
            self._conditions[size, relation] = None
            if relation == "==":
                self._solve(size)

    def _solve(self, zero: SymInt) -> None:
        symbols = [atom for atom in zero.atoms if isinstance(atom, Symbol)]
        for symbol in sorted(symbols, key=lambda atom: -atom.operands[0]):
            factor, rest = symbolic.split_multiples(zero, symbol)
            if not isinstance(factor, int) or symbol in symbolic.all_atoms(rest):
                continue
            value, inexact = symbolic.split_multiples(-rest if factor > 0 else rest, abs(factor))
            if inexact == 0 and symbolic.nonnegative(value):
                self._solved[symbol] = value
                return

    def matcher(self) -> Callable[[Sequence[int]], tuple[int, ...] | None]:
        """A fast function from a run's hints to the symbols' values, or None if a guard fails."""
        return self._checking(explains=False)

    def failed_guard(self, hints: Sequence[int]) -> str | None:
        """The first guard that a run's hints fail, in words."""
        found = self._checking(explains=True)(hints)
        if not isinstance(found, str):
            return None
        return re.sub(r"\bs(\d+)", lambda match: self.labels[int(match[1])], found)

    def _checking(self, *, explains: bool) -> Callable[..., Any]:
        function = PythonFunction()

        def require(value: str, size: Size, condition: str) -> None:
            failure = f"{size} {condition}" if explains else None
            function.lines.append(f"if not {value} {condition}: return {failure!r}")

        for number in self._pinned:
            require(f"hints[{number}]", Symbol(number), f"== {self.shape_hints[number]}")
        for symbol in self.symbols:
            if (number := symbol.operands[0]) >= 0:
                sign = "-" * (self.shape_hints[number] < 0)
                function.lines.append(f"{symbol} = {sign}hints[{number}]")
                require(str(symbol), -symbol if sign else symbol, f">= {symbol.floor}")
        for size, relation in self._conditions:
            value = function.name(size)
            if relation == _DEFINES:
                function.lines.append(f"{self._names[size]} = {value}")
            else:
                require(value, size, f"{relation} 0")
        return function.finish("hints", f"({''.join(f'{s}, ' for s in self.symbols)})")
