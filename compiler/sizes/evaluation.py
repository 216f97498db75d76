"""Formulas to numbers: by walking them once, or through generated Python for every run."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mortise.compiler.sizes.generated import GeneratedFunction
from mortise.compiler.sizes.symbolic import (
    Atom,
    Index,
    Lookup,
    Max,
    Min,
    Quotient,
    Remainder,
    Size,
    Symbol,
    SymInt,
)

TYPICAL_SIZE = 256
"""Stands for every symbol where a choice needs magnitudes. The first run's sizes would be a
worse guide: a 1x1 warm-up would decide for good."""

_SOURCE: dict[type[Atom], str] = {
    Min: "{0} if {0} < {1} else {1}",
    Max: "{0} if {0} > {1} else {1}",
}
_SOURCE |= {Quotient: "{} // ({} or 1)", Remainder: "{} % ({} or 1)"}
"""Only the schedule of an empty tensor divides by 0, and nothing runs on that."""


def evaluate(size: Size, leaf: Callable[[Atom], Any], known: dict[Atom, Any] | None = None) -> Any:
    """The value of a formula, given those of its symbols, indices and lookups: ints or arrays."""
    if isinstance(size, int):
        return size
    known = {} if known is None else known
    for atom in size.atoms:
        if atom in known:
            continue
        if type(atom) not in _SOURCE:
            known[atom] = leaf(atom)
            continue
        a, b = (evaluate(operand, leaf, known) for operand in atom.operands)
        if isinstance(atom, Quotient | Remainder):
            b = 1 if isinstance(b, int) and b == 0 else b
            known[atom] = a // b if isinstance(atom, Quotient) else a % b
        elif isinstance(a, int) and isinstance(b, int):
            known[atom] = min(a, b) if isinstance(atom, Min) else max(a, b)
        else:
            known[atom] = np.minimum(a, b) if isinstance(atom, Min) else np.maximum(a, b)
    result = 0
    for monomial, factor in size.terms:
        term = factor
        for atom in monomial:
            term = term * known[atom]
        result = result + term
    return result


def estimate(size: Size, at: Mapping[Index, int] | None = None) -> int:
    """A typical value, with loop indices as `at` gives them and 0 otherwise."""
    position = at or {}

    def leaf(atom: Atom) -> int:
        if isinstance(atom, Index | Lookup):
            return sum(position.get(index, 0) for index in atom.indices)
        return TYPICAL_SIZE

    return int(evaluate(size, leaf))


class PythonFunction:
    """Collects the body of a function over sizes, in which each formula is computed once."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[SymInt, str] = {}

    def name(self, size: Size) -> str:
        """Source for the size's value, valid in all later lines."""
        if isinstance(size, int | Symbol):
            return repr(size)
        if size not in self._names:
            if isinstance(size, Atom):
                source = _SOURCE[type(size)].format(*map(self.name, size.operands))
            else:
                source = " + ".join(
                    "*".join([str(factor)] * (factor != 1 or not atoms) + [*map(self.name, atoms)])
                    for atoms, factor in size.terms
                )
            self._names[size] = f"v{len(self._names)}"
            self.lines.append(f"{self._names[size]} = {source}")
        return self._names[size]

    def finish(self, parameters: str, result: str) -> Callable[..., Any]:
        body = "\n    ".join([*self.lines, f"return {result}"])
        return GeneratedFunction(f"def sizes({parameters}):\n    {body}")


def evaluator(
    symbols: Sequence[Symbol], groups: Sequence[Sequence[Size]]
) -> Callable[..., tuple[tuple[int, ...], ...]]:
    """A fast function from the symbols' values to the values of each group of sizes."""
    function = PythonFunction()
    tuples = ["(" + "".join(f"{function.name(n)}, " for n in group) + "), " for group in groups]
    return function.finish(", ".join(map(repr, symbols)), f"({''.join(tuples)})")
