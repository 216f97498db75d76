"""What every spelling of attention is made of. Tensors are `[batch, heads, tokens, features]`."""

from mortise.compiler.dtypes import F32, F64, DType
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.anchors import GuardedValues, matmul
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import replaced, reshape, softmax, swap_last_axes, transpose
from mortise.compiler.ir.scalar import Expr, at_least, size_value, when
from mortise.compiler.ir.tensor import Map, Tensor, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, minimum
from mortise.ops.arguments import require_rank, require_shape, widened
from mortise.ops.attention_masks import Mask

_BY_TOKEN = (0, 2, 1, 3)


def split_heads(x: Tensor, count: int, what: str) -> Tensor:
    """From `[batch, tokens, heads * features]`."""
    require_rank(x, what, 3, 3)
    if count < 1 or not guards.is_equal(x.shape[2] % count, 0):
        raise InvalidArgument(f"{what} of {guards.describe(x.shape)} cannot form {count} heads")
    return transpose(reshape(x, (*x.shape[:2], count, x.shape[2] // count)), _BY_TOKEN)


def join_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, features = x.shape
    return reshape(transpose(x, _BY_TOKEN), (batch, tokens, heads * features))


def shared_heads(x: Tensor, count: Size) -> Tensor:
    """`count` heads, of which neighbours share one of those in `x`."""
    own = x.shape[1]
    if guards.is_equal(own, count):
        return x
    if own == 0 or not guards.is_equal(count % own, 0):
        raise InvalidArgument(f"{guards.hint(count)} heads cannot share {guards.hint(own)}")
    group = count // own or 1
    return tabulate((x.shape[0], count, *x.shape[2:]), lambda at: x[at[0], at[1] // group, *at[2:]])


def scaled(x: Tensor, scale: float | None, features: Size) -> Tensor:
    """By default, by one over the root of the number of features."""
    if scale is not None:
        return x * scale
    return x * tabulate((), lambda _: 1 / size_value(features or 1).cast(x.dtype).call("sqrt"))


def scores_of(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """The scaled products of queries and keys, once all shapes are seen to agree."""
    for x, what in ((q, "Q"), (k, "K"), (v, "V")):
        require_rank(x, what, 4, 4)
    require_shape(k, (q.shape[0], *k.shape[1:3], q.shape[3]), "K")
    require_shape(v, (*k.shape[:3], v.shape[3]), "V")
    keys = swap_last_axes(shared_heads(widened(k), q.shape[1]))
    return scaled(matmul(widened(q), keys), scale, q.shape[3])


def capped(scores: Tensor, cap: float) -> Tensor:
    return (scores / cap).call("tanh") * cap if cap > 0 else scores


def used_values(v: Tensor, mask: Mask) -> Tensor:
    """The values of each head of queries, without what lies at keys that no query sees."""
    # The heads are shared first, or this map would be stored rather than repeated for each.
    values = widened(shared_heads(v, mask.shape[1]))
    used = tabulate(values.shape, lambda at: mask.used_value(values[at], at))
    if used is not values and isinstance(used.form, Map) and not used.is_view:
        used.form = GuardedValues(used.form.body)
    return used


def mixed(weights: Tensor, v: Tensor) -> Tensor:
    values = widened(shared_heads(v, weights.shape[1]))
    return matmul(weights.cast(values.dtype), values)


def weights_of(scores: Tensor, precision: DType = F32) -> Tensor:
    """The softmax over keys. It never runs in less than float32."""
    return softmax(scores.cast(F64) if precision == F64 else scores, [3])


def attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Mask, cap: float = 0
) -> Tensor:
    """Attention in the form that the scheduler turns into one kernel."""
    weights = weights_of(mask.apply(capped(scores_of(q, k, v, scale), cap)))
    return mask.zero_hidden_rows(mixed(weights, used_values(v, mask)))


def attend_with_sinks(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Mask, cap: float, sinks: Tensor
) -> Tensor:
    """The same with one more key, whose score is the head's sink and whose value is zero."""
    count = k.shape[2]

    def extended(x: Tensor) -> Tensor:
        shape = replaced(x.shape, 2, count + 1)
        return tabulate(shape, lambda at: x[replaced(at, 2, minimum(at[2], count - 1))])

    def score(at: Shape) -> Expr:
        sink = sinks[at[1:2]].cast(products.dtype)
        return when(at_least(at[3], count), sink, mask.masked(products[at], at))

    used = extended(used_values(v, mask))
    values = tabulate(used.shape, lambda at: where(at_least(at[2], count), 0, used[at]))
    products = capped(scores_of(q, extended(shared_heads(k, q.shape[1])), values, scale), cap)
    return mixed(weights_of(tabulate(products.shape, score)), values)
