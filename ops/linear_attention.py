"""LinearAttention. Tensors are `[batch, heads, tokens, features]`, with the heads of the state."""

from mortise.compiler.dtypes import F32
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.attention import shared_heads
from mortise.compiler.ir.linear_attention import LinearAttention
from mortise.compiler.ir.movement import broadcast_to, narrow, reshape, transpose
from mortise.compiler.ir.tensor import Tensor, full
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size
from mortise.ops.checks import broadcast_one_way, require_rank, require_shape
from mortise.ops.heads import scaled, split_heads
from mortise.ops.table import op

RULES = ("linear", "gated", "delta", "gated_delta")


@op("LinearAttention", choices={"update_rule": RULES})
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    output_count: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
) -> list[Tensor]:
    for name, given, word in (("decay", decay, "gated"), ("beta", beta, "delta")):
        if (given is not None) != (word in update_rule):
            verb = "needs" if given is None else "takes no"
            raise InvalidArgument(f"the rule {update_rule!r} {verb} {name}")
    heads = v_num_heads or kv_num_heads
    v = split_heads(value.cast(F32), heads, "the value")
    k = shared_heads(split_heads(key.cast(F32), kv_num_heads, "the key"), heads)
    q = split_heads(query.cast(F32), q_num_heads, "the query")
    q = shared_heads(q, heads) if q_num_heads < v_num_heads else q
    (batch, _, tokens, width), depth = v.shape, k.shape[3]
    group = q.shape[1] // heads
    require_shape(k, (batch, heads, tokens, depth), "the key")
    require_shape(q, (batch, heads * group, tokens, depth), "the query")
    if depth == 0 or width == 0:
        raise InvalidArgument("heads need at least one feature")
    state_shape = batch, heads, depth, width
    first = full(state_shape, 0, query.dtype) if past_state is None else past_state
    require_shape(first, state_shape, "past_state")

    outputs, kept = tokens * group, tokens * depth if output_count > 2 else 0
    rows = first.cast(F32)
    if tokens != 0 and batch != 0:
        queries = transpose(reshape(q, (batch, heads, group, tokens, depth)), (0, 1, 3, 2, 4))
        operands = rows, queries, k, _gates(decay, k.shape), v, _rates(beta, k.shape[:3])
        form = LinearAttention(operands, beta is not None, kept != 0)
        rows = Tensor((batch, heads, depth + outputs + kept, width), F32, form)

    def by_token(x: Tensor, count: Size) -> Tensor:
        return transpose(reshape(x, (batch, heads, tokens, count, width)), (0, 2, 1, 3, 4))

    y = by_token(scaled(narrow(rows, 2, depth, outputs), scale or None, depth), group)
    y = reshape(y, (batch, tokens, heads * group * width))
    results = [y.cast(query.dtype), narrow(rows, 2, 0, depth).cast(first.dtype)]
    if output_count > 2:
        states = by_token(narrow(rows, 2, depth + outputs, kept), depth)
        results.append(states.cast(first.dtype))
    return results


def _gates(decay: Tensor | None, shape: Shape) -> Tensor:
    if decay is None:
        return full(shape, 1, F32)
    logarithms = split_heads(decay.cast(F32), guards.pin(shape[1]), "the decay")
    return broadcast_to(broadcast_one_way(logarithms, shape, "the decay").call("exp"), shape)


def _rates(beta: Tensor | None, shape: Shape) -> Tensor:
    if beta is None:
        return full(shape, 1, F32)
    require_rank(beta, "beta", 3, 3)
    rates = transpose(beta.cast(F32), (0, 2, 1))
    return broadcast_to(broadcast_one_way(rates, shape, "beta"), shape)
