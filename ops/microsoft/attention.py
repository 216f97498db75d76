"""Attention with its projection, plain or quantised, MultiHeadAttention, and rotary embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass

from mortise.compiler.compilation import attributed_to
from mortise.compiler.dtypes import F16, F32, I8, I32, I64, U8
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.anchors import matmul
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import concatenate, narrow, reshape
from mortise.compiler.ir.procedures import arange
from mortise.compiler.ir.quantisation import BYTES
from mortise.compiler.ir.scalar import Expr, at_least
from mortise.compiler.ir.tensor import Tensor, full, shared, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, total
from mortise.ops import heads
from mortise.ops.arguments import scalar_of, widened
from mortise.ops.attention import cached
from mortise.ops.attention_masks import PADDING_PENALTY, Mask
from mortise.ops.checks import (
    broadcast_one_way,
    require_count,
    require_rank,
    require_shape,
    require_together,
)
from mortise.ops.foreign import foreign_op
from mortise.ops.gathers import rows_of
from mortise.ops.microsoft.activations import biased
from mortise.ops.quantisation import zero_for
from mortise.ops.quantised_products import matmul_integer, product_scale
from mortise.ops.rotary import rotated

FLAG = (0, 1)


def pieces_of(x: Tensor, widths: Sequence[Size], what: str) -> list[Tensor]:
    """Consecutive parts of the last axis."""
    require_rank(x, what, 1)
    require_shape(x, (*x.shape[:-1], total(widths)), what)
    return [narrow(x, x.rank - 1, total(widths[:n]), width) for n, width in enumerate(widths)]


def _visible(padding: Tensor, scores: Shape) -> Tensor:
    """Which keys count, from any of the forms of a padding mask. It broadcasts to the scores."""
    batch, _, queries, keys = scores
    require_rank(padding, "the mask", 1, 4)
    if padding.rank == 1:
        ranged = guards.is_equal(padding.size, 2 * batch)
        if not ranged and not guards.is_equal(padding.size, 3 * batch + 2):
            require_shape(padding, [batch], "the mask")
        ends = reshape(narrow(padding, 0, 0, batch), (batch, 1, 1, 1))
        starts = reshape(narrow(padding, 0, batch, batch), ends.shape) if ranged else 0
        key = arange(keys).cast(I32)
        return (key < ends) & (key >= starts)
    if padding.rank == 4:  # A square for the longest sequence, of which the last rows are ours.
        if guards.is_less(min(map(guards.pin, padding.shape[2:])), keys):
            raise guards.invalid("the mask {} has too few keys", padding.shape)
        return narrow(narrow(padding, 2, keys - queries, queries), 3, 0, keys) > 0
    return reshape(padding, (padding.shape[0], *[1] * (4 - padding.rank), *padding.shape[1:])) > 0


def include_bias(mask: Mask, bias: Tensor) -> None:
    """Only its batch and its heads may be broadcast."""
    require_rank(bias, "attention_bias", 4, 4)
    require_shape(bias, (*bias.shape[:2], *mask.shape[2:]), "attention_bias")
    mask.include(bias, "attention_bias")


def _attended(
    qkv: Sequence[Tensor],
    scale: float,
    padding: Tensor | None,
    penalty: float,
    bias: Tensor | None,
    causal_offset: Size | None,
) -> Tensor:
    q, k, _ = qkv
    require_rank(k, "the keys", 4, 4)
    mask = Mask((*q.shape[:3], k.shape[2]))
    if bias is not None:
        include_bias(mask, bias)
    if padding is not None:  # Padding is only penalised, so a row of nothing else still has a mix.
        visible = broadcast_one_way(_visible(padding, mask.shape), mask.shape, "the mask")
        mask.include(where(visible, 0, full((), penalty, widened(q).dtype)), "the mask")
    if causal_offset is not None:
        mask.causal_but_last(causal_offset)
    mask.hides_rows = False
    return heads.join_heads(heads.attend(qkv, scale or None, mask))


@dataclass(frozen=True, kw_only=True)
class _SelfAttention:
    num_heads: int
    do_rotary: int = 0
    mask_filter_value: float = PADDING_PENALTY
    past_present_share_buffer: int = 0
    scale: float = 0.0
    unidirectional: int = 0


_SELF_ATTENTION = {"do_rotary": (0,), "past_present_share_buffer": (0,), "unidirectional": FLAG}


@foreign_op("Attention", (0, 0), choices=_SELF_ATTENTION)
def projected_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    given: _SelfAttention,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    output_count: int,
) -> list[Tensor]:
    require_rank(x, "the input", 3, 3)
    require_rank(weights, "the weights", 2, 2)
    projected = biased(matmul(widened(x), widened(weights)), bias).cast(x.dtype)
    return _self_attention(
        projected, qkv_hidden_sizes, mask_index, past, attention_bias, given, output_count
    )


@foreign_op("QAttention", (2, 2), choices=_SELF_ATTENTION, dtypes=(U8, I8, I32, F16, F32))
def quantised_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    input_scale: Tensor,
    weight_scale: Tensor,
    mask_index: Tensor | None = None,
    input_zero_point: Tensor | None = None,
    weight_zero_point: Tensor | None = None,
    past: Tensor | None = None,
    *,
    given: _SelfAttention,
    output_count: int,
) -> list[Tensor]:
    """Only the projection is quantised."""
    require_rank(x, "the input", 3, 3)
    require_rank(weights, "the weights", 2, 2)
    if x.dtype not in BYTES or weights.dtype not in BYTES:
        raise InvalidArgument("its input and its weights have to be bytes")
    if mask_index is not None and mask_index.dtype != I32:
        raise InvalidArgument(f"its mask is {mask_index.dtype}, not int32")
    reals = {y.dtype for y in (bias, input_scale, weight_scale, past) if y is not None}
    if reals not in ({F16}, {F32}):
        raise InvalidArgument("its bias, scales and past have to be floats of one type")
    for name, values in (("weight_scale", weight_scale), ("weight_zero_point", weight_zero_point)):
        if values is not None:
            require_rank(values, name, 0, 1)
    zero = scalar_of(zero_for(x, input_zero_point))
    sums = matmul_integer(x, weights, zero, weight_zero_point)
    unit = product_scale(x, scalar_of(input_scale), weights, weight_scale)
    projected = biased(sums.cast(F32) * unit, bias).cast(bias.dtype)
    return _self_attention(projected, (), mask_index, past, None, given, output_count)


def _self_attention(
    projected: Tensor,
    widths: Sequence[Size],
    padding: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    given: _SelfAttention,
    output_count: int,
) -> list[Tensor]:
    widths = widths or [projected.shape[2] // 3] * 3
    require_count(len(widths), 3, "hidden sizes")
    parts = pieces_of(projected, widths, "the projection")
    q, k, v = (heads.split_heads(part, given.num_heads, "the projection") for part in parts)
    seen: Size = 0
    if past is not None:
        require_rank(past, "the past", 5, 5)
        require_shape(past, (2, *past.shape[1:]), "the past")
        seen = past.shape[3]
        k = cached(reshape(narrow(past, 0, 0, 1), past.shape[1:]), k, "K")
        v = cached(reshape(narrow(past, 0, 1, 1), past.shape[1:]), v, "V")
    if padding is not None and padding.rank == 2 and guards.is_equal(padding.shape[1], 1):
        # One penalty for all keys changes nothing but the rounding, so onnxruntime drops it.
        broadcast_one_way(padding, (q.shape[0], 1), "the mask")
        padding = None
    offset = seen if given.unidirectional else None
    y = _attended((q, k, v), given.scale, padding, given.mask_filter_value, bias, offset)
    y = y.cast(projected.dtype)
    if output_count == 1:
        return [y]
    return [y, concatenate([reshape(half, (1, *half.shape)) for half in (k, v)], 0)]


def _unpacked(x: Tensor, count: int, what: str) -> list[Tensor]:
    """From `[batch, tokens, heads, count, features]`, each as `[batch, tokens, hidden]`."""
    require_rank(x, what, 5, 5)
    batch, tokens, head_count, _, features = x.shape
    require_shape(x, (batch, tokens, head_count, count, features), what)
    shape = batch, tokens, head_count * features
    return [reshape(narrow(x, 3, n, 1), shape) for n in range(count)]


@foreign_op("MultiHeadAttention", (0, 0, 0), choices={"unidirectional": FLAG})
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = PADDING_PENALTY,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    require_together(past_key, past_value, "past_key and past_value")
    if key is None:
        given = _unpacked(query, 3, "the packed query")
    else:
        given = [query, *(_unpacked(key, 2, "the packed key") if value is None else (key, value))]
    for x in given:
        require_rank(x, "the query, key or value", 3, 3 if x is given[0] else 4)
    widths = [x.shape[-1] * (x.shape[1] if x.rank == 4 else 1) for x in given]
    biases = [None] * 3 if bias is None else pieces_of(bias, widths, "the bias")
    # Keys and values that come with their heads apart are an earlier step's, bias included.
    q, k, v = (
        x if x.rank == 4 else heads.split_heads(biased(x, b).cast(x.dtype), num_heads, what)
        for x, b, what in zip(given, biases, "QKV", strict=True)
    )
    k, v = cached(past_key, k, "K"), cached(past_value, v, "V")
    offset = None if not unidirectional else 0 if past_key is None else past_key.shape[2]
    y = _attended((q, k, v), scale, key_padding_mask, mask_filter_value, attention_bias, offset)
    return [y.cast(query.dtype), k, v]


def rotated_at(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Turn each token's heads by the tables' row for its position."""
    require_shape(sin, cos.shape, "sin_cache")
    with attributed_to("a rotary embedding"):  # Checks can be shared only if they name no node.
        angles = rows_of(cos, positions, "cos_cache"), rows_of(sin, positions, "sin_cache")
    cos, sin = map(shared, angles)
    return rotated(x, cos, sin, interleaved)


def _with_width(table: Tensor, pairs: int) -> Tensor:
    """onnxruntime reads rows of `pairs` angles one after another, even from a wider table."""
    if not guards.is_less(pairs, table.shape[1]):
        return table
    rows = table.shape[0]
    return reshape(narrow(reshape(table, [table.size]), 0, 0, rows * pairs), (rows, pairs))


@foreign_op("RotaryEmbedding", choices={"is_packed_batching": (0,)})
def rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    require_rank(x, "the input", 3, 4)
    require_rank(cos, "cos_cache", 2, 2)
    if rotary_embedding_dim:
        require_shape(sin, cos.shape, "sin_cache")
        cos, sin = (_with_width(table, rotary_embedding_dim // 2) for table in (cos, sin))
        guards.require_equal(rotary_embedding_dim, 2 * cos.shape[1], "the rotated features")
    split = x
    if x.rank == 3:
        count = num_heads or guards.pin(x.shape[2] // (2 * cos.shape[1] or 1))
        split = heads.split_heads(x, count, "the input")
    batch, _, tokens, _ = split.shape
    if position_ids.rank < 2:
        position_ids = scalar_of(position_ids).cast(I64) + arange(tokens)
    else:
        require_shape(position_ids, (batch, tokens), "position_ids")
    y = rotated_at(split, position_ids, cos, sin, interleaved)
    return heads.join_heads(y) if x.rank == 3 else y


@foreign_op("MRotaryEmbedding", choices={"is_packed_batching": (0,), "mrope_layout": FLAG})
def multimodal_rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A token has three positions, in time, height and width, and each angle follows one."""
    require_rank(x, "the input", 3, 4)
    require_rank(cos, "cos_cache", 2, 2)
    require_shape(sin, cos.shape, "sin_cache")
    require_count(len(mrope_section), 3, "sections")
    split = heads.split_heads(x, num_heads, "the input") if x.rank == 3 else x
    (batch, _, tokens, features), pairs = split.shape, sum(mrope_section)
    if min(mrope_section) < 0 or not guards.is_equal(rotary_embedding_dim or features, 2 * pairs):
        raise InvalidArgument(f"the sections {list(mrope_section)} do not make up the angles")
    require_shape(position_ids, (3, batch, tokens), "position_ids")
    cos, sin = (_with_width(table, pairs) for table in (cos, sin))
    require_shape(cos, (cos.shape[0], pairs), "cos_cache")

    def angles(table: Tensor, what: str) -> Tensor:
        with attributed_to("a rotary embedding"):  # Checks can be shared only if they name no node.
            rows = shared(rows_of(table, position_ids, what))

        def element(at: Shape) -> Expr:
            angle, value = at[2], rows[0, *at]
            for axis in (1, 2):
                follows = at_least(angle, sum(mrope_section[:axis]))
                if mrope_layout:
                    is_its_turn = at_least(0, (angle + 3 - axis) % 3)
                    follows = is_its_turn & at_least(3 * mrope_section[axis] - 1, angle)
                value = where(follows, rows[axis, *at], value)
            return value.cast(F32) * scale

        return shared(tabulate((batch, tokens, pairs), element))

    y = rotated(split, angles(cos, "cos_cache"), angles(sin, "sin_cache"), interleaved)
    return heads.join_heads(y) if x.rank == 3 else y
