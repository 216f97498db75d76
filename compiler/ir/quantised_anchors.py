"""The anchors for quantised models: exact products of bytes, and weights in blocks.

The byte anchors know nothing of zero points. With `n` terms in a sum,

    sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b) - zb * (sum(a) - n * za)

and the last two terms are ordinary maps, which fuse, are constant, or drop out.
"""

from dataclasses import dataclass

from mortise.compiler.dtypes import F32, I8, I32, U8
from mortise.compiler.ir.anchors import Conv, MatMul, Window, convolve, matmul
from mortise.compiler.ir.interpreter import is_static
from mortise.compiler.ir.movement import broadcast_to, reduce, reshape
from mortise.compiler.ir.quantisation import as_signed, as_unsigned, is_zero, parameter
from mortise.compiler.ir.scalar import Expr, size_value
from mortise.compiler.ir.tensor import Anchor, Tensor, broadcast_shapes, elementwise, full, tabulate
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, product


class QuantisedMatMul(Anchor):
    """As `MatMul`, for uint8 times int8, summed in int32."""

    def expand(self, shape: Shape) -> Tensor:
        return MatMul(tuple(x.cast(I32) for x in self.operands)).expand(shape)


@dataclass(eq=False)
class QuantisedConv(Anchor):
    """As `Conv`, over the operands `(uint8 input, int8 filters, padding)`, summed in int32.

    `padding` is the one uint8 that stands everywhere outside the input.
    """

    windows: tuple[Window, ...]
    groups: int

    def expand(self, shape: Shape) -> Tensor:
        wide = tuple(x.cast(I32) for x in self.operands)
        return Conv(wide, self.windows, self.groups).expand(shape)


@dataclass(eq=False)
class WeightOnlyMatMul(Anchor):
    """`[..., depth]` in float32, times constant weights that are quantised in blocks along the sum.

    The operands are `(left, quantised, scales, zeros)`. `quantised` is `[columns, blocks, bytes]`,
    with unsigned values packed from the low end of each byte. The last two are
    `[columns, blocks]`. The last block may reach beyond the depth.
    """

    bits: int
    may_round_left: bool
    """Whether a kernel may quantise each block of `left` to int8."""

    @property
    def block(self) -> Size:
        return self.operands[1].shape[2] * 8 // self.bits

    def weight(self, k: Size, column: Size) -> Expr:
        (_, quantised, scales, zeros), place = self.operands, (column, k // self.block)
        number = bit_field(quantised, (*place, k % self.block), self.bits)
        return (number.cast(F32) - zeros[place].cast(F32)) * scales[place].cast(F32)

    def expand(self, shape: Shape) -> Tensor:
        left = self.operands[0]
        return matmul(left, tabulate((left.shape[-1], shape[-1]), lambda at: self.weight(*at)))


def bit_field(packed: Tensor, position: Shape, bits: int) -> Expr:
    """An element of uint8 data whose last axis holds several, from the low end of each byte."""
    if bits == 8:
        return packed[position]
    count = 8 // bits
    shift = size_value(position[-1] % count * bits).cast(U8)
    return (packed[*position[:-1], position[-1] // count] >> shift) & ((1 << bits) - 1)


def weight_only_matmul(
    left: Tensor,
    quantised: Tensor,
    scales: Tensor,
    zeros: Tensor,
    bits: int,
    *,
    may_round_left: bool,
) -> Tensor:
    """See `WeightOnlyMatMul`. Weights that are not constant go the way of any other matrix."""
    form = WeightOnlyMatMul((left, quantised, scales, zeros), bits, may_round_left)
    shape = (*left.shape[:-1], quantised.shape[0])
    if 0 in (*shape, *left.shape) or not all(map(is_static, (quantised, scales, zeros))):
        return form.expand(shape)
    return Tensor(shape, F32, form)


def _less_product(sums: Tensor, zero: Tensor, total: Tensor) -> Tensor:
    """`sums - zero * total`, in a map that an anchor takes into its epilogue."""
    if is_static(zero) and is_static(total):
        return sums - parameter(zero.cast(I32) * total)
    return elementwise(lambda s, z, t: s - z.cast(I32) * t, sums, zero, parameter(total))


def _less_count(total: Tensor, count: Size, zero: Tensor) -> Tensor:
    return elementwise(lambda t, z: t - size_value(count).cast(I32) * z.cast(I32), total, zero)


def integer_matmul(a: Tensor, a_zero: Tensor, b: Tensor, b_zero: Tensor) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)` for matrices of bytes whose shapes are known to agree.

    The zero points have their matrix's type, and one value for each line along the sum.
    """
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if 0 in (*a.shape, *b.shape):
        return full(shape, 0, I32)
    a, a_zero, b, b_zero = as_unsigned(a), as_unsigned(a_zero), as_signed(b), as_signed(b_zero)
    operands = tuple(broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    sums = Tensor(shape, I32, QuantisedMatMul(operands))
    if not is_zero(a_zero):
        sums = _less_product(sums, a_zero, reduce("add", b.cast(I32), [b.rank - 2]))
    if not is_zero(b_zero):
        rows = reduce("add", a.cast(I32), [a.rank - 1])
        sums = _less_product(sums, b_zero, _less_count(rows, a.shape[-1], a_zero))
    return sums


def integer_convolve(
    x: Tensor,
    x_zero: Tensor,
    weights: Tensor,
    weight_zero: Tensor,
    windows: tuple[Window, ...],
    lengths: Shape,
    groups: int,
) -> Tensor:
    """The convolution of `x - x_zero` with `weights - weight_zero`. Padding stands for `x_zero`.

    `x_zero` is a scalar, and `weight_zero` has one value, or one for each filter.
    """
    shape = convolve(x, weights, windows, lengths, groups).shape
    if 0 in (*shape, *x.shape, *weights.shape):
        return full(shape, 0, I32)
    x, x_zero = as_unsigned(x), as_unsigned(x_zero)
    weights, weight_zero = as_signed(weights), as_signed(weight_zero)
    padding = x_zero if is_zero(x_zero) else parameter(x_zero)

    def convolved(filters: Tensor) -> Tensor:
        form = QuantisedConv((x, filters, padding), windows, groups)
        return Tensor((shape[0], filters.shape[0], *shape[2:]), I32, form)

    def per_filter(values: Tensor) -> Tensor:
        return reshape(values, (values.size, *[1] * len(lengths)))

    sums = convolved(weights)
    if not is_zero(x_zero):
        totals = reduce("add", weights.cast(I32), range(1, weights.rank))
        sums = _less_product(sums, x_zero, per_filter(totals))
    if not is_zero(weight_zero):
        ones = full((groups, *weights.shape[1:]), 1, I8)
        seen = _less_count(convolved(ones), product(weights.shape[1:]), x_zero)
        broadcast = tabulate(shape, lambda at: seen[at[0], at[1] // (shape[1] // groups), *at[2:]])
        sums = _less_product(sums, per_filter(weight_zero), broadcast)
    return sums
