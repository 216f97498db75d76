"""GroupQueryAttention, whose cache either grows with each step or has room to spare."""

from mortise.compiler.dtypes import FLOATS, I32, I64
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import load_or, narrow, replaced, reshape
from mortise.compiler.ir.procedures import scatter
from mortise.compiler.ir.scalar import Expr, at_least, checked, size_value
from mortise.compiler.ir.tensor import Tensor, full, shared, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, minimum
from mortise.ops import heads
from mortise.ops.arguments import scalar_of, size_of, widened
from mortise.ops.attention_masks import Mask
from mortise.ops.checks import require_rank, require_shape, require_together
from mortise.ops.foreign import foreign_op
from mortise.ops.microsoft.attention import FLAG, include_bias, pieces_of, rotated_at
from mortise.ops.normalisation import affine, root_mean_scaled

_PLAIN = {
    **dict.fromkeys(("k_quant_type", "v_quant_type"), ("NONE",)),
    **dict.fromkeys(("kv_cache_bit_width", "qk_output", "sliding_window_cache"), (0,)),
    **dict.fromkeys(("causal", "do_rotary", "rotary_interleaved"), FLAG),
}


@foreign_op("GroupQueryAttention", (0, 0, 0), dtypes=FLOATS | {I32, I64}, choices=_PLAIN)
def group_query_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    total_sequence_length: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_seqlens: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> list[Tensor]:
    if seqlens_k is None or total_sequence_length is None:
        raise InvalidArgument("it needs seqlens_k and total_sequence_length")
    require_together(past_key, past_value, "past_key and past_value")
    if local_window_size != -1 and not causal:
        raise InvalidArgument("local_window_size has to be -1 if causal is 0")
    q, k, v = _split(query, key, value, num_heads, kv_num_heads)
    q = _normalised(q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    k = _normalised(k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)
    batch, _, tokens, _ = q.shape
    longest = size_of(total_sequence_length)
    if guards.is_less(longest, 1 if query_seqlens is not None else tokens or 1):
        raise guards.invalid("total_sequence_length is only {}", longest)
    is_shared = k.shape[2] == 0 and tokens != 0
    if is_shared and (past_key is None or query_seqlens is not None):
        raise InvalidArgument("empty keys need a past, and cannot be combined with query_seqlens")
    rows = _NewRows(seqlens_k, query_seqlens, batch, tokens, longest, past_key)

    if do_rotary:
        if cos is None or sin is None:
            raise InvalidArgument("do_rotary needs cos_cache and sin_cache")
        positions = shared(rows.positions(position_ids))
        q, k = (
            rotated_at(x, positions, cos, sin, rotary_interleaved) if x.shape[2] != 0 else x
            for x in (q, k)
        )
    keys = rows.appended(past_key, k, "past_key")
    values = rows.appended(past_value, v, "past_value")

    mask = Mask((batch, num_heads, tokens, longest))
    if attention_bias is not None:
        include_bias(mask, attention_bias)
    mask.limit_to(rows.ends)
    if causal:
        mask.window(rows.starts, local_window_size - 1 if local_window_size >= 0 else None, 0)
    mask.hides_rows = False
    if head_sink is None and smooth_softmax == 1:
        head_sink = full([num_heads], 0, q.dtype)
    # A layer that shares another's cache adds nothing to it, and so can read it where it lies.
    seen = keys, values
    if is_shared and past_key is not None and past_value is not None:
        seen = past_key, past_value
    k, v = (narrow(x, 2, 0, longest) for x in seen)
    if head_sink is not None:
        require_shape(head_sink, [num_heads], "head_sink")
    y = heads.attend((q, k, v), scale or None, mask, softcap, head_sink)
    if local_window_size >= 0:
        y = rows.zero_empty_windows(y, local_window_size)
    return [heads.join_heads(y).cast(query.dtype), keys, values]


def _split(
    query: Tensor, key: Tensor | None, value: Tensor | None, count: int, kv_count: int
) -> list[Tensor]:
    require_rank(query, "the query", 3, 3)
    require_together(key, value, "key and value")
    if key is None or value is None:
        features = query.shape[2] // max(count + 2 * kv_count, 1)
        widths = [n * features for n in (count, kv_count, kv_count)]
        query, key, value = pieces_of(query, widths, "the packed query")
    given = (query, count, "Q"), (key, kv_count, "K"), (value, kv_count, "V")
    q, k, v = (heads.split_heads(*arguments) for arguments in given)
    shape = q.shape[0], kv_count, 0 if k.shape[2] == 0 else q.shape[2], q.shape[3]
    require_shape(k, shape, "K")
    require_shape(v, shape, "V")
    return [q, k, v]


def _normalised(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    if weight is None:
        return x
    return affine(root_mean_scaled(widened(x), [3], epsilon)[0], weight).cast(x.dtype)


class _NewRows:
    """Where in its cache each sequence's new tokens go: from its start, up to its end."""

    def __init__(
        self,
        lasts: Tensor,
        counts: Tensor | None,
        batch: Size,
        tokens: Size,
        longest: Size,
        past: Tensor | None,
    ) -> None:
        self._batch, self._tokens, self._longest = batch, tokens, longest
        self._is_chunked = counts is not None
        last = reshape(lasts, [batch])
        problem = "seqlens_k does not agree with total_sequence_length and the past"
        message = f"GroupQueryAttention: {problem}"  # Layers can share a check that names no node.
        if past is not None:
            require_rank(past, "past_key", 4, 4)
        self._capacity = 0 if past is None else past.shape[2]

        def end(at: Shape) -> Expr:
            return checked(last[at], longest, message) + 1

        def start(at: Shape) -> Expr:
            if counts is None:  # A first prompt may be padded on the right.
                first = where(at_least(tokens, longest), 0, end(at) - size_value(tokens))
                return checked(first, self._capacity + 1, message)
            count = checked(reshape(counts, [batch])[at], tokens + 1, message)
            return checked(end(at) - count, self._capacity + 1, message)

        self.starts, self.ends = shared(tabulate([batch], start)), shared(tabulate([batch], end))

    def _place(self, sequence: Size, token: Size, otherwise: int) -> Expr:
        place = self.starts[sequence,] + size_value(token)
        return where(place < self.ends[sequence,], place, otherwise) if self._is_chunked else place

    def positions(self, given: Tensor | None) -> Tensor:
        shape = self._batch, self._tokens
        if given is None:
            return tabulate(shape, lambda at: self._place(at[0], at[1], 0))
        require_rank(given, "position_ids", 2, 2)
        if self._is_chunked or not guards.is_equal(self._tokens, self._longest):
            require_shape(given, shape, "position_ids")
            return given
        first = scalar_of(narrow(reshape(given, [given.size]), 0, 0, minimum(given.size, 1)))
        return tabulate(shape, lambda at: first[()].cast(I64) + size_value(at[1]))

    def appended(self, past: Tensor | None, new: Tensor, what: str) -> Tensor:
        """The cache after this step. Its unused rows are zeros, unless it is updated in place."""
        if past is None:
            past = full(replaced(new.shape, 2, 0), 0, new.dtype)
        require_shape(past, replaced(new.shape, 2, self._capacity), what)
        grows = guards.is_less(self._capacity, self._longest)
        if grows and new.shape[2] == 0:
            raise InvalidArgument(f"{what} is shorter than total_sequence_length")
        kept = self.ends if new.shape[2] == 0 else self.starts
        base = tabulate(
            replaced(new.shape, 2, self._longest) if grows else past.shape,
            lambda at: where(size_value(at[2]) < kept[at[:1]], load_or(past, at, 0), 0),
        )
        places = tabulate(new.shape, lambda at: self._place(at[0], at[2], -1))
        return scatter(base, places, new, 2, distinct=True, buffer=None if grows else past)

    def zero_empty_windows(self, y: Tensor, size: int) -> Tensor:
        """The window of a query in the padding may lie wholly beyond the sequence's end."""

        def element(at: Shape) -> Expr:
            first = self.starts[at[:1]] + size_value(at[2] + 1 - size)
            return where((first < self.ends[at[:1]]) & (size > 0), y[at], 0)

        return tabulate(y.shape, element)
