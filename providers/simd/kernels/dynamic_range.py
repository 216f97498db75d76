"""Tells whether the inputs of a patch are alike enough for Winograd's transforms.

A transform mixes all pixels of a patch, so the rounding error of the largest reaches every output.
A pixel's *magnitude* is that of its largest channel. Magnitudes are compared by their bits, which
are ordered as they are, with infinity and NaN above them all.
"""

import numpy as np

from mortise.compiler.dtypes import BOOL, I32, U32
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.kernel.builder import Int, Value
from mortise.providers.simd.kernels.task import Task

WIDEST_RANGE = 32
"""The most by which two pixels of a patch may differ. The error bound is proportional to it."""
LARGEST_INPUT = 2.0**64
"""Below this no transform overflows, given weights below `planning.winograd.LARGEST_WEIGHT`."""

_PADDING = -1
"""Below every magnitude as a signed integer, and above every one as an unsigned."""


def _bits(number: float) -> int:
    return int(np.float32(number).view(I32))


class DynamicRange:
    def __init__(self, k: Task, pixels: int) -> None:
        self._k, self._size = k, pixels * k.lanes
        self._magnitudes = k.scratch(I32, self._size)
        """A vector for each pixel, whose largest lane is its magnitude."""

    def clear(self) -> None:
        k = self._k
        with k.loop(0, self._size, k.lanes) as n:
            self._magnitudes.store(n, k.value(_PADDING, I32, k.lanes))

    def note(self, pixel: Int, channels: Value, mask: Value | None) -> None:
        place, bits = self._magnitudes.at(pixel * self._k.lanes), abs(channels).bitcast(I32)
        bits = bits if mask is None else where(mask, bits, 0)
        place.store(0, place.load(0, self._k.lanes).maximum(bits))

    def is_narrow(self) -> Value:
        """Whether all that was noted is finite and within the range, or else all zeros."""
        k = self._k
        greatest = k.variable(k.value(0, I32, k.lanes))
        with k.loop(0, self._size, k.lanes) as n:
            greatest.value = greatest.value.maximum(self._magnitudes.load(n, k.lanes))
        largest = greatest.value.across("maximum")
        least = (largest - (_bits(WIDEST_RANGE) - _bits(1))).maximum(largest.minimum(1))
        narrow = k.variable(k.value(largest < _bits(LARGEST_INPUT), BOOL))
        with k.loop(0, self._size, k.lanes) as n:
            lanes = self._magnitudes.load(n, k.lanes).bitcast(U32)
            narrow.value &= (lanes >= least.bitcast(U32)).across("or")
        return narrow.value
