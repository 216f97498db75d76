"""Rotary position embeddings."""

from collections.abc import Callable

from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import concatenate, narrow
from mortise.compiler.ir.scalar import Expr, at_least
from mortise.compiler.ir.tensor import Tensor, broadcast_position, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.formula import Size
from mortise.compiler.sizes.indexing import Shape
from mortise.ops import heads
from mortise.ops.arguments import broadcast_one_way, require_rank, require_shape, widened
from mortise.ops.gathers import gather
from mortise.ops.table import op


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Turn pairs of each head's first features by angles that are `[batch, tokens, pairs]`."""
    batch, count, tokens, features = x.shape
    pairs = cos.shape[-1]
    if guards.is_less(features, 2 * pairs):
        raise InvalidArgument(
            f"{guards.hint(features)} features are too few for {guards.hint(pairs)} angles"
        )
    angles = batch, tokens, pairs
    require_shape(sin, cos.shape, "the table of sines")
    broadcast_one_way(cos, angles, "the table of cosines")
    wide, cos, sin = widened(x), widened(cos), widened(sin)

    def turned(at: Shape, pair: Size, own: Size, other: Size, is_second: Expr) -> Expr:
        angle = broadcast_position((at[0], at[2], pair), angles, cos.shape)
        across = wide[*at[:3], other] * sin[angle]
        return wide[*at[:3], own] * cos[angle] + where(is_second, across, -across)

    def piece(length: Size, element: Callable[[Shape, Size], Expr]) -> Tensor:
        shape = batch, count, tokens, length
        return tabulate(shape, lambda at: element(at, at[3]).cast(x.dtype))

    def neighbours(at: Shape, i: Size) -> Expr:
        return turned(at, i // 2, i, i // 2 * 2 + (i + 1) % 2, at_least(i % 2, 1))

    def half(second: int) -> Tensor:
        own, other, is_second = second * pairs, (1 - second) * pairs, at_least(second, 1)
        return piece(pairs, lambda at, i: turned(at, i, own + i, other + i, is_second))

    pieces = [piece(2 * pairs, neighbours)] if interleaved else [half(0), half(1)]
    return concatenate([*pieces, narrow(x, 3, 2 * pairs, features - 2 * pairs)], 3)


@op("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    require_rank(x, "the input", 3, 4)
    split = heads.split_heads(x, num_heads, "the input") if x.rank == 3 else x
    require_rank(cos, "the table of cosines", *[3 if position_ids is None else 2] * 2)
    turned = rotary_embedding_dim or split.shape[3]
    guards.require_equal(turned, 2 * cos.shape[-1], "the rotated features and twice the angles")
    if position_ids is not None:
        require_shape(sin, cos.shape, "the table of sines")
        cos, sin = gather(cos, position_ids), gather(sin, position_ids)
    y = rotated(split, cos, sin, interleaved)
    return heads.join_heads(y) if x.rank == 3 else y
