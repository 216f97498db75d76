"""ONNX's operators for attention."""

from ml_dtypes import finfo

from mortise.compiler.dtypes import F16, F32, F64, FLOATS
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.movement import concatenate
from mortise.compiler.ir.scalar import checked, size_value
from mortise.compiler.ir.tensor import Tensor, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.symbolic import Size
from mortise.ops import heads
from mortise.ops.arguments import dtype_of, widened
from mortise.ops.attention_masks import Mask
from mortise.ops.checks import check_message, require_rank, require_shape, require_together
from mortise.ops.table import Subgraph, op


def cached(past: Tensor | None, new: Tensor, what: str) -> Tensor:
    """The past tokens' keys or values, followed by the new ones."""
    if past is None:
        return new
    require_rank(new, what, 4, 4)
    require_rank(past, f"the past of {what}", 4, 4)
    require_shape(past, (*new.shape[:2], past.shape[2], new.shape[3]), f"the past of {what}")
    return concatenate([past, new], 2)


def _checked_lengths(lengths: Tensor, batch: Size, keys: Size) -> Tensor:
    require_shape(lengths, [batch], "nonpad_kv_seqlen")
    message = check_message("nonpad_kv_seqlen is negative or exceeds the number of keys")
    return tabulate([batch], lambda at: checked(lengths[at], keys + 1, message))


def _register(since: int) -> None:
    @op("Attention", since=since, outputs=4, choices={"qk_matmul_output_mode": range(4)})
    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        past_key: Tensor | None = None,
        past_value: Tensor | None = None,
        nonpad_kv_seqlen: Tensor | None = None,
        *,
        is_causal: int = 0,
        kv_num_heads: int = 0,
        q_num_heads: int = 0,
        left_window_size: int = -1,
        right_window_size: int = -1,
        qk_matmul_output_mode: int = 0,
        scale: float | None = None,
        softcap: float = 0.0,
        softmax_precision: int = 1,
        output_count: int,
    ) -> list[Tensor]:
        require_together(past_key, past_value, "past_key and past_value")
        if past_key is not None and nonpad_kv_seqlen is not None:
            raise InvalidArgument("nonpad_kv_seqlen cannot be combined with past_key")
        if min(left_window_size, right_window_size) < -1:
            raise InvalidArgument("a window's size has to be -1 or more")
        # Where onnxruntime has no kernel of its own, it follows ONNX's function body.
        is_like_kernel = since < 25 and q.dtype in (F16, F32)
        packed = q.rank == 3
        if packed:
            q = heads.split_heads(q, q_num_heads, "Q")
            k, v = heads.split_heads(k, kv_num_heads, "K"), heads.split_heads(v, kv_num_heads, "V")
        k, v = cached(past_key, k, "K"), cached(past_value, v, "V")
        products = heads.scores_of(q, k, v, scale)

        mask = Mask(products.shape)
        offset: Tensor | Size = 0 if past_key is None else past_key.shape[2]
        if attn_mask is not None:
            mask.include(attn_mask, "attn_mask", may_be_short=since > 23)
            if is_like_kernel and attn_mask.dtype in FLOATS:
                mask.floor = float(finfo(attn_mask.dtype).min)
        if nonpad_kv_seqlen is not None:
            nonpad_kv_seqlen = _checked_lengths(nonpad_kv_seqlen, q.shape[0], k.shape[2])
            mask.limit_to(nonpad_kv_seqlen)
            offset = nonpad_kv_seqlen - tabulate((), lambda _: size_value(q.shape[2]))
        if is_causal and is_like_kernel and past_key is not None and offset != 0:
            has_spare_keys = guards.is_less(past_key.shape[2] + q.shape[2], k.shape[2])
            if has_spare_keys and guards.is_equal(q.shape[2], 1):
                is_causal = 0  # That kernel lets a lone query after a past see all the new keys.
        left, right = (None if n < 0 else n for n in (left_window_size, right_window_size))
        mask.window(offset, left, 0 if is_causal else right)

        capped = heads.capped(products, softcap)
        scores = mask.apply(capped)
        weights = heads.weights_of(scores, dtype_of(softmax_precision))
        if output_count < 4 and weights.dtype == products.dtype and v.dtype == q.dtype:
            y = heads.attend((q, k, v), scale, mask, softcap)
        else:
            y = mask.zero_hidden_rows(heads.mixed(weights, heads.used_values(v, mask)))
        shown = (products, capped, scores, mask.zero_hidden_rows(weights))[qk_matmul_output_mode]
        return [(heads.join_heads(y) if packed else y).cast(q.dtype), k, v, shown.cast(q.dtype)]


_register(23)
_register(24)
_register(25)


def _modified(x: Tensor, modify: Subgraph | None, what: str) -> Tensor:
    if modify is None:
        return x
    results = modify(x)
    if len(results) != 1 or results[0].dtype != x.dtype:
        raise InvalidArgument(f"{what} has to give one tensor of {x.dtype}")
    require_shape(results[0], x.shape, f"the result of {what}")
    return results[0]


@op("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    score_mod: Subgraph | None = None,
    prob_mod: Subgraph | None = None,
    scale: float | None = None,
    softmax_precision: int = 0,
) -> Tensor:
    precision = dtype_of(softmax_precision, F64 if q.dtype == F64 else F32)
    scores = _modified(heads.scores_of(q, k, v, scale).cast(precision), score_mod, "score_mod")
    weights = heads.weights_of(widened(scores)).cast(precision)
    return heads.mixed(_modified(weights, prob_mod, "prob_mod"), v).cast(q.dtype)
