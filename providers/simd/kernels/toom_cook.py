"""Winograd's transforms along one axis: `outputs` results of a `taps`-tap filter from
`outputs + taps - 1` products.

Filter and data are evaluated as polynomials at a few points, multiplied there, and interpolated.
The points are 0, pairs of opposite sign, and for an even count, infinity. Each pair shares the
sums of its even and odd terms.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from mortise.compiler.dtypes import Array
from mortise.compiler.kernel.builder import Value

_PAIRS = ((), (1.0,), (0.625, 1.5), (0.5, 1.0, 2.0))
"""By their number. Points near 1 lose the least to rounding, and these have exact powers."""
MOST_POINTS = 2 * len(_PAIRS)


@dataclass(frozen=True)
class Transform:
    outputs: int
    taps: int

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def _pairs(self) -> tuple[float, ...]:
        return _PAIRS[(self.points - 1) // 2]

    @property
    def _finite(self) -> list[float]:
        return [0.0, *(sign * point for point in self._pairs for sign in (1, -1))]

    @property
    def _has_infinity(self) -> bool:
        return self.points % 2 == 0

    def filter_matrix(self) -> Array:
        """`[points, taps]`. It carries the interpolation's divisions, which thus cost nothing."""
        rows = [
            point ** np.arange(self.taps) / math.prod(point - p for p in self._finite if p != point)
            for point in self._finite
        ]
        return np.array(rows + [np.eye(self.taps)[-1]] * self._has_infinity)

    def transform_input(self, data: Sequence[Value]) -> list[Value]:
        """From `points` neighbouring inputs to the factor at each point."""

        def vanishing_but_at(*points: float) -> list[float]:
            return [*polyfromroots([p for p in self._finite if p not in points])]

        factors = [_weighted(zip(vanishing_but_at(0), data, strict=False))]
        for point in self._pairs:
            shared = vanishing_but_at(point, -point)
            odd, even = (_weighted(zip(shared, data[n:], strict=False)) for n in (0, 1))
            factors += [_weighted([(1, even), (sign * point, odd)]) for sign in (1, -1)]
        if self._has_infinity:
            factors.append(_weighted(zip(vanishing_but_at(), data, strict=True)))
        return factors

    def transform_output(self, products: Sequence[Value]) -> list[Value]:
        """From the product at each point to the outputs."""
        pairs = zip(self._pairs, products[1::2], products[2::2], strict=False)
        parts = [(point, (plus + minus, plus - minus)) for point, plus, minus in pairs]
        terms = [[(point**n, part[n % 2]) for point, part in parts] for n in range(self.outputs)]
        terms[0].append((1, products[0]))
        if self._has_infinity:
            terms[-1].append((1, products[-1]))
        return list(map(_weighted, terms))


def _weighted(terms: Iterable[tuple[float, Value]]) -> Value:
    (weight, first), *others = sorted((t for t in terms if t[0]), key=lambda term: term[0] != 1)
    total = first if weight == 1 else first * float(weight)
    for weight, value in others:
        if abs(weight) == 1:
            total = total + value if weight > 0 else total - value
        else:
            total = value.multiply_add(float(weight), total)
    return total
