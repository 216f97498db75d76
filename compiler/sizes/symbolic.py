"""Symbolic integers over input sizes and loop indices.

Each is a polynomial with integer coefficients whose unknowns are *atoms*. These formulas are
canonical and interned, so `==` says whether two are written alike, and a constant is a plain
`int`. Questions whose answer depends on the inputs go through `guards`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, reduce
from operator import attrgetter, mul
from typing import Any, ClassVar, Protocol, Self, TypeAlias, cast
from weakref import WeakValueDictionary

from mortise.compiler.memo import memoised

Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"

_MOST_SHIFTED_FACTORS = 6
"""A proof by shifting doubles its work with each factor. What is not proved becomes a guard."""
_MOST_MULTIPLIED_TERMS = 1 << _MOST_SHIFTED_FACTORS
"""Beyond it a product of sums is left as it is. A shift has to stay within it to be a proof."""

_DEPENDS_ON_DATA, _INDICES, _ORDER = map(attrgetter, ("depends_on_data", "indices", "order"))
_interned: WeakValueDictionary[object, Any] = WeakValueDictionary()


class SymInt:
    terms: Terms
    indices: frozenset[Index]
    """The loop indices that the value depends on."""
    atoms: tuple[Atom, ...]
    """The unknowns of the polynomial itself, without those nested inside them."""
    depends_on_data: bool
    order: int
    """A sort key that is the same in every process, so that generated source is too."""

    @memoised
    def __add__(self, other: Size) -> Size:
        return self if other == 0 else _polynomial((*self.terms, *terms_of(other)))

    @memoised
    def __mul__(self, other: Size) -> Size:
        if other == 1:
            return self
        if isinstance(other, int):
            return _of_sorted(tuple([(atoms, a * other) for atoms, a in self.terms if other]))
        shorter, longer = sorted((self, other), key=lambda size: len(terms_of(size)))
        count = len(terms_of(shorter))
        if count > 1 and count * len(terms_of(longer)) > _MOST_MULTIPLIED_TERMS:
            for factor, rest in ((longer, shorter), (shorter, longer)):
                if not varies(factor):
                    return Quotient(factor, 1) * rest
        return _polynomial(
            (tuple(sorted(left + right, key=_ORDER)), a * b)
            for left, a in self.terms
            for right, b in terms_of(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    @memoised
    def __sub__(self, other: Size) -> Size:
        return _polynomial([*self.terms, *[(atoms, -a) for atoms, a in terms_of(other)]])

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, divisor: Size) -> Size:
        return _divide(self, divisor)[0]

    def __rfloordiv__(self, dividend: Size) -> Size:
        return _divide(dividend, self)[0]

    def __mod__(self, divisor: Size) -> Size:
        return _divide(self, divisor)[1]

    def __rmod__(self, dividend: Size) -> Size:
        return _divide(dividend, self)[1]

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling has to intern the value."""
        if isinstance(self, Atom):
            return type(self), self.operands
        return _of_sorted, (self.terms,)

    def __repr__(self) -> str:
        return " + ".join(
            "*".join(map(repr, monomial if factor == 1 and monomial else (factor, *monomial)))
            for monomial, factor in self.terms
        )

    @cached_property
    def lower_bound(self) -> float:
        span = span_of(self)
        if span is None:
            return -math.inf
        return span[0] if isinstance(span[0], int) else _floor_of_polynomial(span[0])

    @cached_property
    def span(self) -> tuple[Size, Size] | None:
        """The least and greatest value over all loop indices, if they can be told."""
        low: Size = 0
        high: Size = 0
        for monomial, factor in self.terms:
            spans = [span_of(atom) for atom in monomial]
            known = [span for span in spans if span is not None]
            if len(known) < len(spans):
                return None
            if len(known) > 1 and not all(nonnegative(span[0]) for span in known):
                return None
            ends = [factor * product(span[end] for span in known) for end in (0, 1)]
            low, high = low + ends[factor < 0], high + ends[factor > 0]
        return low, high


Size: TypeAlias = int | SymInt


class Atom(SymInt):
    """A formula that is no sum or product. Subclasses are made by calling them with operands."""

    kind: ClassVar[int]
    operands: tuple[Any, ...]

    def __new__(cls, *operands: Any) -> Self:
        atom: Self | None = _interned.get((cls, operands))
        if atom is None:
            atom = super().__new__(cls)
            atom.operands = operands
            atom.terms = (((atom,), 1),)
            atom.atoms = (atom,)
            inherited = cls is not Index and any(map(has_lookups, operands))
            atom.depends_on_data = cls is Lookup or inherited
            atom.order = hash((cls.kind, *map(order_of, operands)))
            atom.indices = atom._indices()
            atom = cast(Self, _interned.setdefault((cls, operands), atom))
        return atom

    def _indices(self) -> frozenset[Index]:
        return frozenset().union(*map(indices_of, self.operands))

    @cached_property
    def floor(self) -> float:
        """A number that the atom is never below."""
        return -math.inf

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.operands}"


class Symbol(Atom):
    """`Symbol(number)`: a size known only at run time, and at least 1."""

    kind = 1
    floor = 1

    def __repr__(self) -> str:
        return f"s{self.operands[0]}".replace("-", "_")  # Also its name in generated Python.


class MaybeZero(Symbol):
    """A symbol that may also be 0. `ir/emptiness.py` says where that is allowed."""

    floor = 0


class Iteration(MaybeZero):
    """The number of a `Loop`'s current iteration. A loop within another has the higher operand."""

    kind = 8

    def __repr__(self) -> str:
        return f"n{self.operands[0]}"


class Start(MaybeZero):
    """Stands in a kernel for where its n-th buffer is used. Each launch has a value of its own."""

    kind = 9

    def __repr__(self) -> str:
        return f"b{self.operands[0]}"


class Index(Atom):
    """`Index(number, extent)`: a loop variable from 0 to `extent - 1`."""

    kind = 2

    def _indices(self) -> frozenset[Index]:
        return frozenset({self})

    @property
    def extent(self) -> Size:
        extent: Size = self.operands[1]
        return extent

    @cached_property
    def span(self) -> tuple[Size, Size]:
        return 0, self.extent - 1

    def __repr__(self) -> str:
        return f"i{self.operands[0]}"


class Computed(Protocol):
    """A value computed from data; `ir.scalar` has the only kind."""

    indices: frozenset[Index]
    order: int


class Lookup(Atom):
    """`Lookup(computed, extent)`: a position that comes from data, known to be in range."""

    kind = 3

    @cached_property
    def span(self) -> tuple[Size, Size]:
        return 0, self.operands[1] - 1


class Quotient(Atom):
    """`dividend // divisor`, for a positive divisor."""

    kind = 4

    @cached_property
    def floor(self) -> float:
        dividend, divisor = self.operands
        low = floor_of(dividend)
        if isinstance(divisor, int) and low > -math.inf:
            return low // divisor
        return min(low, 0)

    @cached_property
    def span(self) -> tuple[Size, Size] | None:
        dividend, divisor = self.operands
        span = span_of(dividend)
        if span is None or varies(divisor):
            return None
        return span[0] // divisor, span[1] // divisor


class Remainder(Atom):
    """`dividend % divisor`, for a positive divisor."""

    kind = 5
    floor = 0

    @cached_property
    def span(self) -> tuple[Size, Size] | None:
        return None if varies(self.operands[1]) else (0, self.operands[1] - 1)


class _Extreme(Atom):
    @cached_property
    def span(self) -> tuple[Size, Size] | None:
        (a, b), combine = map(span_of, self.operands), OPERATIONS[type(self)]
        return (combine(a[0], b[0]), combine(a[1], b[1])) if a and b else None

    @cached_property
    def floor(self) -> float:
        return (min if isinstance(self, Min) else max)(map(floor_of, self.operands))


class Min(_Extreme):
    kind = 6


class Max(_Extreme):
    kind = 7


def terms_of(size: Size) -> Terms:
    return (((), size),) if isinstance(size, int) else size.terms


def order_of(value: Size | Computed) -> int:
    return value if isinstance(value, int) else value.order


def indices_of(value: Size | Computed) -> frozenset[Index]:
    return frozenset() if isinstance(value, int) else value.indices


def all_atoms(size: Size) -> Iterator[Atom]:
    """The atoms of a formula at every depth; the extents of indices and lookups are not entered."""
    pending = [size]
    seen: set[Atom] = set()
    while pending:
        formula = pending.pop()
        for atom in () if isinstance(formula, int) else formula.atoms:
            if atom not in seen:
                seen.add(atom)
                yield atom
                if not isinstance(atom, Index | Lookup):
                    pending.extend(atom.operands)


@memoised
def iterations_in(size: Size) -> tuple[Iteration, ...]:
    """Those that the size depends on, innermost first."""
    found = (atom for atom in all_atoms(size) if isinstance(atom, Iteration))
    return tuple(sorted(found, key=lambda atom: -atom.operands[0]))


def has_lookups(size: Size) -> bool:
    return isinstance(size, SymInt) and size.depends_on_data


def varies(size: Size) -> bool:
    """Whether the value can change within one run: it depends on a loop index or on data."""
    return bool(indices_of(size)) or has_lookups(size)


def span_of(size: Size) -> tuple[Size, Size] | None:
    return size.span if isinstance(size, SymInt) and varies(size) else (size, size)


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    kept = [term for term in sums.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: [atom.order for atom in term[0]])
    return _of_sorted(tuple(kept))


def _of_sorted(terms: Terms) -> Size:
    if not terms:
        return 0
    if len(terms) == 1:
        monomial, factor = terms[0]
        if not monomial:
            return factor
        if len(monomial) == 1 and factor == 1:
            return monomial[0]
    formula: SymInt | None = _interned.get(terms)
    if formula is None:
        formula = SymInt()
        formula.terms = terms
        formula.atoms = atoms = tuple({atom: None for monomial, _ in terms for atom in monomial})
        formula.depends_on_data = any(map(_DEPENDS_ON_DATA, atoms))
        formula.order = hash(tuple([(factor, *map(_ORDER, own)) for own, factor in terms]))
        formula.indices = frozenset().union(*map(_INDICES, atoms))
        formula = _interned.setdefault(terms, formula)
    return formula


def total(sizes: Iterable[Size]) -> Size:
    return _polynomial(term for size in sizes for term in terms_of(size))


def product(sizes: Iterable[Size]) -> Size:
    return reduce(mul, sizes, 1)


def floor_of(size: Size) -> float:
    """A number that the size is never below, whatever the inputs and loop indices."""
    return size if isinstance(size, int) else size.lower_bound


def _floor_of_polynomial(size: SymInt) -> float:
    if any(atom.floor == -math.inf for atom in size.atoms):
        return -math.inf
    terms = size.terms
    if all(atom.floor >= 0 for atom in size.atoms):
        signs = {factor > 0 for monomial, factor in terms if monomial}
        if signs == {True}:
            return sum(factor * math.prod(a.floor for a in atoms) for atoms, factor in terms)
        if signs == {False}:
            return -math.inf
    if max(len(monomial) for monomial, _ in terms) > _MOST_SHIFTED_FACTORS:
        return -math.inf
    # Rewritten over unknowns that start at 0, a polynomial without negative coefficients is
    # least where they all are 0.
    shifted = terms_of(replace_atoms(size, lambda atom: atom + int(atom.floor)))
    if any(factor < 0 for monomial, factor in shifted if monomial):
        return -math.inf
    return dict(shifted).get((), 0)


def nonnegative(size: Size) -> bool:
    """True if `size >= 0` can be proved; False says nothing."""
    return floor_of(size) >= 0


@memoised
def within(size: Size, extent: Size) -> bool:
    """True if `0 <= size < extent` can be proved."""
    return nonnegative(size) and nonnegative(extent - 1 - size)


@memoised
def minimum(a: Size, b: Size) -> Size:
    if nonnegative(b - a):
        return a
    return b if nonnegative(a - b) else Min(*sorted((a, b), key=order_of))


@memoised
def maximum(a: Size, b: Size) -> Size:
    if nonnegative(a - b):
        return a
    return b if nonnegative(b - a) else Max(*sorted((a, b), key=order_of))


def flag(size: Size) -> Size:
    """1 if the size is positive, and otherwise 0."""
    return minimum(maximum(size, 0), 1)


@memoised
def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + (divisor - 1)) // divisor


def round_up(size: Size, multiple: Size) -> Size:
    return ceil_div(size, multiple) * multiple


@memoised
def split_multiples(size: Size, divisor: Size) -> tuple[Size, Size]:
    """`(whole, rest)` with `size == whole * divisor + rest`, by taking the terms that divide."""
    if size == divisor:
        return 1, 0
    (unknowns, scale), *others = terms_of(divisor)
    if others:
        return 0, size
    whole, rest = [], []
    for monomial, factor in terms_of(size):
        left = list(monomial)
        for atom in unknowns:
            if atom in left:
                left.remove(atom)
        if not monomial and not unknowns:
            whole.append((monomial, factor // scale))
            rest.append((monomial, factor % scale))
        elif factor % scale == 0 and len(left) == len(monomial) - len(unknowns):
            whole.append((tuple(left), factor // scale))
        else:
            rest.append((monomial, factor))
    return _polynomial(whole), _polynomial(rest)


@memoised
def _divide(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return divmod(dividend, divisor)
    whole, rest = split_multiples(dividend, divisor)
    if rest == 0 or within(rest, divisor):
        return whole, rest
    if within(rest + divisor, divisor):
        return whole - 1, rest + divisor
    if isinstance(divisor, int):
        # (64*h + e) // 128 is h // 2 when e < 64.
        for common in sorted({math.gcd(f, divisor) for _, f in terms_of(rest)} - {1, divisor}):
            coarse, fine = split_multiples(rest, common)
            if within(fine, common):
                quotient, remainder = _divide(coarse, divisor // common)
                return whole + quotient, remainder * common + fine
    remainder = Remainder(rest, divisor)
    if isinstance(rest, Remainder) and split_multiples(rest.operands[1], divisor)[1] == 0:
        remainder = rest.operands[0] % divisor
    constant = dict(terms_of(rest)).get((), 0)
    inner = rest - constant
    if isinstance(inner, Quotient):
        top, bottom = inner.operands
        return whole + (top + constant * bottom) // (bottom * divisor), remainder
    return whole + Quotient(rest, divisor), remainder


def replace_atoms(size: Size, replacement: Callable[[Atom], Size]) -> Size:
    """The polynomial with each of its own unknowns replaced."""
    if isinstance(size, int):
        return size
    new = {atom: replacement(atom) for atom in size.atoms}
    if all(atom is value for atom, value in new.items()):
        return size
    return total(product(map(new.__getitem__, atoms)) * factor for atoms, factor in size.terms)


OPERATIONS: dict[type[Atom], Callable[[Size, Size], Size]] = {
    Quotient: lambda a, b: a // b,
    Remainder: lambda a, b: a % b,
    Min: minimum,
    Max: maximum,
}
"""How to make each compound atom from its operands, with simplification."""
