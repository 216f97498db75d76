"""Mixtures of experts, and the layers of hybrid and multimodal decoders."""

import numpy as np

from tests.sweep import lacks, recipe
from tests.sweep.families.attention import MICROSOFT, _rotated, _sizes, causal_convolution


def _mixture(draw, hidden, inner):
    """The number of experts, and each layer's columns and depth."""
    tokens, experts = draw.shape(1, 2), draw.between(1, 6)
    draw.input("input", (*tokens, hidden))
    routes = int(np.prod(tokens)), experts
    logits = draw.values(routes, np.float32)
    draw.input("router_probs", value=logits.round() if draw.chance(0.3) else logits)
    draw.input("router_weights", routes, low=-0.2, high=1, present=draw.chance(0.3))
    draw.attribute("k", range(1, experts + 1))
    kinds = ["relu", "gelu", "silu", "identity", *["swiglu"] * 4]
    is_gated = draw.attribute("activation_type", kinds) == "swiglu"
    draw.attribute("swiglu_fusion", [1, 1, 2], present=is_gated)
    for name in ("use_sparse_mixer", "swiglu_limit_after_activation"):
        draw.attribute(name, [0, 0, 1], present=draw.chance(0.1))
    layers = {"fc1": (inner * (1 + is_gated), hidden), "fc2": (hidden, inner)}
    for name, (columns, _) in layers.items():
        draw.input(f"{name}_experts_bias", (experts, columns))
    if draw.chance(0.03):
        draw.input("fc3_experts_weights", (experts, inner, hidden), present=True)
        for name in ("fc3_experts_bias", "fc3_scales", "fc3_zero_points"):
            draw.input(name, (experts, inner), present=True)
    return experts, layers


@recipe("MoE", domain=MICROSOFT)
def mixture_of_experts(draw):
    experts, layers = _mixture(draw, draw.length(empty=False), draw.length(empty=False))
    for name, shape in layers.items():
        draw.input(f"{name}_experts_weights", (experts, *shape), low=-0.5, high=0.5)


@recipe("QMoE", domain=MICROSOFT)
def quantised_mixture_of_experts(draw):
    draw.dtype("T1", [np.uint8])
    draw.dtype("T2", [draw.dtype("T")])
    block = draw.attribute("block_size", [16, 32, 64], default=0, present=draw.chance(0.6))
    experts, layers = _mixture(draw, *((block or 8) * draw.between(1, 4) for _ in range(2)))
    usual = draw.attribute("expert_weight_bits", [4, 4, 8])
    draw.attribute("fc3_expert_weight_bits", [usual], present=draw.chance(0.1))
    draw.attribute("accuracy_level", [0, 1, 4], present=draw.chance(0.3))
    draw.attribute("quant_type", ["int"], present=draw.chance(0.2))
    draw.attribute("weights_prepacked", [-1, 0, 1], present=draw.chance(0.2))
    has_zeros = draw.chance()
    for name, (columns, depth) in layers.items():
        own = f"{name}_expert_weight_bits"
        bits = draw.attribute(own, [usual], default=usual, present=draw.chance(0.1))
        grid = (experts, columns, depth // block) if block else (experts, columns)
        draw.input(f"{name}_experts_weights", (*grid[:2], depth * bits // 8), low=0, high=255)
        draw.input(f"{name}_scales", grid, low=0.05 / 2**bits, high=0.3 / 2**bits, present=True)
        zeros = *grid[:-1], -(-grid[-1] * bits // 8)
        draw.input(f"{name}_zero_points", zeros, low=0, high=255, present=has_zeros)
        if draw.chance(0.02):
            for scale in ("global_scale", "act_scale", "act_block_scale"):
                draw.input(f"{name}_{scale}", [experts], low=1, high=2, present=True)


def _unsupported(draw, **choices):
    """Attributes whose other values are left to the fallback."""
    for name, values in choices.items():
        draw.attribute(name, values, present=draw.chance(0.04))


@recipe("CausalConvWithState", domain=MICROSOFT)
def causal_convolution_of_microsoft(draw):
    causal_convolution(draw)
    draw.attribute("ndim", [1])
    _unsupported(draw, state_window=[0, 2], channels_last=[0], state_channels_last=[-1])
    _unsupported(draw, state_length=[0], input_channels=[0], input_channel_offset=[0])
    _unsupported(draw, state_update_capacity=[0])
    draw.outputs(3 if draw.chance(0.04) else 2)


@recipe("LinearAttention", domain=MICROSOFT)
def linear_attention_of_microsoft(draw):
    batch, tokens, keys = _sizes(draw)
    draw.dtype("S", [draw.dtype("T")])
    depth, width = draw.length(empty=False), draw.length(empty=False)
    rule = draw.attribute("update_rule", ["linear", "gated", "delta", "gated_delta"])
    states = draw.attribute("kv_num_heads", [keys, 2 * keys])
    queries = draw.attribute("q_num_heads", [keys, states, 2 * states])
    draw.attribute("chunk_size", [1, 16], present=draw.chance(0.3))
    _unsupported(draw, state_window=[0, 0, 2])
    draw.input("query", (batch, tokens, queries * depth), low=-0.5, high=0.5)
    draw.input("key", (batch, tokens, keys * depth), low=-0.3, high=0.3)
    draw.input("value", (batch, tokens, states * width))
    draw.input("past_state", (batch, states, depth, width))
    gates = batch, tokens, states * draw.pick([1, depth])
    draw.input("decay", gates, low=-1, high=0, present="gated" in rule or draw.chance(0.2))
    rates = batch, tokens, draw.pick([1, states])
    draw.input("beta", rates, low=0, high=1, present="delta" in rule or draw.chance(0.2))


@recipe("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(draw):
    shape = draw.input("a", _sizes(draw), edges=True).shape
    draw.input("dt_bias", shape[-1:])
    draw.input("decay_scale", shape[-1:], low=-2, high=0)
    draw.outputs(1 if draw.input("b", shape, edges=True) is None else draw.between(1, 2))


@recipe("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(draw):
    width = draw.length(empty=False)
    shape = *draw.shape(0, 2), width * draw.between(1, 3)
    for name, lengths in {"X": shape, "scale": [width], "gate": shape}.items():
        draw.input(name, lengths)
    draw.attribute("activation", ["silu", "swish", "sigmoid"])


@recipe("GatedAdd", domain=MICROSOFT)
def gated_add(draw):
    shape = *draw.shape(0, 2), draw.length(empty=False)
    for name, lengths in {"X": shape, "Y": shape, "gate": (*shape[:-1], 1)}.items():
        draw.input(name, lengths)
    draw.input("gate_weight", (1, 1), present=draw.chance(0.04))


@recipe("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary_embedding(draw):
    batch, tokens, pairs = _rotated(draw, "input")
    if (x := draw.case.inputs["input"]).ndim == 3 and "num_heads" not in draw.case.attributes:
        draw.attribute("num_heads", [x.shape[2] // (2 * pairs)], present=True)
    draw.attribute("mrope_layout", [0, 1, 1])
    first, second = sorted(draw.between(0, pairs) for _ in range(2))
    draw.attribute("mrope_section", [[first, second - first, pairs - second]], present=True)
    draw.input("position_ids", (3, batch, tokens), low=0, high=tokens + 2)
    for name in ("cos_cache", "sin_cache"):
        draw.input(name, (tokens + 3, pairs))
    _unsupported(draw, is_packed_batching=[0, 0, 1])


lacks(
    ["MoE", "QMoE"], "only supports interleaved SwiGLU|requires a shared layout", domain=MICROSOFT
)
