"""Pools over regions of interest. The widest bin sets the loops' lengths, which ends a stage."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from mortise.compiler.dtypes import I64
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import reduce
from mortise.compiler.ir.scalar import (
    Expr,
    checked_index,
    size_value,
    trusted_position,
    when,
)
from mortise.compiler.ir.tensor import Tensor, fold, full, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size
from mortise.ops.arguments import size_of, widened
from mortise.ops.checks import check_message, require_rank, require_shape
from mortise.ops.gathers import after_checks
from mortise.ops.interpolation import (
    Taps,
    clamped,
    rounded_away,
    tapped,
    taps_around,
    zeros_outside,
)
from mortise.ops.table import op

_MOST_SAMPLES = 1 << 14
"""Along one side of a bin. A box that needs more is corrupt, and would run for hours."""
_OUTSIDE = -2.0
"""A coordinate whose taps both miss the image."""


def _image_number(x: Tensor, index: Expr) -> Size:
    message = check_message("a region's batch index is out of range")
    return checked_index(index, x.shape[0], message)


def _require_regions(x: Tensor, rois: Tensor, columns: int, bins: Sequence[int]) -> None:
    require_rank(x, "the input", 4, 4)
    require_rank(rois, "the regions", 2, 2)
    require_shape(rois, (rois.shape[0], columns), "the regions")
    if len(bins) != 2 or min(bins) < 1:
        raise InvalidArgument(f"the pooled shape {list(bins)} should be two positive lengths")
    if rois.shape[0] != 0 and 0 in (x.shape[0], *x.shape[2:]):
        raise guards.invalid("an input of shape {} has no regions", x.shape)


def _longest(lengths: Sequence[Tensor]) -> Size:
    """The largest element of any, and at least 1."""
    first, second = (reduce("maximum", x, range(x.rank), keep=False) for x in lengths)
    return size_of(first.maximum(second).maximum(1))


class _Bins(NamedTuple):
    """One axis of each region, cut into equal bins."""

    start: Tensor
    step: Tensor
    samples: Tensor
    """How many points a bin has along this axis."""

    def taps(self, bins: int, most: Size, length: Size) -> Taps:
        def point(at: Shape) -> Expr:
            step, count = self.step[at[:1]], self.samples[at[:1]]
            number, sample, end = (size_value(n).cast(step.dtype) for n in (*at[1:], length))
            within = (sample + 0.5) * step / count.cast(step.dtype)
            value = self.start[at[:1]] + number * step + within
            near = (value >= -1) & (value <= end) & (size_value(at[2]) < count)
            return where(near, value.minimum(end - 1).maximum(0), _OUTSIDE)

        points = tabulate((*self.start.shape, bins, most), point)
        return taps_around(points, length, "linear", zeros_outside)


def _register_align(since: int, default_transform: str) -> None:
    transforms = "half_pixel", "output_half_pixel"

    @op(
        "RoiAlign",
        since=since,
        choices={"mode": ("avg", "max"), "coordinate_transformation_mode": transforms},
    )
    def roi_align(
        x: Tensor,
        rois: Tensor,
        batch_indices: Tensor,
        *,
        coordinate_transformation_mode: str = default_transform,
        mode: str = "avg",
        output_height: int = 1,
        output_width: int = 1,
        sampling_ratio: int = 0,
        spatial_scale: float = 1.0,
    ) -> Tensor:
        bins = output_height, output_width
        _require_regions(x, rois, 4, bins)
        require_shape(batch_indices, rois.shape[:1], "the batch indices")
        if sampling_ratio < 0:
            raise InvalidArgument(f"its sampling_ratio is {sampling_ratio}; use 0 to adapt it")
        shift = 0.5 if coordinate_transformation_mode == "half_pixel" else 0.0
        corners = widened(rois) * spatial_scale - shift

        def cut(column: int, count: int) -> _Bins:
            start = tabulate(rois.shape[:1], lambda at: corners[*at, column])
            extent = tabulate(rois.shape[:1], lambda at: corners[*at, column + 2]) - start
            step = (extent if shift else extent.maximum(1)) / count
            if sampling_ratio > 0:
                return _Bins(start, step, full(start.shape, sampling_ratio, I64))
            samples = where(step > 0, step.call("ceil").minimum(_MOST_SAMPLES + 1), 0)
            return _Bins(start, step, samples.cast(I64))

        axes = cut(1, output_height), cut(0, output_width)
        most = sampling_ratio if sampling_ratio > 0 else _longest([a.samples for a in axes])
        if guards.is_less(_MOST_SAMPLES, most):
            raise InvalidArgument(f"a bin needs more than {_MOST_SAMPLES} samples along one side")
        taps = [a.taps(n, most, size) for a, n, size in zip(axes, bins, x.shape[2:], strict=True)]
        return _aligned(widened(x), batch_indices, axes, taps, mode).cast(x.dtype)


def _aligned(
    x: Tensor, batch_indices: Tensor, axes: Sequence[_Bins], taps: Sequence[Taps], mode: str
) -> Tensor:
    """As in onnxruntime, `max` is that of the weighted taps, not of the interpolated samples."""
    (_, regions, rows, most), columns = taps[0].positions.shape, taps[1].positions.shape[2]
    down, across = (axis.samples for axis in axes)

    def term(at: Shape, inner: Shape) -> Expr:
        entries = (inner[1], at[0], at[2], inner[0]), (inner[3], at[0], at[3], inner[2])
        value = tapped(x, (_image_number(x, batch_indices[at[:1]]), at[1]), taps, entries)
        exists = (size_value(inner[0]) < down[at[:1]]) & (size_value(inner[2]) < across[at[:1]])
        return when(exists, value, 0 if mode == "avg" else -math.inf)

    shape = regions, x.shape[1], rows, columns
    pooled = fold("add" if mode == "avg" else "maximum", shape, (most, 2, most, 2), term)

    def element(at: Shape) -> Expr:
        count = down[at[:1]] * across[at[:1]]
        value = pooled[at] / count.cast(x.dtype) if mode == "avg" else pooled[at]
        return after_checks(where(count > 0, value, 0), [_image_number(x, batch_indices[at[:1]])])

    return tabulate(shape, element)


_register_align(10, "output_half_pixel")
_register_align(16, "half_pixel")


@op("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    _require_regions(x, rois, 5, pooled_shape)
    wide = widened(rois)

    def corner(region: Size, column: int) -> Expr:
        return rounded_away(wide[region, column] * spatial_scale)

    def edge(axis: int, is_end: bool, at: Shape) -> Expr:
        first, last = corner(at[0], 2 - axis), corner(at[0], 4 - axis)
        step = (last - first + 1).maximum(1) / pooled_shape[axis]
        offset = size_value(at[1] + is_end).cast(step.dtype) * step
        return clamped(first + offset.call("ceil" if is_end else "floor"), 0, x.shape[2 + axis])

    starts, ends = (
        [tabulate((rois.shape[0], pooled_shape[n]), partial(edge, n, is_end)) for n in range(2)]
        for is_end in (False, True)
    )
    most = _longest([end - start for start, end in zip(starts, ends, strict=True)])

    def pixel(at: Shape, inner: Shape) -> tuple[Expr, Expr, Expr]:
        row, column = (starts[n][at[0], at[2 + n]] + size_value(inner[n]) for n in range(2))
        return (row < ends[0][at[0], at[2]]) & (column < ends[1][at[0], at[3]]), row, column

    def term(at: Shape, inner: Shape) -> Expr:
        inside, *place = pixel(at, inner)
        image = _image_number(x, wide[at[0], 0])
        return when(inside, x[image, at[1], *map(trusted_position, place, x.shape[2:])], -math.inf)

    best = fold("maximum", (rois.shape[0], x.shape[1], *pooled_shape), (most, most), term)

    def element(at: Shape) -> Expr:
        value = where(pixel(at, (0, 0))[0], best[at], 0)
        return after_checks(value, [_image_number(x, wide[at[0], 0])])

    return tabulate(best.shape, element)
