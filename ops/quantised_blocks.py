"""onnxruntime's operators for weights quantised in blocks, and packed several to a byte."""

from mortise.compiler.dtypes import F32, I64, U8, is_integer
from mortise.compiler.ir.anchors import matmul
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import broadcast_to, replaced, reshape
from mortise.compiler.ir.quantised_anchors import bit_field, weight_only_matmul
from mortise.compiler.ir.scalar import Expr, checked_index, size_value, trusted_position
from mortise.compiler.ir.tensor import Tensor, full, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, ceil_div, product
from mortise.ops.arguments import axis_of
from mortise.ops.checks import broadcast_one_way, check_message, require_rank, require_shape
from mortise.ops.foreign import foreign_op

_BITS = (2, 4, 8)
_BLOCK_SIZES = tuple(1 << power for power in range(4, 21))
_INT8_ACCURACY = 4


def _shaped(x: Tensor, shape: Shape, what: str) -> Tensor:
    """Exporters differ in which of the axes they flatten."""
    if not guards.is_equal(x.size, product(shape)):
        require_shape(x, shape, what)
    return reshape(x, shape)


@foreign_op(
    "MatMulNBits",
    choices={"bits": _BITS, "block_size": _BLOCK_SIZES, "weight_prepacked": (0,)},
    folds=False,  # Only the kernels round A to int8, as `accuracy_level` may ask.
)
def multiply_blocks(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    require_rank(a, "A", 1)
    guards.require_equal(a.shape[-1], K, "the depth of A and the attribute K")
    if 0 in b.shape:  # An omitted projection.
        y = full((*a.shape[:-1], N), 0, F32)
    else:
        grid = N, ceil_div(K, block_size)
        packed = _shaped(b, (*grid, block_size * bits // 8), "B")
        scales, zeros = _shaped(scales, grid, "the scales"), _zeros(zero_points, grid, bits)
        if g_idx is None:
            rounds = accuracy_level == _INT8_ACCURACY
            y = weight_only_matmul(a.cast(F32), packed, scales, zeros, bits, may_round_left=rounds)
        else:
            groups = _shaped(g_idx, (g_idx.size,), "g_idx")
            y = matmul(a.cast(F32), _regrouped(packed, scales, zeros, groups, bits, K))
    if bias is not None:
        y = y + _shaped(bias, (N,), "the bias").cast(F32)
    return y.cast(a.dtype)


def _zeros(zero_points: Tensor | None, grid: Shape, bits: int) -> Tensor:
    if zero_points is None:
        return full(grid, 1 << (bits - 1), U8)
    if zero_points.dtype != U8:
        return _shaped(zero_points, grid, "the zero points")
    packed = _shaped(zero_points, (grid[0], ceil_div(grid[1] * bits, 8)), "the zero points")
    return tabulate(grid, lambda at: bit_field(packed, at, bits))


def _regrouped(
    packed: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int, depth: int
) -> Tensor:
    """The weights, where `groups` says which scale each step of the sum has."""
    if guards.is_less(groups.size, depth):
        raise guards.invalid("g_idx has {} elements, but K is {}", groups.size, depth)
    lines = reshape(packed, (packed.shape[0], packed.shape[1] * packed.shape[2]))
    blocks, message = scales.shape[1], check_message("an element of g_idx is out of range")

    def weight(at: Shape) -> Expr:
        place = at[1], checked_index(groups[at[:1]], blocks, message)
        q = bit_field(lines, (at[1], at[0]), bits)
        return (q.cast(F32) - zeros[place].cast(F32)) * scales[place].cast(F32)

    return tabulate((depth, packed.shape[0]), weight)


@foreign_op("GatherBlockQuantized", (2,), choices={"bits": _BITS, "block_size": (0, *_BLOCK_SIZES)})
def gather_blocks(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Unlike in Gather, an index out of range gives zeros."""
    require_rank(data, "the data", 1)
    require_rank(scales, "the scales", data.rank, data.rank)
    axis, along = axis_of(gather_axis, data.rank), axis_of(quantize_axis, data.rank)
    per_byte = 8 // bits if data.dtype == U8 else 1
    shape = (*data.shape[:-1], data.shape[-1] * per_byte)
    block: Size = block_size or shape[along] or 1
    grid = replaced(shape, along, ceil_div(shape[along], block))
    if is_integer(data.dtype):
        require_shape(scales, grid, "the scales")
    scales = broadcast_to(broadcast_one_way(scales, grid, "the scales"), grid)
    if zero_points is not None:
        require_shape(zero_points, (*grid[:-1], ceil_div(grid[-1], per_byte)), "the zero points")
    length = shape[axis]

    def unpacked(packed: Tensor, position: Shape) -> Expr:
        return (bit_field(packed, position, bits) if per_byte > 1 else packed[position]).cast(F32)

    def element(at: Shape) -> Expr:
        index = indices[at[axis : axis + indices.rank]].cast(I64)
        index = where(index < 0, index + size_value(length), index)
        inside = (index >= 0) & (index < size_value(length))
        found = trusted_position(where(inside, index, 0), length or 1)
        position = (*at[:axis], found, *at[axis + indices.rank :])
        place = replaced(position, along, position[along] // block)
        default = 1 << (bits - 1) if data.dtype == U8 else 0
        zero = default if zero_points is None else unpacked(zero_points, place)
        real = (unpacked(data, position) - zero) * scales[place].cast(F32)
        return where(inside, real, 0).cast(scales.dtype)

    return tabulate(replaced(shape, axis, *indices.shape), element)
