"""The layers of hybrid decoders, which carry a state of fixed size where others have a KV cache."""

from mortise.compiler.dtypes import F32
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.movement import reshape
from mortise.compiler.ir.tensor import Tensor, elementwise
from mortise.compiler.sizes import guards
from mortise.ops.activations import sigmoid, softplus_of, swish
from mortise.ops.arguments import widened
from mortise.ops.causal_convolution import ACTIVATIONS, causal_conv
from mortise.ops.checks import divided, require_rank, require_shape
from mortise.ops.foreign import foreign_op
from mortise.ops.linear_attention import RULES, linear_attention
from mortise.ops.normalisation import root_mean_scaled


@foreign_op(
    "CausalConvWithState",
    (0, 0),
    choices={"activation": ACTIVATIONS, "ndim": (1,), "state_window": (0,)},
)
def causal_conv_with_state(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> list[Tensor]:
    return causal_conv(x, weights, bias, past, activation=activation, dilation=dilation)


@foreign_op("LinearAttention", (0, 0), choices={"update_rule": RULES, "state_window": (0,)})
def linear_attention_with_state(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> list[Tensor]:
    """`kv_num_heads` counts the states. The queries and the keys may each have fewer heads."""
    require_rank(query, "the query", 3, 3)
    require_rank(key, "the key", 3, 3)
    depth = guards.pin(divided(query.shape[2], q_num_heads, "{} features do not make {} heads"))
    key_heads = guards.pin(divided(key.shape[2], depth, "{} features do not make heads of {}"))
    return linear_attention(
        query,
        key,
        value,
        past_state,
        decay if "gated" in update_rule else None,
        beta if "delta" in update_rule else None,
        kv_num_heads=key_heads,
        q_num_heads=q_num_heads,
        v_num_heads=kv_num_heads,
        output_count=2,
        scale=scale,
        update_rule=update_rule,
    )


@foreign_op("LinearAttentionGate", (0, 0))
def linear_attention_gate(
    a: Tensor, dt_bias: Tensor, decay_scale: Tensor, b: Tensor | None = None, *, output_count: int
) -> list[Tensor]:
    require_rank(a, "a", 1)
    for vector, what in ((dt_bias, "dt_bias"), (decay_scale, "decay_scale")):
        guards.require_equal(vector.size, a.shape[-1], f"the length of {what} and the heads")
    bias, factor = (reshape(x, a.shape[-1:]) for x in (dt_bias, decay_scale))
    decay = (elementwise(softplus_of, a.cast(F32) + bias) * factor).cast(a.dtype)
    if output_count < 2:
        return [decay]
    if b is None:
        raise InvalidArgument("the output beta needs the input b")
    require_shape(b, a.shape, "b")
    return [decay, sigmoid(b.cast(F32)).cast(a.dtype)]


@foreign_op("GatedRMSNorm", choices={"activation": ("silu", "swish", "sigmoid")})
def gated_rms_norm(
    x: Tensor, scale: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    require_rank(x, "the input", 1)
    require_shape(gate, x.shape, "the gate")
    width = guards.pin(scale.size)
    shape = *x.shape[:-1], divided(x.shape[-1], width, "{} features do not make heads of {}"), width
    y, _ = root_mean_scaled(reshape(widened(x), shape), [x.rank], epsilon)
    opening = (sigmoid if activation == "sigmoid" else swish)(reshape(widened(gate), shape))
    return reshape((y * reshape(widened(scale), (width,)) * opening).cast(x.dtype), x.shape)


@foreign_op("GatedAdd")
def gated_add(x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
    require_rank(x, "X", 1)
    require_shape(y, x.shape, "Y")
    require_shape(gate, (*x.shape[:-1], 1), "the gate")
    return x + y * gate
