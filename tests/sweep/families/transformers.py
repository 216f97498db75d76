"""The activations, norms and products of com.microsoft."""

from tests.sweep import VALUES, WE_REFUSE, known, recipe

MICROSOFT = "com.microsoft"


@recipe("Gelu", "QuickGelu", domain=MICROSOFT)
def activation(draw):
    draw.input(0, draw.shape(), edges=True)


@recipe("BiasGelu", "FastGelu", "BiasSplitGelu", domain=MICROSOFT)
def biased_activation(draw):
    shape = draw.shape(3, 3) if draw.op_type == "BiasSplitGelu" else draw.shape(1)
    draw.input(0, shape, edges=True)
    draw.input(1, shape[-1:])


@recipe("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_norm(draw):
    shape = *draw.shape(1, 2), draw.length(empty=False)
    draw.input("input", shape)
    draw.input("skip", draw.pick([shape, shape, shape[-2:], (1, *shape[-2:])[-len(shape) :]]))
    for name in ("gamma", "beta", "bias"):
        draw.input(name, shape[-1:])


@recipe("EmbedLayerNormalization", domain=MICROSOFT)
def embedding_norm(draw):
    (batch, tokens), width = draw.shape(2, 2), draw.length(empty=False)
    has_segments = draw.chance()
    draw.input("input_ids", (batch, tokens), low=0, high=6)
    draw.input("segment_ids", (batch, tokens), low=0, high=1, present=has_segments)
    draw.input("word_embedding", (7, width))
    draw.input("position_embedding", (tokens + 2, width))
    draw.input("segment_embedding", (2, width), present=has_segments)
    draw.input("gamma", [width])
    draw.input("beta", [width])
    draw.input("mask", (batch, tokens), low=0, high=draw.pick([1, 2]))
    draw.input("position_ids", (draw.pick([1, batch]), tokens), low=0, high=tokens + 1)
    draw.attribute("mask_index_type", [0, 1])
    draw.outputs(draw.pick([2, 3, [True, False, True]]))
    draw.case.constants |= {name for name in draw.case.inputs if "ids" not in name} - {"mask"}


@recipe("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_product(draw):
    batch, (rows, depth, columns) = draw.shape(0, 2), draw.shape(3, 3)
    moved = {x: batch and draw.attribute(f"transBatch{x}", [0, 0, 1]) for x in "AB"}
    for name, matrix in (("A", (rows, depth)), ("B", (depth, columns))):
        draw.attribute(f"transBatch{name}")
        first, last = matrix[:: -1 if draw.attribute(f"trans{name}", [0, 1]) else 1]
        if any(moved.values()):
            draw.input(name, (first, *batch, last) if moved[name] else (*batch, first, last))
        else:
            is_vector = draw.chance(0.15)
            draw.input(name, [depth] if is_vector else (*draw.broadcastable(batch), first, last))


@recipe("GemmFastGelu", domain=MICROSOFT)
def product_with_gelu(draw):
    shape, columns = draw.shape(2, 3), draw.length()
    draw.input("X", shape)
    draw.input("W", (shape[-1], columns))
    draw.input("bias", [columns])


known(
    "FastGelu of float64",
    ["FastGelu"],
    VALUES,
    lambda case: case.inputs["X"].dtype == float,
    "onnxruntime's function body has constants of seven digits",
    domain=MICROSOFT,
    within=1e-5,
)
known(
    "A transposed matrix times a vector",
    ["FusedMatMul", "TransposeMatMul"],
    VALUES,
    lambda case: case.attribute("transA") and case.inputs["B"].ndim == 1,
    "onnxruntime's result is not that product",
    domain=MICROSOFT,
)
known(
    "Invalid nodes that onnxruntime runs",
    ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"],
    WE_REFUSE,
    lambda case: case.arrays[1].shape[:-2] not in ((), (1,), case.arrays[0].shape[:-2]),
    "it repeats or cuts a skip whose batch does not fit",
    domain=MICROSOFT,
)
