"""Chooses the transforms for a convolution, and transforms its weights."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mortise.compiler.dtypes import F32, Array
from mortise.compiler.memo import memoised
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.symbolic import Size, maximum, product
from mortise.providers.simd.kernels.patch_grid import PatchAxis
from mortise.providers.simd.kernels.toom_cook import MOST_POINTS, Transform

DIRECT = Transform(1, 1)
LARGEST_WEIGHT = 2.0**32

_MOST_POINTS_IN_A_PLANE = 6
"""Along each axis. The two axes' errors multiply: 8 by 8 points would come near 1e-4."""
_CYCLES_PER_AXIS = 4
"""To transform one vector along one axis, with its trip through scratch."""
_CYCLES_PER_WEIGHT = 0.7
"""For a weight to come from main memory, where that of a whole model lies."""
_LEAST_GAIN = 1.15
"""Below this, the time saved is not worth the memory and the longer compilation."""
_MOST_TAPS = 256
"""The time and the memory to transform the weights grow with the square of the window's size."""
_FRACTIONS = 256
"""Multiples of 1/256, as in a binomial blur, give exact sums just as whole numbers do."""

_SMALL_PRODUCT = 200_000
"""A product of so many terms stays in cache, and wakes no thread of the BLAS."""


def suits_transforms(weights: Array) -> bool:
    """Whether `[groups, *window, channels, filters]` may be transformed.

    Not if a sum could overflow. Not if a filter has whole numbers, because its direct sums are
    often exact. And not if a filter ignores a tap, as a masked one does, because its outputs would
    feel the rounding error of inputs that they do not depend on.
    """

    def is_special(values: Array) -> Array:
        """For `[..., taps, channels]`."""
        scaled = values * _FRACTIONS
        found: Array = (scaled == np.rint(scaled)).all((-2, -1)) | ~values.any(-1).all(-1)
        return found

    if not -LARGEST_WEIGHT < weights.min() <= weights.max() < LARGEST_WEIGHT:
        return False
    filters = np.moveaxis(weights, -1, 1)
    taps = math.prod(weights.shape[1:-2])
    # The first channel rules out nearly every trained filter, at a fraction of the cost.
    first = filters[..., 0].reshape(*filters.shape[:2], taps, 1)
    suspects = (filters[*place].reshape(taps, -1) for place in np.argwhere(is_special(first)))
    return not any(x.any() and is_special(x) for x in suspects)


def cycles(axes: Sequence[PatchAxis], batch: Size, channels: int, filters: int, lanes: int) -> Size:
    """A model of the time for one group."""
    transformed = sum(axis.transform != DIRECT for axis in axes)
    points = math.prod(axis.transform.points for axis in axes)
    pieces = math.prod(axis.pieces for axis in axes)
    vectors = math.ceil(filters / lanes)
    moved = (pieces * math.ceil(channels / lanes) + vectors) * _CYCLES_PER_AXIS * transformed
    patches = batch * product(axis.patches for axis in axes)
    fetching = int(points * pieces * channels * filters * _CYCLES_PER_WEIGHT)
    multiplying = patches * (points * pieces * channels * vectors)
    return maximum(multiplying, fetching) + patches * (points * moved)


@memoised
def choose_transforms(
    axes: tuple[PatchAxis, ...], channels: int, filters: int, lanes: int
) -> tuple[PatchAxis, ...] | None:
    """The axes with the transforms that pay best for one image, if any do."""

    def cost(choice: Sequence[PatchAxis]) -> int:
        return estimate(cycles(choice, 1, channels, filters, lanes))

    def is_accurate(choice: Sequence[PatchAxis]) -> bool:
        points = [axis.transform.points for axis in choice if axis.transform != DIRECT]
        return len(points) < 2 or (len(points) == 2 and max(points) <= _MOST_POINTS_IN_A_PLANE)

    if math.prod(estimate(axis.window.length) for axis in axes) > _MOST_TAPS:
        return None
    choices = itertools.product(*([axis] for axis in axes[:-2]), *map(_candidates, axes[-2:]))
    best = min(filter(is_accurate, choices), key=cost)
    return best if cost(best) * _LEAST_GAIN < cost(axes) else None


def _candidates(axis: PatchAxis) -> list[PatchAxis]:
    length = axis.pieces
    if axis.window.stride > 1:
        return [axis]
    even_pieces = {math.ceil(length / count) for count in range(1, length)}
    shapes = [(n, taps) for taps in sorted(even_pieces) for n in range(2, MOST_POINTS - taps + 2)]
    return [axis, *(replace(axis, transform=Transform(*shape)) for shape in shapes)]


def transformed_weights(weights: Array, axes: Sequence[PatchAxis]) -> Array:
    """From `[groups, *window, channels, filters]` to `[groups, points, depth, filters]`."""
    matrix = np.ones((1, 1, 1))
    for axis in axes:
        # For each point and piece, the share of each of the window's taps.
        single = axis.transform.filter_matrix()
        own = np.einsum("pt,qr->pqrt", single, np.eye(axis.pieces))
        own = own.reshape(len(single), axis.pieces, -1)[..., : estimate(axis.window.length)]
        matrix = np.kron(matrix, own)
    points, _, taps = matrix.shape
    groups, filters = weights.shape[0], weights.shape[-1]
    shares, sources = matrix.reshape(-1, taps), weights.reshape(groups, taps, -1)
    result, step = (
        np.empty((groups, len(shares), sources.shape[-1]), F32),
        _SMALL_PRODUCT // matrix.size + 1,
    )
    # In float64, the rounded result does not depend on the order in which this CPU's BLAS adds.
    for group, first in itertools.product(range(groups), range(0, sources.shape[-1], step)):
        columns = slice(first, first + step)
        result[group, :, columns] = shares @ sources[group, :, columns].astype(np.float64)
    return result.reshape(groups, points, -1, filters)
