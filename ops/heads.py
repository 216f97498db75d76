"""What every spelling of attention is made of. Tensors are `[batch, heads, tokens, features]`."""

from collections.abc import Sequence

from mortise.compiler.dtypes import F32, F64, DType
from mortise.compiler.ir.anchors import anchored, matmul
from mortise.compiler.ir.arithmetic import A
from mortise.compiler.ir.attention import Attention, per_head_operands, shared_heads
from mortise.compiler.ir.movement import reshape, softmax, swap_last_axes, transpose
from mortise.compiler.ir.scalar import Expr, Result, constant, size_value
from mortise.compiler.ir.tensor import Tensor, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size
from mortise.ops.arguments import widened
from mortise.ops.attention_masks import Mask
from mortise.ops.checks import require_rank, require_shape

_BY_TOKEN = (0, 2, 1, 3)


def split_heads(x: Tensor, count: int, what: str) -> Tensor:
    """From `[batch, tokens, heads * features]`."""
    require_rank(x, what, 3, 3)
    if count < 1 or not guards.is_equal(x.shape[2] % count, 0):
        raise guards.invalid("{} of {} cannot form {} heads", what, x.shape, count)
    return transpose(reshape(x, (*x.shape[:2], count, x.shape[2] // count)), _BY_TOKEN)


def join_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, features = x.shape
    return reshape(transpose(x, _BY_TOKEN), (batch, tokens, heads * features))


def _factor(scale: float | None, x: Tensor, features: Size) -> Expr:
    """By default, one over the root of the number of features."""
    if scale is not None:
        return constant(scale, x.dtype)
    return 1 / size_value(features or 1).cast(x.dtype).call("sqrt")


def scaled(x: Tensor, scale: float | None, features: Size) -> Tensor:
    return tabulate(x.shape, lambda at: x[at] * _factor(scale, x, features))


def _require_agreeing(q: Tensor, k: Tensor, v: Tensor) -> None:
    for x, what in ((q, "Q"), (k, "K"), (v, "V")):
        require_rank(x, what, 4, 4)
    require_shape(k, (q.shape[0], *k.shape[1:3], q.shape[3]), "K")
    require_shape(v, (*k.shape[:3], v.shape[3]), "V")
    shared_heads(k, q.shape[1])


def scores_of(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """The scaled products of queries and keys."""
    _require_agreeing(q, k, v)
    keys = swap_last_axes(shared_heads(widened(k), q.shape[1]))
    return scaled(matmul(widened(q), keys), scale, q.shape[3])


def capped(scores: A, cap: float) -> A:
    return (scores * (1 / cap)).call("tanh") * cap if cap > 0 else scores


def used_values(v: Tensor, mask: Mask) -> Tensor:
    """The values, without what lies at keys that no query sees."""
    # The heads are shared first, or this map would be stored rather than repeated for each.
    values = widened(shared_heads(v, mask.shape[1]) if mask.varies_by_head else v)
    return tabulate(values.shape, lambda at: mask.used_value(values[at], at))


def mixed(weights: Tensor, v: Tensor) -> Tensor:
    values = widened(shared_heads(v, weights.shape[1]))
    return matmul(weights.cast(values.dtype), values)


def weights_of(scores: Tensor, precision: DType = F32) -> Tensor:
    """The softmax over keys. It never runs in less than float32."""
    return softmax(scores.cast(F64) if precision == F64 else scores, [3])


def attend(
    qkv: Sequence[Tensor],
    scale: float | None,
    mask: Mask,
    cap: float = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention as one anchor, which each provider computes in one kernel."""
    _require_agreeing(*qkv)
    q, k, v = widened(qkv[0]), widened(qkv[1]), qkv[2]

    def score(at: Shape) -> Expr:
        product: Expr = Result(0, q.dtype, at)
        return mask.masked(capped(product * _factor(scale, q, q.shape[3]), cap), at)

    scores, values = tabulate(mask.shape, score), used_values(v, mask)
    per_head = per_head_operands(scores, mask.offset, mask.lengths, sinks)
    operands = q, swap_last_axes(k.cast(q.dtype)), values.cast(q.dtype), scores, *per_head
    form = Attention(operands, mask.key_window, guards_values=mask.hides_keys)
    return mask.zero_hidden_rows(anchored(form, (*q.shape[:3], v.shape[3])))
