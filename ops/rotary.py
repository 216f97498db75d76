"""Rotary position embeddings."""

from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Expr, at_least, when
from mortise.compiler.ir.tensor import Tensor, broadcast_position, shared, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size
from mortise.ops import heads
from mortise.ops.arguments import widened
from mortise.ops.checks import broadcast_one_way, require_rank, require_shape
from mortise.ops.gathers import rows_of
from mortise.ops.table import op


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Turn pairs of each head's first features by angles that are `[batch, tokens, pairs]`."""
    batch, _, tokens, features = x.shape
    pairs = cos.shape[-1]
    if guards.is_less(features, 2 * pairs):
        raise guards.invalid("{} features are too few for {} angles", features, pairs)
    angles = batch, tokens, pairs
    require_shape(sin, cos.shape, "the table of sines")
    broadcast_one_way(cos, angles, "the table of cosines")
    wide = widened(x)

    def is_second(feature: Size) -> Expr:
        return at_least(feature % 2, 1) if interleaved else at_least(feature, pairs)

    def by_feature(table: Tensor, first_sign: int) -> Tensor:
        def element(at: Shape) -> Expr:
            value = table[*at[:-1], at[-1] // 2 if interleaved else at[-1] % pairs].cast(wide.dtype)
            return where(is_second(at[-1]), value, value * first_sign)

        return shared(tabulate((*table.shape[:-1], 2 * pairs), element))

    if pairs == 0:
        return x
    # With an entry for each feature, every read runs along the features, and the whole turn is one
    # map, which fuses into whatever uses it.
    cos, sin = by_feature(cos, 1), by_feature(sin, -1)
    apart = 1 if interleaved else pairs

    def turned(at: Shape) -> Expr:
        *head, i = at
        angle = (*broadcast_position((at[0], at[2]), angles[:2], cos.shape[:-1]), i)
        partner = when(is_second(i), wide[*head, i - apart], wide[*head, i + apart])
        value = (wide[at] * cos[angle] + partner * sin[angle]).cast(x.dtype)
        return value if features == 2 * pairs else when(at_least(i, 2 * pairs), x[at], value)

    return tabulate(x.shape, turned)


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
        require_rank(position_ids, "position_ids", 2, 2)
        require_shape(sin, cos.shape, "the table of sines")
        cos, sin = rows_of(cos, position_ids, "cos_cache"), rows_of(sin, position_ids, "sin_cache")
    y = rotated(split, cos, sin, interleaved)
    return heads.join_heads(y) if x.rank == 3 else y
