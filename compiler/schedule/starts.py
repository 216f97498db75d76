"""Takes constant offsets out of kernels, so that the steps of an unrolled RNN share their code."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from mortise.compiler.ir.scalar import Rewriter
from mortise.compiler.sizes.symbolic import (
    Size,
    Start,
    SymInt,
    has_lookups,
    iterations_in,
    nonnegative,
    product,
    terms_of,
    total,
    varies,
)

T = TypeVar("T")

_LONGEST_VECTOR = 16
"""A kernel may ask whether an offset is a multiple of up to this many elements."""


@dataclass
class Starts:
    """Those of one launch. The first access to a buffer decides, and others are relative to it."""

    values: dict[Size, Size] = field(default_factory=dict)
    _shifts: dict[int, Size] = field(default_factory=dict)

    def relative(self, slot: int, offset: Size) -> Size:
        """The same offset, in terms of the slot's `Start` if it has one."""
        if slot not in self._shifts:
            self._shifts[slot] = 0
            fixed = [
                product(atoms) * factor
                for atoms, factor in terms_of(offset)
                if not any(varies(atom) or iterations_in(atom) for atom in atoms)
            ]
            if (start := total(fixed)) != 0 and nonnegative(start) and not has_lookups(offset):
                unit = math.gcd(_LONGEST_VECTOR, *(factor for _, factor in terms_of(start)))
                self.values[Start(slot)] = start // unit
                self._shifts[slot] = Start(slot) * unit - start
        return offset + self._shifts[slot]


def resolved(values: list[T], starts: Mapping[Size, Size]) -> list[T]:
    """A kernel's parameters or bounds, for the launch that has these starts."""
    if not starts:
        return values
    rewriter = Rewriter(starts)
    return [rewriter.size(x) if isinstance(x, SymInt) else x for x in values]  # type: ignore[misc]
