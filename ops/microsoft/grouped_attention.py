"""GroupQueryAttention, whose cache grows with each step, has room to spare, or slides."""

import copy
from typing import Self

from mortise.compiler.dtypes import FLOATS, I32, I64
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import broadcast_to, load_or, narrow, replaced, reshape
from mortise.compiler.ir.procedures import scatter
from mortise.compiler.ir.scalar import Expr, at_least, checked, size_value, trusted_position
from mortise.compiler.ir.tensor import Tensor, elementwise, full, shared, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, minimum
from mortise.ops import heads
from mortise.ops.arguments import scalar_of, size_of, widened
from mortise.ops.attention_masks import Mask
from mortise.ops.checks import broadcast_one_way, require_rank, require_shape, require_together
from mortise.ops.foreign import foreign_op
from mortise.ops.microsoft.attention import FLAG, include_bias, pieces_of, rotated_at
from mortise.ops.normalisation import affine, root_mean_scaled

_PLAIN = {
    **dict.fromkeys(("k_quant_type", "v_quant_type"), ("NONE",)),
    **dict.fromkeys(("kv_cache_bit_width", "qk_output"), (0,)),
    **dict.fromkeys(("causal", "do_rotary", "rotary_interleaved", "sliding_window_cache"), FLAG),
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
    slides = bool(sliding_window_cache)
    rows = _NewRows(seqlens_k, query_seqlens, batch, tokens, longest, past_key, slides=slides)

    if do_rotary:
        if cos is None or sin is None:
            raise InvalidArgument("do_rotary needs cos_cache and sin_cache")
        positions = shared(rows.positions(position_ids))
        q, k = (
            rotated_at(x, positions, cos, sin, rotary_interleaved) if x.shape[2] != 0 else x
            for x in (q, k)
        )
    if slides:
        if past_key is None or past_value is None or is_shared:
            raise InvalidArgument("a sliding window cache needs a past, and keys of its own")
        cache = _SlidingCache(rows, local_window_size)
        (keys, k), (values, v) = cache.step(past_key, k), cache.step(past_value, v)
        if attention_bias is not None:
            attention_bias = cache.columns_of(attention_bias)
        rows, seen = cache.visible, (k, v)
    else:
        keys = rows.appended(past_key, k, "past_key")
        values = rows.appended(past_value, v, "past_value")
        seen = keys, values

    longest = rows.longest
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
        *,
        slides: bool,
    ) -> None:
        self._batch, self.tokens, self.longest = batch, tokens, longest
        self._is_chunked = counts is not None
        if not guards.is_equal(lasts.size, batch):
            raise guards.invalid("seqlens_k has {} entries for a batch of {}", lasts.size, batch)
        last = reshape(lasts, [batch])
        problem = "seqlens_k does not agree with total_sequence_length and the past"
        message = f"GroupQueryAttention: {problem}"  # Layers can share a check that names no node.
        if past is not None:
            require_rank(past, "past_key", 4, 4)
        self.capacity = 0 if past is None else past.shape[2]
        latest_start = longest if slides else self.capacity

        def end(at: Shape) -> Expr:
            return checked(last[at], longest, message) + 1

        def start(at: Shape) -> Expr:
            if counts is None:  # A first prompt may be padded on the right.
                return where(at_least(tokens, longest), 0, end(at) - size_value(tokens))
            return end(at) - reshape(counts, [batch])[at].cast(I64)

        def checked_start(at: Shape) -> Expr:
            if counts is None:
                return checked(start(at), latest_start + 1, message)
            count = checked(end(at) - start(at), tokens + 1, message)
            return checked(end(at) - count, latest_start + 1, message)

        def is_valid(at: Shape) -> Expr:
            return end(at).equals(last[at].cast(I64) + 1) & checked_start(at).equals(start(at))

        self.starts, self.ends, self.are_valid = (
            shared(tabulate([batch], x)) for x in (checked_start, end, is_valid)
        )
        """A failed check gives 0, where a shared cache has rows that the caller still needs. So
        nothing is written for a sequence that is not valid."""

    def counted_from(self, origins: Tensor, longest: Size) -> Self:
        """The same rows, in a cache of this length whose first rows have those positions."""
        moved = copy.copy(self)
        moved.starts, moved.ends = shared(self.starts - origins), shared(self.ends - origins)
        moved.longest = longest
        return moved

    def places(self, shape: Shape) -> Tensor:
        """The row for each element of the new keys or values, or -1 for padding."""
        return tabulate(
            shape, lambda at: where(self.are_valid[at[:1]], self._place(at[0], at[2], -1), -1)
        )

    def _place(self, sequence: Size, token: Size, otherwise: int) -> Expr:
        place = self.starts[sequence,] + size_value(token)
        return where(place < self.ends[sequence,], place, otherwise) if self._is_chunked else place

    def positions(self, given: Tensor | None) -> Tensor:
        shape = self._batch, self.tokens
        if given is None:
            return tabulate(shape, lambda at: self._place(at[0], at[1], 0))
        require_rank(given, "position_ids", 2, 2)
        if self._is_chunked or not guards.is_equal(self.tokens, self.longest):
            require_shape(given, shape, "position_ids")
            return given
        first = scalar_of(narrow(reshape(given, [given.size]), 0, 0, minimum(given.size, 1)))
        return tabulate(shape, lambda at: first[()].cast(I64) + size_value(at[1]))

    def appended(self, past: Tensor | None, new: Tensor, what: str) -> Tensor:
        """The cache after this step. Its unused rows are zeros, unless it is updated in place."""
        if past is None:
            past = full(replaced(new.shape, 2, 0), 0, new.dtype)
        require_shape(past, replaced(new.shape, 2, self.capacity), what)
        grows = guards.is_less(self.capacity, self.longest)
        if grows and new.shape[2] == 0:
            raise InvalidArgument(f"{what} is shorter than total_sequence_length")
        kept = self.ends if new.shape[2] == 0 else self.starts
        base = tabulate(
            replaced(new.shape, 2, self.longest) if grows else past.shape,
            lambda at: where(size_value(at[2]) < kept[at[:1]], load_or(past, at, 0), 0),
        )
        places = self.places(new.shape)
        return scatter(base, places, new, 2, distinct=True, buffer=None if grows else past)

    def zero_empty_windows(self, y: Tensor, size: int) -> Tensor:
        """The window of a query in the padding may lie wholly beyond the sequence's end."""

        def element(at: Shape) -> Expr:
            first = self.starts[at[:1]] + size_value(at[2] + 1 - size)
            return where((first < self.ends[at[:1]]) & (size > 0), y[at], 0)

        return tabulate(y.shape, element)


class _SlidingCache:
    """A cache of only the latest rows. Once full, it drops all rows that are outside the window."""

    def __init__(self, rows: _NewRows, window: int) -> None:
        capacity = rows.capacity
        if window < 1 or guards.is_less(capacity, window):
            raise guards.invalid("a cache of {} rows cannot hold a window of {}", capacity, window)

        def origin(length: Expr) -> Expr:
            """The position of the first row, after so many tokens."""
            dropped = size_value(capacity - window + 1)
            excess = (length - size_value(capacity)).maximum(0)
            return (excess + dropped - 1) / dropped * dropped

        self._all = rows
        self._before, self._after = (
            shared(elementwise(origin, x)) for x in (rows.starts, rows.ends)
        )
        self._kept = rows.counted_from(self._after, capacity)
        # Of several new tokens, the first may see rows that the cache drops for the last.
        self._is_enough = guards.is_less(rows.tokens, 2)
        self._origins = self._after if self._is_enough else self._before
        length = capacity if self._is_enough else capacity + rows.tokens
        self.visible = rows.counted_from(self._origins, minimum(length, rows.longest))

    def step(self, past: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        """The cache after this step, and the rows that the new tokens may see."""
        require_shape(past, replaced(new.shape, 2, self._all.capacity), "the past")
        moves = (self._after - self._before) * self._all.are_valid.cast(I64)
        shifts = tabulate(past.shape[:2], lambda at: moves[at[:1]])

        def remaining(at: Shape) -> Expr:
            row = (size_value(at[2]) + shifts[at[:2]]).minimum(size_value(past.shape[2] - 1))
            value = past[replaced(at, 2, trusted_position(row.maximum(0), past.shape[2]))]
            return where(size_value(at[2]) < self._kept.starts[at[:1]], value, 0)

        base, places = tabulate(past.shape, remaining), self._kept.places(new.shape)
        present = scatter(base, places, new, 2, distinct=True, buffer=past, shifts=shifts)
        if self._is_enough:
            return present, present
        longer = replaced(new.shape, 2, self.visible.longest)
        base = tabulate(longer, lambda at: load_or(past, at, 0))
        return present, scatter(base, self.visible.places(new.shape), new, 2, distinct=True)

    def columns_of(self, bias: Tensor) -> Tensor:
        """A bias has a column for every position, of which only the visible rows' are needed."""
        require_rank(bias, "attention_bias", 4, 4)
        batch, total = self._origins.shape[0], self._all.longest
        require_shape(bias, (*bias.shape[:3], total), "attention_bias")
        shape = batch, *bias.shape[1:]
        bias = broadcast_to(broadcast_one_way(bias, shape, "attention_bias"), shape)

        def element(at: Shape) -> Expr:
            column = (self._origins[at[:1]] + size_value(at[3])).minimum(size_value(total - 1))
            return bias[*at[:3], trusted_position(column, total)]

        return tabulate((*shape[:3], self.visible.longest), element)
