"""Tells whether the inputs of a patch are alike enough for Winograd's transforms.

A transform mixes all pixels of a patch, so the rounding error of the largest reaches every output.
That is harmless to an output whose own window holds a pixel nearly as large. A pixel's *magnitude*
is that of its largest channel. Magnitudes are compared by their bits, which are ordered as they
are, with infinity and NaN above them all.
"""

import numpy as np

from mortise.compiler.dtypes import BOOL, I32, I64
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.kernel.builder import Int, Value
from mortise.providers.simd.kernels.patch_grid import Corner, PatchGrid
from mortise.providers.simd.kernels.transpose import reduce_each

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
        self._pixels = grid.pieces * grid.points
        padded = -(-self._pixels // k.lanes) * k.lanes
        self._vectors = k.scratch(I32, padded * k.lanes)
        """A vector for each pixel, whose largest lane is the pixel's magnitude."""
        self._magnitudes = k.scratch(I32, padded)

    def note(self, piece: Int, point: Int, magnitudes: Value) -> None:
        self._vectors.store((point + piece * self._grid.points) * magnitudes.lanes, magnitudes)

    def is_narrow(self, corner: Corner) -> Value:
        """Whether the pixels are finite and within both ranges, or else all zeros."""
        k, lanes = self._grid.k, self._grid.k.lanes
        most = k.variable(k.value(0, I32, lanes))
        fewest = k.variable(k.value(_bits(np.inf), I32, lanes))
        with k.loop(0, self._pixels, lanes) as first:
            vectors = self._vectors.at(first * lanes)
            found = reduce_each([vectors.load(n * lanes, lanes) for n in range(lanes)], "maximum")
            exists = k.first_lanes(self._pixels - first, lanes)
            self._magnitudes.store(first, where(exists, found, 0))
            most.value = most.value.maximum(where(exists, found, 0))
            fewest.value = where(exists, fewest.value.minimum(found), fewest.value)
        largest = most.value.reduce_lanes("maximum")
        least = (largest - (_bits(WINDOW_RANGE) - _bits(1))).maximum(largest.minimum(1))
        is_narrow = k.variable(largest < _bits(LARGEST_INPUT))
        # In most patches every pixel is large enough by itself.
        with k.when((fewest.value < least).reduce_lanes("or")):
            is_narrow.value &= self._has_no_tiny_pixel(largest)
            is_narrow.value &= self._each_window_reaches(least, corner)
        return is_narrow.value

    def _has_no_tiny_pixel(self, largest: Value) -> Value:
        k, limit = self._grid.k, largest - (_bits(PIXEL_RANGE) - _bits(1))
        is_tiny = k.variable(k.value(False, BOOL, k.lanes))
        with k.loop(0, self._pixels, k.lanes) as first:
            magnitudes = self._magnitudes.load(first, k.lanes)
            is_tiny.value |= (magnitudes > 0) & (magnitudes < limit)
        return ~is_tiny.value.reduce_lanes("or")

    def _each_window_reaches(self, least: Value, corner: Corner) -> Value:
        """Sets of points are the bits of integers. An output has the bit of its first point."""
        grid, k = self._grid, self._grid.k
        large = k.variable(0)
        # A filter's last piece may be padded with zeros, so a window need not see its pixels.
        with grid.each_piece(corner) as (piece, _, is_whole), k.when(is_whole):
            with k.loop(0, grid.points) as point:
                magnitude = self._magnitudes.load(point + piece * grid.points)
                large.value |= (magnitude >= least).cast(I64) << point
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
