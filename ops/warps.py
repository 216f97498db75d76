"""Operators that read an image at points that come from data."""

from collections.abc import Sequence
from functools import partial, reduce

from mortise.compiler.dtypes import F64, working_type
from mortise.compiler.ir.anchors import matmul
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import reshape, swap_last_axes
from mortise.compiler.ir.scalar import Expr, size_value
from mortise.compiler.ir.tensor import Tensor, fold, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape, dense_strides, flatten
from mortise.compiler.sizes.symbolic import Size, product
from mortise.ops.arguments import sizes_of, widened
from mortise.ops.checks import divided, require_rank, require_shape
from mortise.ops.interpolation import (
    Boundary,
    blending_type,
    clamped,
    tapped,
    taps_around,
    zeros_outside,
)
from mortise.ops.normalisation import per_channel
from mortise.ops.table import op
from mortise.ops.windows import PoolAttributes, WindowAttributes, slide, window_of

_MODES = {"nearest": "nearest", "linear": "linear", "cubic": "cubic"}
_MODES |= {"bilinear": "linear", "bicubic": "cubic"}
_FARTHEST = 2.0**62
"""As in onnxruntime, a coordinate beyond this, or a NaN, stands for the image's first edge."""


def _sampled(x: Tensor, points: Sequence[Tensor], mode: str, boundary: Boundary) -> Tensor:
    """`x` at points, whose coordinates are `[batch, groups of channels, ...]`."""
    axes = [taps_around(p, n, mode, boundary) for p, n in zip(points, x.shape[2:], strict=True)]
    members = x.shape[1] // points[0].shape[1] or 1
    source = x if mode == "nearest" else x.cast(blending_type(x.dtype))

    def term(at: Shape, taps: Shape) -> Expr:
        return tapped(source, at[:2], axes, [(n, at[0], at[1] // members, *at[2:]) for n in taps])

    counts = [axis.positions.shape[0] for axis in axes]
    return fold("add", (*x.shape[:2], *points[0].shape[2:]), counts, term)


def _nearest_border(whole: Expr, length: Size) -> Expr:
    return clamped(whole, 0, length - 1)


def _reflected(whole: Expr, length: Size, align_corners: int) -> Expr:
    """The mirrors stand on the outermost elements' centres, or else on their edges."""
    period = size_value(2 * (length - align_corners)).maximum(1).cast(whole.dtype)
    ahead = where(whole < 0, -whole - (1 - align_corners), whole) % period
    return clamped(ahead.minimum(period - (1 - align_corners) - ahead), 0, length - 1)


@op("GridSample", choices={"mode": _MODES, "padding_mode": ("zeros", "border", "reflection")})
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    require_rank(x, "the input", 3)
    require_rank(grid, "the grid", x.rank, x.rank)
    require_shape(grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2), "the grid")
    if 0 in x.shape[2:] and 0 not in grid.shape:
        raise guards.invalid("an input of shape {} has nothing to sample", x.shape)
    real = F64 if x.dtype == F64 else working_type(grid.dtype)

    def coordinate(axis: int, at: Shape) -> Expr:
        length = size_value(x.shape[axis]).cast(real)
        share = grid[at[0], *at[2:], x.rank - 1 - axis].cast(real) + 1
        point = share / 2 * (length - 1) if align_corners else (share * length - 1) / 2
        return where(abs(point) <= _FARTHEST, point, 0 if align_corners else -0.5)

    shape = (x.shape[0], 1, *grid.shape[1:-1])
    points = [tabulate(shape, partial(coordinate, axis)) for axis in range(2, x.rank)]
    boundaries: dict[str, Boundary] = {
        "zeros": zeros_outside,
        "border": _nearest_border,
        "reflection": partial(_reflected, align_corners=bool(align_corners)),
    }
    return _sampled(x, points, _MODES[mode], boundaries[padding_mode]).cast(x.dtype)


@op("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    require_rank(size, "the size", 1, 1)
    lengths = sizes_of(size)
    if len(lengths) not in (4, 5):
        raise guards.invalid("the size {} should have 4 or 5 lengths", lengths)
    batch, _, *image = lengths
    require_shape(theta, (batch, len(image), len(image) + 1), "theta")
    matrix = widened(theta)

    def centre(index: Size, length: Size) -> Expr:
        i, n = (size_value(value).cast(matrix.dtype) for value in (index, length))
        if align_corners:  # As in onnxruntime, a single element is the last corner.
            return where(n > 1, 2 * i / (n - 1) - 1, 1)
        return (2 * i + 1) / n - 1

    def element(at: Shape) -> Expr:
        row, point = (at[0], at[-1]), list(map(centre, at[1:-1], image))
        terms = [matrix[*row, n] * value for n, value in enumerate(reversed(point))]
        return (reduce(Expr.__add__, terms) + matrix[*row, len(image)]).cast(theta.dtype)

    return tabulate((batch, *image, len(image)), element)


@op("DeformConv", choices={"auto_pad": ()})
def deformable_conv(
    x: Tensor,
    weights: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    window: WindowAttributes,
    group: int = 1,
    offset_group: int = 1,
) -> Tensor:
    """Every tap of every window is sampled once, and a matrix product applies the filters."""
    kernel = window_of(x, weights, window.kernel_shape)
    # onnxruntime counts these windows as it counts a pool's.
    windows, lengths, _ = slide(x.shape[2:], kernel, PoolAttributes(**vars(window)))
    (batch, channels), filters = x.shape[:2], weights.shape[0]
    members = divided(channels, offset_group, "{} channels cannot form {} groups") or 1
    divided(filters, group, "{} filters cannot form {} groups")
    require_shape(weights, (filters, channels // group, *kernel), "the filters")
    if bias is not None:
        require_shape(bias, (filters,), "the bias")
    rank, area = len(kernel), product(kernel)
    require_shape(offset, (batch, offset_group * area * rank, *lengths), "the offsets")
    real = working_type(x.dtype)

    def row(group_index: Size, at: Shape) -> Size:
        return group_index * area + flatten(at[2 : 2 + rank], dense_strides(kernel))

    def coordinate(axis: int, at: Shape) -> Expr:
        regular = size_value(windows[axis].source(at[2 + rank + axis], at[2 + axis])).cast(real)
        return regular + offset[at[0], row(at[1], at) * rank + axis, *at[2 + rank :]].cast(real)

    shape = (batch, offset_group, *kernel, *lengths)
    points = [tabulate(shape, partial(coordinate, axis)) for axis in range(rank)]
    samples = _sampled(x, points, "linear", zeros_outside)
    if mask is not None:
        require_shape(mask, (batch, offset_group * area, *lengths), "the mask")
        samples *= tabulate(
            samples.shape,
            lambda at: mask[at[0], row(at[1] // members, at), *at[2 + rank :]].cast(real),
        )
    depth = channels // group * area
    columns = reshape(samples, (batch, group, depth, product(lengths)))
    matrices = reshape(widened(weights), (group, filters // group, depth))
    # The filters go on the right, which is the side that is packed once.
    products = matmul(swap_last_axes(columns), swap_last_axes(matrices))
    y = reshape(swap_last_axes(products), (batch, filters, *lengths))
    return (y if bias is None else y + per_channel(widened(bias), y)).cast(x.dtype)
