"""Tells whether the inputs of a patch are alike enough for Winograd's transforms.

A transform mixes all pixels of a patch, so the rounding error of the largest reaches every output.
That is harmless to an output whose own window holds a pixel nearly as large. A pixel's *magnitude*
is that of its largest channel. Magnitudes are compared by their bits, which are ordered as they
are, with infinity and NaN above them all.
"""

import numpy as np

from mortise.compiler.dtypes import I32, I64, U32
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.kernel.builder import Int, Value
from mortise.providers.simd.kernels.patch_grid import Corner, PatchGrid

WINDOW_RANGE = 32
"""How much larger a patch's largest pixel may be than the largest in any one output's window.
The error bound is proportional to it."""
PIXEL_RANGE = 1024
"""How much larger it may be than any pixel that is not zero. An outlier that all windows share
would otherwise blur the outputs that give it little weight."""
LARGEST_INPUT = 2.0**64
"""Below this no transform overflows, given weights below `planning.winograd.LARGEST_WEIGHT`."""


def _bits(number: float) -> int:
    return int(np.float32(number).view(I32))


class DynamicRange:
    """Of one patch, from the place in the kernel where it is made."""

    def __init__(self, grid: PatchGrid) -> None:
        self._grid, k = grid, grid.k
        self._magnitudes = k.scratch(I32, grid.points)
        """The largest pixel that windows see at each point, among the filter's pieces."""
        self._largest = k.variable(k.value(0, I32))
        self._below_smallest = k.variable(k.value(_bits(np.inf), U32))
        """One less than the smallest magnitude. A zero wraps round, and so does not count."""
        if grid.pieces > 1:
            with k.loop(0, grid.points) as point:
                self._magnitudes.store(point, 0)

    def note(self, point: Int, magnitude: Value, *, is_whole_piece: Value) -> None:
        """A filter's last piece may be padded with zeros, so a window need not see its pixels."""
        self._largest.value = self._largest.value.maximum(magnitude)
        self._below_smallest.value = self._below_smallest.value.minimum(magnitude.bitcast(U32) - 1)
        if self._grid.pieces > 1:
            magnitude = where(is_whole_piece, magnitude, 0).maximum(self._magnitudes.load(point))
        self._magnitudes.store(point, magnitude)

    def is_narrow(self, corner: Corner) -> Value:
        """Whether the pixels are finite and within both ranges, or else all zeros."""
        largest = self._largest.value
        spread = largest - self._below_smallest.value.bitcast(I32)
        least = (largest - (_bits(WINDOW_RANGE) - _bits(1))).maximum(largest.minimum(1))
        return (
            (largest < _bits(LARGEST_INPUT))
            & (spread <= _bits(PIXEL_RANGE) - _bits(1))
            & self._each_window_reaches(least, corner)
        )

    def _each_window_reaches(self, least: Value, corner: Corner) -> Value:
        """Sets of points are the bits of integers. An output has the bit of its first point."""
        grid, k = self._grid, self._grid.k
        large = k.variable(0)
        with k.loop(0, grid.points) as point:
            large.value |= (self._magnitudes.load(point) >= least).cast(I64) << point
        reached, outputs, stride = large.value, k.value(1), 1
        for axis in reversed(grid.transformed):
            seen, line = reached, outputs
            for tap in range(1, axis.transform.taps):
                reached |= seen >> (tap * stride)
            outputs = k.value(0)
            for step in range(axis.transform.outputs):
                position = k.value(corner[axis] + step * axis.window.dilation)
                outputs |= where(position < k.size(axis.output.extent), line << (step * stride), 0)
            stride *= axis.transform.points
        return (outputs & ~reached).equals(0)
