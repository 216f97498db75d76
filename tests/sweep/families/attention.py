"""Attention and rotary embeddings, of ONNX and of com.microsoft."""

import numpy as np
from ml_dtypes import finfo

from tests.sweep import THEY_REFUSE, VALUES, known, lacks, recipe

MICROSOFT = "com.microsoft"


def _sizes(draw):
    """Batch, queries and heads."""
    return draw.pick([1, 1, 2, 3]), draw.pick([1, draw.length()]), draw.pick([1, 2, 3])


def _bias(draw, name, batch, heads, *lengths):
    shape = draw.pick([1, batch]), draw.pick([1, heads]), *lengths
    return draw.input(name, shape, present=draw.chance(0.35))


@recipe("Attention")
def attention(draw):
    batch, queries, shared = _sizes(draw)
    heads, keys = shared * draw.pick([1, 1, 2, 3]), draw.pick([queries, draw.length()])
    features, columns = draw.length(empty=False), draw.length(empty=False)
    dtype, is_joined = draw.dtype("Q"), draw.chance()
    draw.dtype("V", [dtype])
    for name, count, tokens, width in (
        ("Q", heads, queries, features),
        ("K", shared, keys, features),
        ("V", shared, keys, columns),
    ):
        apart, joined = (batch, count, tokens, width), (batch, tokens, count * width)
        draw.input(name, joined if is_joined else apart)
    draw.attribute("q_num_heads", [heads], present=is_joined)
    draw.attribute("kv_num_heads", [shared], present=is_joined)
    has_past, past = draw.chance(0.4), draw.length()
    draw.input("past_key", (batch, shared, past, features), present=has_past)
    draw.input("past_value", (batch, shared, past, columns), present=has_past)
    total = keys + past * has_past
    is_padded = not has_past and draw.chance()
    lengths = draw.input("nonpad_kv_seqlen", [batch], low=0, high=keys, present=is_padded)
    if draw.has("attn_mask"):
        width = total if lengths is None or draw.chance(0.7) else draw.between(lengths.max(), total)
        rows = draw.broadcastable((batch, heads, queries)) or (queries,)
        draw.dtype("attn_mask", [draw.pick([dtype, np.dtype(bool)])])
        mask = draw.input("attn_mask", (*rows, width))
        if mask.dtype != bool and draw.chance():
            mask[draw.generator.random(mask.shape) < 0.5] = draw.pick([-np.inf, finfo(dtype).min])
    draw.attribute("qk_matmul_output_mode", range(4))
    draw.attribute("softcap", [0.0, 1.5], present=draw.chance(0.3))
    draw.attribute("softmax_precision", [1, 10, 11], present=draw.chance(0.15))
    for side in ("left", "right"):
        draw.attribute(f"{side}_window_size", [-1, 0, 1, 3], present=draw.chance(0.4))
    keeps = has_past or (lengths is None and draw.chance(0.3))
    draw.outputs([True, keeps, keeps, draw.chance(0.3)])


@recipe("FlexAttention", domain="ai.onnx.preview")
def flex_attention(draw):
    batch, queries, shared = _sizes(draw)
    keys, features, columns = (draw.length(empty=False) for _ in range(3))
    draw.input(0, (batch, shared * draw.pick([1, 2]), queries, features))
    draw.input(1, (batch, shared, keys, features))
    draw.input(2, (batch, shared, keys, columns))
    draw.attribute("softmax_precision", [1, 11], present=draw.chance(0.3))


def _padding(draw, name, batch, queries, keys, forms):
    """A mask of one of these forms, or none."""
    form = draw.pick(forms)
    ends = draw.values([batch], np.int32, low=0, high=keys)
    starts = draw.values([batch], np.int32, low=0, high=keys // 2)
    value = {
        "ends": ends,
        "ranges": np.concatenate([ends, starts]),
        "offsets": np.concatenate([ends, *(np.arange(batch + 1) * n for n in (queries, keys))]),
        "sequences": draw.values((draw.pick([1, batch]), 1), np.int32, low=0, high=1),
        "keys": draw.values((batch, keys), np.int32, low=0, high=draw.pick([1, 3])),
        "pairs": draw.values((batch, queries, keys), np.int32, low=0, high=1),
        "square": draw.values((batch, 1, keys + 1, keys + 1), np.int32, low=0, high=1),
    }[form]
    draw.input(name, value=value)
    draw.attribute("mask_filter_value", [-2.0, -100.0, -1e4, -3.4e38], present=draw.chance(0.6))
    draw.attribute("scale", [0.0, 0.25, 1.0], present=draw.chance())


@recipe("Attention", domain=MICROSOFT)
def projected_attention(draw):
    batch, tokens, heads = _sizes(draw)
    depth, features = draw.length(empty=False), draw.length(empty=False)
    has_past, past = draw.chance(0.4), draw.length()
    columns = features if has_past or draw.chance() else draw.length(empty=False)
    widths = [heads * features, heads * features, heads * columns]
    draw.attribute("num_heads", [heads])
    draw.attribute("qkv_hidden_sizes", [widths], present=columns != features or None)
    draw.input("input", (batch, tokens, depth))
    draw.input("weights", (depth, sum(widths)), low=-0.5, high=0.5)
    draw.input("bias", [sum(widths)], present=draw.chance(0.9))
    draw.input("past", (2, batch, heads, past, features), present=has_past)
    keys = tokens + past * has_past
    forms = "ends", "ranges", "offsets", "sequences", "keys", "keys", "pairs", "square"
    _padding(draw, "mask_index", batch, tokens, keys, forms)
    _bias(draw, "attention_bias", batch, heads, tokens, keys)
    draw.attribute("rotary_embedding_dim", [0, 32], present=draw.chance(0.1))
    for name in ("do_rotary", "past_present_share_buffer"):
        draw.attribute(name, [0, 0, 1], present=draw.chance(0.1))
    draw.input("past_sequence_length", value=[past], present=draw.chance(0.05))
    draw.outputs(1 + (has_past or (columns == features and draw.chance(0.3))))


@recipe("QAttention", domain=MICROSOFT)
def quantised_attention(draw):
    batch, tokens, heads = _sizes(draw)
    depth, features = draw.length(empty=False), draw.length(empty=False)
    has_past, past, width = draw.chance(0.4), draw.length(), 3 * heads * features
    draw.attribute("num_heads", [heads])
    draw.input("input", (batch, tokens, depth), low=0, high=255)
    draw.input("weight", (depth, width), low=-60, high=60)
    draw.input("bias", [width])
    draw.input("input_scale", (), low=0.002, high=0.01)
    draw.input("input_zero_point", (), low=0, high=255)
    for name, low, high in (("weight_scale", 0.001, 0.005), ("weight_zero_point", -30, 30)):
        draw.input(name, draw.pick([(), (width,)]), low=low, high=high)
    draw.input("past", (2, batch, heads, past, features), present=has_past)
    forms = "ends", "ranges", "sequences", "keys", "keys", "pairs"
    _padding(draw, "mask_index", batch, tokens, tokens + past * has_past, forms)
    for name in ("do_rotary", "past_present_share_buffer"):
        draw.attribute(name, [0, 0, 1], present=draw.chance(0.1))
    draw.outputs(1 + (has_past or draw.chance(0.3)))


@recipe("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(draw):
    batch, queries, heads = _sizes(draw)
    keys, features = draw.pick([queries, draw.length()]), draw.length(empty=False)
    layout = draw.pick([*["joined"] * 8, *["apart"] * 3, "packed keys", "packed"])
    columns = draw.length(empty=False) if layout == "joined" and draw.chance(0.3) else features
    draw.attribute("num_heads", [heads])
    if layout == "packed":
        keys = queries
        draw.input("query", (batch, queries, heads, 3, features))
    else:
        draw.input("query", (batch, queries, heads * features))
        if layout == "packed keys":
            draw.input("key", (batch, keys, heads, 2, features), present=True)
    for name, width in (("key", features), ("value", columns)):
        shapes = {"joined": (batch, keys, heads * width), "apart": (batch, heads, keys, width)}
        if layout in shapes:
            draw.input(name, shapes[layout], present=True)
    draw.input("bias", [heads * (2 * features + columns)])
    has_past, past = layout == "joined" and columns == features and draw.chance(0.4), draw.length()
    draw.input("past_key", (batch, heads, past, features), present=has_past)
    draw.input("past_value", (batch, heads, past, columns), present=has_past)
    total = keys + past * has_past
    _padding(draw, "key_padding_mask", batch, queries, total, ("ends", "offsets", "keys", "pairs"))
    _bias(draw, "attention_bias", batch, heads, queries, total)
    draw.outputs((4 if draw.chance(0.1) else 3) if draw.chance(0.9 if has_past else 0.4) else 1)
    draw.input("past_sequence_length", value=[past], present=draw.chance(0.05))
    draw.input("cache_indirection", value=np.zeros((batch, 1, total)), present=draw.chance(0.05))


@recipe("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(draw):
    batch, tokens, shared = _sizes(draw)
    heads, features = shared * draw.pick([1, 2, 3]), draw.pick([8, 16, 16, 32])
    dtype = draw.dtype("query")
    draw.dtype("T_CACHE", [dtype])
    draw.attribute("num_heads", [heads])
    draw.attribute("kv_num_heads", [shared])
    step = draw.pick(["prompt", "prompt", "next", "next", "next", "chunk"])
    past = 0 if step == "prompt" else draw.length(empty=False)
    if step == "next" and batch > 1:
        tokens = 1
    total, shares = past + tokens, step != "chunk" and draw.chance(0.15)
    room = total + draw.between(0, 3) if shares or step == "chunk" or draw.chance() else past
    lengths = draw.values([batch], np.int32, low=1 if step == "prompt" else tokens, high=total)
    if draw.chance(0.8):
        lengths[0] = total
    if step == "chunk":
        counts = draw.values([batch], np.int32, low=0, high=tokens)
        lengths = counts + draw.values([batch], np.int32, low=1, high=past)
        draw.input("query_seqlens", value=counts, present=True)
    slides = draw.attribute("sliding_window_cache", [0, 1, 1], present=draw.chance(0.4))
    if slides:  # The cache is full, because onnxruntime leaves anything in its unused rows.
        windows = range(1, max(int(lengths.min(initial=total)), 1) + 1)
        room, shares = draw.attribute("local_window_size", windows, present=True), False
    if not shares and draw.chance(0.4):
        draw.input("query", (batch, tokens, (heads + 2 * shared) * features))
    else:
        draw.input("query", (batch, tokens, heads * features))
        for name in ("key", "value"):
            draw.input(name, (batch, 0 if shares else tokens, shared * features), present=True)
    has_past = room > 0 or draw.chance()
    for name in ("past_key", "past_value"):
        draw.input(name, (batch, shared, room, features), present=has_past)
    draw.input("seqlens_k", value=(lengths - 1).reshape(draw.pick([(-1,), (-1,), (-1, 1)])))
    draw.input("total_sequence_length", value=np.full(draw.pick([(), (1,)]), total))
    if draw.attribute("do_rotary", [0, 1, 1] if features > 8 else [0], default=0):
        shape = total + tokens + 2, draw.pick([8, features // 2])
        for name in ("cos_cache", "sin_cache"):
            draw.input(name, shape, low=-1, high=1, present=True)
        draw.input("position_ids", (batch, tokens), low=0, high=total + 1, present=draw.chance(0.4))
    draw.attribute("rotary_interleaved", [0, 1])
    _bias(draw, "attention_bias", batch, heads, tokens, total)
    draw.input("head_sink", [heads], present=draw.chance(0.2))
    is_causal = draw.attribute("causal", [1] if step == "chunk" or slides else [0, 1, 1], default=1)
    if not slides:
        draw.attribute("local_window_size", [-1, 0, 1, 2, 5] if is_causal else [-1], present=None)
    draw.attribute("smooth_softmax", [-1, 0, 1], present=draw.chance(0.3))
    draw.attribute("softcap", [0.0, 1.5], present=draw.chance(0.3))
    draw.attribute("scale", [0.0, 0.25, 1.0], present=draw.chance())
    for name in ("qk_output", "kv_cache_bit_width"):
        draw.attribute(name, [0], present=draw.chance(0.1))
    is_normalised = draw.chance(0.04)
    for name in ("q_norm_weight", "k_norm_weight"):
        draw.input(name, [features], present=is_normalised)
    for name in ("q_norm_epsilon", "k_norm_epsilon", "qk_norm_epsilon"):
        draw.attribute(name, [1e-2], present=draw.chance(0.1))
    draw.outputs((4 if draw.chance(0.05) else 3) if draw.chance(0.9) else 1)
    for side in "kv":
        draw.attribute(f"{side}_quant_type", ["NONE", "PER_TENSOR"], present=draw.chance(0.05))
        draw.input(f"{side}_scale", value=[0.5], present=draw.chance(0.05))


def _rotated(draw, name):
    """Draws the input, and gives its batch, tokens and pairs of rotated features."""
    batch, tokens, heads = _sizes(draw)
    features = 2 * draw.length(empty=False)
    pairs = draw.pick([features // 2, draw.between(1, features // 2)])
    is_joined, is_partial = draw.chance(), 2 * pairs < features
    apart, joined = (batch, heads, tokens, features), (batch, tokens, heads * features)
    draw.input(name, joined if is_joined else apart)
    turned = draw.attribute("rotary_embedding_dim", [2 * pairs], present=is_partial or None)
    needs_heads = bool(turned) or (is_joined and not draw.schema.domain)
    draw.attribute("num_heads", [heads], present=needs_heads or None)
    draw.attribute("interleaved", [0, 1])
    return batch, tokens, pairs


@recipe("RotaryEmbedding")
def rotary_embedding(draw):
    batch, tokens, pairs = _rotated(draw, "X")
    rows = draw.length(empty=False) + tokens * draw.chance(0.8)
    positions = draw.input("position_ids", (batch, tokens), low=0, high=rows - 1)
    for name in ("cos_cache", "sin_cache"):
        draw.input(name, (batch, tokens, pairs) if positions is None else (rows, pairs))


@recipe("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding_of_microsoft(draw):
    batch, tokens, pairs = _rotated(draw, "input")
    rows = tokens + 3
    shape = draw.pick([(batch, tokens), (batch, tokens), (1,), (), (1, 1)])
    draw.input("position_ids", shape, low=0, high=rows - 1 if shape == (batch, tokens) else 3)
    features = draw.case.inputs["input"].shape[-1]
    if draw.case.inputs["input"].ndim == 3:
        features //= draw.case.attributes.get("num_heads") or features // (2 * pairs)
    width = draw.pick([pairs, pairs, features // 2])
    for name in ("cos_cache", "sin_cache"):
        draw.input(name, (rows, width))
    draw.attribute("is_packed_batching", [0, 0, 1], present=draw.chance(0.1))


@recipe("LinearAttention")
def linear_attention(draw):
    batch, tokens, heads = _sizes(draw)
    depth, width, group = draw.length(empty=False), draw.length(empty=False), draw.pick([1, 2])
    rule = draw.attribute("update_rule", ["linear", "gated", "delta", "gated_delta"])
    draw.attribute("kv_num_heads", [heads])
    # With this attribute the values, and not the queries, have several heads for each of the keys'.
    count = draw.attribute("v_num_heads", [heads * group], present=draw.chance(0.4)) or heads
    query_heads = draw.attribute("q_num_heads", [heads * group if count == heads else heads])
    draw.attribute("chunk_size", [1, 16], present=draw.chance(0.3))
    draw.input("query", (batch, tokens, query_heads * depth), low=-0.5, high=0.5)
    draw.input("key", (batch, tokens, heads * depth), low=-0.3, high=0.3)
    draw.input("value", (batch, tokens, count * width))
    draw.input("past_state", (batch, count, depth, width))
    gates = batch, tokens, count * draw.pick([1, depth])
    draw.input("decay", gates, low=-1, high=0, present="gated" in rule)
    rates = batch, tokens, draw.pick([1, count])
    draw.input("beta", rates, low=0, high=1, present="delta" in rule)


@recipe("CausalConvWithState")
def causal_convolution(draw):
    batch, length, channels = _sizes(draw)
    taps, dilation = draw.between(1, 4), draw.attribute("dilation", [1, 2, 3], default=1)
    draw.input(0, (batch, channels, length))
    draw.input(1, (channels, 1, taps))
    draw.input(2, [channels])
    draw.input(3, (batch, channels, (taps - 1) * dilation))
    draw.attribute("activation", ["none", "silu", "swish"])


def _ignores_its_past(case):
    return len(case.outputs) < 3 and "past_key" in case.inputs


def _sees_only_padding(case):
    mask = case.inputs.get("mask_index", case.inputs.get("key_padding_mask"))
    if mask is None or mask.ndim == 4 or case.attribute("mask_filter_value", -1e4) != -1e4:
        return False
    mask = mask[: len(case.arrays[0]), None] if mask.ndim == 1 else mask
    return (mask <= 0).all(-1).reshape(len(mask), -1, 1)


def _is_windowed_padding(case):
    if case.attribute("local_window_size", -1) < 0:
        return False
    lasts = case.inputs["seqlens_k"].reshape(-1, 1, 1)
    return np.arange(case.arrays[0].shape[1])[:, None] > lasts


def _is_padding(case):
    counts = case.inputs.get("query_seqlens")
    tokens = np.arange(case.inputs["query"].shape[1])
    return counts is not None and (tokens >= counts.reshape(-1, 1))[..., None]


known(
    "A past without present outputs",
    ["MultiHeadAttention", "GroupQueryAttention"],
    (VALUES, THEY_REFUSE),
    _ignores_its_past,
    "onnxruntime joins the past and the new keys only in those outputs",
    domain=MICROSOFT,
)
known(
    "The rows of padding in a chunk",
    ["GroupQueryAttention"],
    VALUES,
    _is_padding,
    "the schema leaves them unspecified",
    domain=MICROSOFT,
)
known(
    "A query that sees only padding",
    ["Attention", "QAttention", "MultiHeadAttention"],
    VALUES,
    _sees_only_padding,
    "adding -10,000 rounds every score to a multiple of 1/1024, which magnifies its last bit",
    domain=MICROSOFT,
    within=2e-3,
)
known(
    "The rows of padding in a prompt",
    ["GroupQueryAttention"],
    VALUES,
    _is_windowed_padding,
    "onnxruntime's two kernels put the window of such a row in different places",
    domain=MICROSOFT,
)
known(
    "The scores of hidden keys",
    ["Attention"],
    VALUES,
    lambda case: (
        case.opset < 25 and len(case.outputs) == 4 and case.attribute("qk_matmul_output_mode") == 2
    ),
    "ONNX's suite wants -inf where onnxruntime has the lowest finite number",
)
lacks(
    ["Attention"],
    r"inconsistent \w+_sequence_length .between attn_mask|requested shape:.*-1",
)
lacks(["Attention"], "length must be greater than 0")
# With a sliding window cache, onnxruntime takes no prompt that is padded on the right.
lacks(["GroupQueryAttention"], "is too small for sequence_length", domain=MICROSOFT)
lacks(["RotaryEmbedding"], "Updating cos_cache and sin_cache")
lacks(["CausalConvWithState", "LinearAttention"], "Invalid input shape|requested shape:.*-1")
lacks(
    ["Attention"],
    "4D mask in|with 4D data shall have is_uni|both past and attention_bias",
    domain=MICROSOFT,
)
lacks(["MultiHeadAttention"], "not implemented for CPU", domain=MICROSOFT)
lacks(
    ["GroupQueryAttention"],
    "batch_size must be 1 when|q_norm_weight|must be a multiple of",
    domain=MICROSOFT,
)
