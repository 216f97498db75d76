"""Floating-point sums whose rounding error does not grow with their length.

Adding n terms one by one loses up to n roundings, and a sum of ten million can be 1% off. So a
kernel adds a block of terms into *partial sums*, and then carries those into *totals*. In a very
long sum the carry is compensated, as in Kahan's summation: what the total could not absorb stays
in the partial sum, so the compensation needs no register of its own.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from mortise.compiler.dtypes import FLOATS
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.kernel.builder import Int, KernelBuilder, Value, Variable
from mortise.compiler.sizes.symbolic import Size, nonnegative

BLOCK = 128
"""Terms of a product between two carries. onnxruntime's products use blocks of 128 or more."""
MOST_PLAIN_CARRIES = 32
"""Up to this many blocks, their totals lose less to rounding than the blocks themselves."""

Pair = tuple[Value, ...]
"""A number in twice the precision: a rounded value, and what the rounding left over."""


def kahan_add(total: Value, partial: Value) -> Pair:
    """`total + partial`. An infinite sum leaves nothing over, or the next would be NaN."""
    rounded = total + partial
    return rounded, _finite(partial - (rounded - total))


def pair_sum(a: Pair, b: Pair) -> Pair:
    """Knuth's two-sum of the rounded values, whose error joins what was left over."""
    rounded = a[0] + b[0]
    taken = rounded - a[0]
    return rounded, (a[0] - (rounded - taken)) + (b[0] - taken) + (a[1] + b[1])


def pair_quotient(pair: Pair, divisor: Value) -> Value:
    """The pair over an integer, rounded only once. It needs a renderer that has `fma`."""
    high = divisor.cast(pair[0].dtype)
    low = (divisor - high.cast(divisor.dtype)).cast(high.dtype)
    guess = pair[0] / high
    remainder = guess.apply("fma", -guess, high, pair[0]) + (pair[1] - guess * low)
    return guess + _finite(remainder / high)


def _finite(x: Value) -> Value:
    return where(abs(x) < math.inf, x, 0)


class Totals:
    """The totals behind some partial sums of `terms` terms. Short or integer sums have none.

    After `finish`, the partial sums hold the whole sums.
    """

    def __init__(
        self,
        k: KernelBuilder,
        partials: Sequence[Variable],
        terms: Size,
        block: int = BLOCK,
        new_total: Callable[[Value], Variable] | None = None,
    ) -> None:
        self._k, self._block = k, block
        self._is_compensated = not nonnegative(block * MOST_PLAIN_CARRIES - terms)
        is_long = partials[0].dtype in FLOATS and not nonnegative(block - terms)
        kept = partials if is_long else ()
        self._totals = {x: (new_total or k.variable)(k.value(0, x.dtype, x.lanes)) for x in kept}
        self._waiting = k.variable(0) if is_long else None

    def count(self, terms: int = 1) -> None:
        """Note that each partial sum has taken more terms, and carry once they fill a block."""
        if self._waiting is not None:
            self._waiting.value += terms
            with self._k.when(self._waiting.value >= self._block):
                self._waiting.value = 0
                self._carry()

    @contextmanager
    def loop(self, count: Int) -> Iterator[Value]:
        """A loop that adds one term in each step, and then finishes. It is faster than `count`."""
        k = self._k
        if not self._totals:
            with k.loop(0, count) as step:
                yield step
            return
        with k.loop(0, count, self._block) as first:
            with k.loop(first, k.min(first + self._block, count)) as step:
                yield step
            self._carry()
        self.finish()

    def scale(self, partial: Variable, factor: Value) -> None:
        """Multiply one of the sums, as it stands so far."""
        partial.value *= factor
        if partial in self._totals:
            self._totals[partial].value *= factor

    def finish(self) -> None:
        for partial, total in self._totals.items():
            partial.value += total.value

    def _carry(self) -> None:
        for partial, total in self._totals.items():
            if self._is_compensated:
                total.value, partial.value = kahan_add(total.value, partial.value)
            else:
                total.value, partial.value = total.value + partial.value, 0
