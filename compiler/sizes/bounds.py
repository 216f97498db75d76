"""Bounds on the integers that a kernel computes on its way to a formula's value.

Sums and products may wrap round at 64 bits, because a result that fits is then still right. The
operands of a division or a comparison have to be exact, and `require_exact` holds them to that in
every run. A kernel with 32-bit indices serves only the runs in which all its `magnitudes` fit.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from mortise.compiler.errors import Unsupported
from mortise.compiler.memo import memoised
from mortise.compiler.sizes import guards, symbolic
from mortise.compiler.sizes.symbolic import Atom, Index, Lookup, Quotient, Remainder, Size

_LARGEST_INTEGER = 2**63 - 1
_DIVISION_HEADROOM = 2**10
"""CPUs divide vectors of integers as doubles, whose 53 bits are this far short of an integer's."""


class IndexOverflow(Unsupported):
    """A kernel would divide or compare integers that do not fit it, at this run's sizes."""


@memoised
def magnitude(size: Size) -> Size:
    """What neither the formula nor any partial sum of its terms exceeds, in either direction.

    It holds at all positions, and so depends on no index.
    """
    return symbolic.total(
        abs(n) * symbolic.product(map(_atom_magnitude, atoms))
        for atoms, n in symbolic.terms_of(size)
    )


@memoised
def _atom_magnitude(atom: Atom) -> Size:
    """At least 1 for an atom that varies, so that no partial product exceeds the whole."""
    if not symbolic.varies(atom):
        return atom if symbolic.nonnegative(atom) else symbolic.maximum(atom, -atom)
    a, b = atom.operands
    if isinstance(atom, Index | Lookup):
        extent: Size = b
        return extent
    if isinstance(atom, Quotient):
        return magnitude(a) if symbolic.varies(b) else magnitude(a) // b + 1
    return magnitude(b) if isinstance(atom, Remainder) else magnitude(a) + magnitude(b) + 1


def fits(size: Size) -> bool:
    """Whether a formula without symbols stays within 64 bits, with all that is nested in it."""
    nested = (
        x
        for atom in symbolic.all_atoms(size)
        if type(atom) in symbolic.OPERATIONS
        for x in atom.operands
    )
    return not any(_overflows(magnitude(part)) for part in (size, *nested))


@dataclass
class Integers:
    """The formulas that a kernel evaluates, by what it does with them."""

    computed: dict[Size, None] = field(default_factory=dict)
    divided: dict[Size, None] = field(default_factory=dict)
    compared: dict[Size, None] = field(default_factory=dict)

    def note_operands(self, atom: Atom) -> None:
        a, b = atom.operands
        if isinstance(atom, Quotient | Remainder):
            # A remainder passes through the multiple of `b` below `a`, hence the sum.
            self.divided[magnitude(a) + magnitude(b)] = None
        else:
            self.compared.update(dict.fromkeys((a, b)))

    def magnitudes(self) -> list[Size]:
        """No value on the way to any of the formulas exceeds the greatest of these."""
        found = dict.fromkeys((*map(magnitude, (*self.computed, *self.compared)), *self.divided))
        largest = max((bound for bound in found if isinstance(bound, int)), default=0)
        return [largest, *(bound for bound in found if not isinstance(bound, int))]

    def exact_magnitudes(self) -> list[Size]:
        """All results are right, in 64 bits, if each of these fits."""
        scaled = (bound * _DIVISION_HEADROOM for bound in self.divided)
        return list(dict.fromkeys((*map(magnitude, self.compared), *scaled)))


def require_exact(magnitudes: Iterable[Size]) -> None:
    """Later runs are held to this too, by what is nearly always a single guard."""
    bounds = list(dict.fromkeys(magnitudes))
    if _overflows(symbolic.total(bounds)) and any(map(_overflows, bounds)):
        raise IndexOverflow(
            "the positions within a tensor need more than 64 bits at these sizes; "
            "use smaller pads, steps or lengths"
        )


def _overflows(bound: Size) -> bool:
    return guards.is_less(_LARGEST_INTEGER, bound)


def wrapped(number: int) -> int:
    """A coefficient as a kernel takes it: the 64-bit integer that gives the same products."""
    return (number + 2**63) % 2**64 - 2**63
