"""Quantisation, and the operators on quantised values, of ONNX and of com.microsoft."""

import numpy as np
from onnx import helper

from mortise.ops.gguf import _FORMATS as FORMATS
from tests.sweep import THEY_REFUSE, VALUES, WE_REFUSE, known, lacks, recipe
from tests.sweep.drawing import is_float

MICROSOFT = "com.microsoft"
_STRICT = "QLinearAdd", "QLinearMul", "QLinearAveragePool", "QLinearReduceMean"
"""onnxruntime wants all their zero points, and wants those and the scales to be scalars."""


def _codes(draw, name, shape, *, most=1 << 15, **settings):
    """Over the type's whole range, unless that reaches beyond `most`."""
    if is_float(draw.dtype(name)):
        return draw.input(name, shape, **settings)
    return draw.input(name, shape, low=-most, high=most, **settings)


def _weights(draw, name, shape):
    """They are small where onnxruntime's sums of pairs would saturate on a CPU without VNNI."""
    if draw.dtype(0) == np.int8 and draw.chance(0.8):  # It has few kernels for int8 by uint8.
        draw.dtype(name, [np.int8])
    may_saturate = np.int8 in (draw.dtype(0), draw.dtype(name))
    return _codes(draw, name, shape, most=63 if may_saturate else 255)


def _scale(draw, name, shape=None, *, about=0.02, **settings):
    """In a third of the cases all scales are powers of two, which make ties."""
    if draw.op_type in ("QLinearMatMul", "MatMulIntegerToFloat") and draw.chance(0.8):
        draw.dtype(name, [np.float32])
    shape = _single(draw) if shape is None else shape
    value = draw.values(shape, np.float32, low=about / 2, high=about * 2)
    if _has_ties(draw):
        value = 2 ** np.round(np.log2(value))
    return draw.input(name, value=value, **settings)


def _has_ties(draw):
    return vars(draw).setdefault("has_ties", draw.chance(1 / 3))


def _single(draw):
    return () if draw.op_type in _STRICT else draw.pick([(), (), (1,)])


def _parameters(draw, scale, zero, shape=None, *, about=0.02, present=None):
    shape = _single(draw) if shape is None else shape
    is_given = draw.op_type in _STRICT or draw.chance(0.85)
    _scale(draw, scale, shape, about=about, present=present)
    _codes(draw, zero, shape, present=is_given if present is None else present)


def _granularity(draw, shape):
    """The shape of the scales: one, one for each place along an axis, or one for each block."""
    draw.attribute("block_size")
    if not shape or "axis" not in draw.schema.attributes or draw.chance(0.3):
        draw.attribute("axis", [0, 1], present=draw.chance(0.3))
        return _single(draw)
    axis = draw.attribute("axis", range(-len(shape), len(shape)), present=True) % len(shape)
    if block := draw.attribute("block_size", [1, 2, 3, 16], present=draw.chance()):
        return *shape[:axis], -(-shape[axis] // block), *shape[axis + 1 :]
    return (shape[axis],)


@recipe("QuantizeLinear")
@recipe("QuantizeLinear", domain=MICROSOFT)
def quantise(draw):
    shape = draw.shape()
    scales = _granularity(draw, shape)
    draw.dtype("y_scale", [draw.dtype("x")])
    draw.input("x", shape, edges=True)
    if draw.chance(0.3):  # Powers of two make ties.
        draw.input(
            "y_scale",
            value=2.0
            ** draw.values(scales, np.int32, low=-2 * is_float(draw.dtype("y_scale")), high=1),
        )
    else:
        draw.input("y_scale", scales, low=0.01 if is_float(draw.dtype("y_scale")) else 1, high=2)
    dtype = draw.dtype("y")
    if is_float(dtype):
        zero = draw.input("y_zero_point", value=np.zeros(scales))
    else:
        zero = _codes(draw, "y_zero_point", scales)
    code = helper.np_dtype_to_tensor_dtype(dtype)
    draw.attribute("output_dtype", [code], present=draw.chance(0.8 if zero is None else 0.2))
    draw.attribute("precision", [0, 1, 10], present=draw.chance(0.15))


@recipe("DequantizeLinear")
@recipe("DequantizeLinear", domain=MICROSOFT)
def dequantise(draw):
    shape = draw.shape()
    scales = _granularity(draw, shape)
    x = _codes(draw, "x", shape, most=1 << 31, edges=True)
    _scale(draw, "x_scale", scales, about=0.5)
    if is_float(x.dtype) or x.dtype == np.int32:
        draw.input("x_zero_point", value=np.zeros(scales))
    else:
        _codes(draw, "x_zero_point", scales)
    draw.attribute("output_dtype", [0, 1, 10], present=draw.chance(0.3))


@recipe("DynamicQuantizeLinear")
def quantise_by_range(draw):
    low, high = draw.pick([(-3, 3), (-3, 3), (0.5, 2), (-2, -0.5), (0, 0), (-1e-30, 1e-30)])
    draw.input("x", draw.shape(), low=low, high=high, edges=draw.chance(0.3))


def _matrices(draw):
    """The shapes of both factors, and of the scales that each may have."""
    batch, (rows, depth, columns) = draw.shape(0, 2), draw.shape(3, 3)
    a = (depth,) if draw.chance(0.1) else (*draw.broadcastable(batch), rows, depth)
    b = (depth,) if draw.chance(0.1) else (*draw.broadcastable(batch), depth, columns)
    by_row = [_single(draw)] * 6 + [(rows,), (*a[:-1], 1)] * (len(a) > 1)
    by_column = [_single(draw)] * 2 + [(columns,), (*b[:-2], 1, columns)] * (len(b) > 1)
    return a, b, draw.pick(by_row), draw.pick(by_column)


@recipe("MatMulInteger")
def integer_product(draw):
    a, b, by_row, by_column = _matrices(draw)
    _codes(draw, "A", a)
    _weights(draw, "B", b)
    _codes(draw, "a_zero_point", by_row)
    _codes(draw, "b_zero_point", by_column)


@recipe("QLinearMatMul")
def quantised_product(draw):
    a, b, by_row, by_column = _matrices(draw)
    draw.dtype("y", [draw.dtype("a")] if draw.chance(0.9) else None)
    _codes(draw, "a", a)
    _weights(draw, "b", b)
    _parameters(draw, "a_scale", "a_zero_point", by_row)
    _parameters(draw, "b_scale", "b_zero_point", by_column)
    _parameters(draw, "y_scale", "y_zero_point", about=0.1)


@recipe("MatMulIntegerToFloat", "DynamicQuantizeMatMul", domain=MICROSOFT)
def product_to_float(draw):
    a, b, by_row, by_column = _matrices(draw)
    _codes(draw, "A", a)
    _weights(draw, "B", b)
    if draw.op_type == "MatMulIntegerToFloat":
        _scale(draw, "a_scale", draw.pick([by_row, by_row, b[1:][-1:], (*a[:-1], 1)]))
        _codes(draw, "a_zero_point", by_row if draw.chance(0.3) else _single(draw))
    _scale(draw, "b_scale", by_column)
    _codes(draw, "b_zero_point", by_column if draw.chance(0.7) else _single(draw))
    draw.input("bias", b[-1:] if len(b) > 1 else [1])


@recipe("QGemm", domain=MICROSOFT)
def quantised_gemm(draw):
    rows, depth, columns = draw.shape(3, 3)
    dtype = draw.dtype("A")
    draw.dtype("TYZ", [dtype])
    _codes(draw, "A", (depth, rows) if draw.attribute("transA", [0, 1]) else (rows, depth))
    _weights(draw, "B", (columns, depth) if draw.attribute("transB", [0, 1]) else (depth, columns))
    _parameters(draw, "a_scale", "a_zero_point")
    _parameters(draw, "b_scale", "b_zero_point", draw.pick([None, (columns,)]))
    _codes(draw, "C", draw.broadcastable((rows, columns)), most=5000)
    _parameters(draw, "y_scale", "y_zero_point", about=0.1, present=draw.chance())


def _windows(draw, rank, *, dilates):
    """Draws the attributes, and gives the lengths of an input and of a kernel that fits it."""
    kernel = [draw.between(1, 3) for _ in range(rank)]
    steps = [draw.between(1, 2) for _ in range(rank)]
    dilations = draw.attribute("dilations", [steps] * dilates) or [1] * rank
    draw.attribute("strides", [[draw.between(1, 3) for _ in range(rank)]])
    draw.attribute("kernel_shape", [kernel])
    padding = draw.attribute("auto_pad", ["NOTSET"] * 3 + ["VALID", "SAME_UPPER", "SAME_LOWER"])
    if padding == "NOTSET":
        draw.attribute("pads", [[draw.between(0, n - 1) for n in kernel * 2]])
    return [
        (n - 1) * d + draw.between(1, 5) for n, d in zip(kernel, dilations, strict=True)
    ], kernel


@recipe("ConvInteger", "QLinearConv")
def quantised_convolution(draw):
    lengths, kernel = _windows(draw, draw.pick([1, 2, 2, 3]), dilates=True)
    groups = draw.attribute("group", [1, 1, 2, 3])
    depth, filters = draw.length(empty=False), groups * draw.length(empty=False)
    _codes(draw, "x", (draw.pick([1, draw.length()]), groups * depth, *lengths))
    _weights(draw, "w", (filters, depth, *kernel))
    by_filter = draw.pick([(), (1,), (filters,)])
    _codes(draw, "x_zero_point", _single(draw))
    zero = _codes(draw, "w_zero_point", by_filter if draw.chance(0.7) else ())
    if zero is not None and draw.chance(0.8):
        zero[...] = zero.flat[0]
    if draw.op_type == "QLinearConv":
        draw.dtype("y", [draw.dtype("x")])
        _scale(draw, "x_scale")
        _scale(draw, "w_scale", by_filter)
        _parameters(draw, "y_scale", "y_zero_point", about=0.2)
        _codes(draw, "B", [filters], most=5000)


def _quantised(draw, first, shape):
    """An input, and the scale and zero point that follow it."""
    _codes(draw, first, shape)
    _parameters(draw, first + 1, first + 2)


@recipe("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def binary(draw):
    shape = draw.shape()
    _quantised(draw, 0, draw.broadcastable(shape))
    _quantised(draw, 3, draw.broadcastable(shape))
    _parameters(draw, 6, 7, about=0.05)


@recipe("QLinearSigmoid", "QLinearLeakyRelu", domain=MICROSOFT)
def activation(draw):
    _quantised(draw, 0, draw.shape())
    _parameters(draw, 3, 4)


@recipe("QLinearSoftmax", domain=MICROSOFT)
def softmax(draw):
    shape = draw.shape(1)
    _quantised(draw, 0, shape)
    draw.axis(len(shape))
    draw.attribute("opset", [1, 11, 13, 21])
    if draw.chance(0.7):  # As onnxruntime's quantiser writes them.
        draw.input(3, value=1 / 256)
        draw.input(4, value=np.iinfo(draw.dtype(0)).min)
    else:
        _parameters(draw, 3, 4, about=0.01)


@recipe("QLinearReduceMean", domain=MICROSOFT)
def mean(draw):
    shape = draw.shape(1)
    _quantised(draw, 0, shape)
    _parameters(draw, 3, 4)
    draw.attribute("axes", [draw.axes(len(shape), 1)])
    draw.attribute("keepdims", [0, 1])


@recipe("QLinearAveragePool", "QLinearGlobalAveragePool", domain=MICROSOFT)
def pool(draw):
    lengths, _ = _windows(draw, draw.between(1, 3), dilates=False)
    batch, channels = draw.length(), draw.length(empty=False)
    is_last = draw.attribute("channels_last", [0, 1])
    _quantised(draw, 0, (batch, *lengths, channels) if is_last else (batch, channels, *lengths))
    _parameters(draw, 3, 4)


@recipe("QLinearWhere", domain=MICROSOFT)
def choose(draw):
    shape = draw.shape()
    draw.input(0, draw.broadcastable(shape))
    _quantised(draw, 1, draw.broadcastable(shape))
    _quantised(draw, 4, draw.broadcastable(shape))
    _parameters(draw, 7, 8)


@recipe("QLinearConcat", domain=MICROSOFT)
def concatenation(draw):
    shape = list(draw.shape(1))
    axis, dtype = draw.attribute("axis", range(-len(shape), len(shape))), draw.dtype("T8")
    _parameters(draw, 0, 1)
    inputs = draw.case.inputs
    for number in range(draw.between(1, 3)):
        shape[axis] = draw.length()
        scale = draw.values((), np.float32, low=0.01, high=0.04)
        parameters = scale, draw.values((), dtype, low=-128, high=255)
        if draw.chance(0.3):
            parameters = inputs["Y_scale"], inputs["Y_zero_point"]
        # The list holds several types, so its members cannot be drawn by its name.
        for place, x in enumerate((draw.values(shape, dtype, low=-128, high=255), *parameters)):
            inputs[f"inputs.{3 * number + place}".removesuffix(".0")] = x


@recipe("MatMulNBits", domain=MICROSOFT)
def weight_only_product(draw):
    bits = draw.attribute("bits", [2, 4, 4, 8], default=4)
    block = draw.attribute("block_size", [16, 32, 64, 128, 256])
    depth = draw.attribute("K", [block, 2 * block, 3 * block, block + 8, draw.between(1, 70)])
    columns, blocks = draw.attribute("N", [draw.length(empty=False)]), -(-depth // block)
    dtype = draw.dtype("A")
    draw.input("A", (*draw.shape(0, 2), depth), low=-1, high=1)
    _codes(draw, "B", (columns, blocks, block * bits // 8))

    def either(*shape):
        return draw.pick([shape, (shape[0] * shape[1],)])

    _scale(draw, "scales", either(columns, blocks), about=0.1 / 2**bits)
    if draw.dtype("zero_points", [draw.pick([dtype, np.uint8, np.uint8])]) == np.uint8:
        _codes(draw, "zero_points", either(columns, -(-blocks * bits // 8)))
    else:
        draw.input("zero_points", either(columns, blocks), low=0, high=2**bits - 1)
    draw.input("g_idx", [depth], low=0, high=blocks - 1, present=draw.chance(0.1))
    if draw.input("bias", [columns]) is not None:
        draw.case.constants.add("bias")
    draw.attribute("accuracy_level", range(5), present=draw.chance())
    draw.attribute("weight_prepacked", [0], present=draw.chance(0.1))


@recipe("GatherBlockQuantized", domain=MICROSOFT)
def gather_blocks(draw):
    dtype = draw.dtype("data")
    is_packed, block = (
        dtype == np.uint8,
        draw.attribute("block_size", [16, 32, 64, *[0] * is_float(dtype)]),
    )
    bits = draw.attribute("bits", [2, 4, 8] if is_packed else [4])
    per_byte, shape = 8 // bits if is_packed else 1, list(draw.shape(2, 3, empty=False))
    rank = len(shape)
    axes = range(-rank, rank)
    axis = draw.attribute("gather_axis", [0] if is_packed else axes)
    along = draw.attribute("quantize_axis", [-1, rank - 1] if is_packed else axes, present=True)
    shape[along] = draw.pick([16, 32, 40, 128, 4])
    grid = list(shape)
    grid[along] = -(-shape[along] // (block or shape[along]))
    _codes(draw, "data", (*shape[:-1], shape[-1] // per_byte))
    draw.input("indices", draw.shape(0, 2), low=-shape[axis], high=shape[axis] - 1)
    _scale(draw, "scales", grid)
    if not is_float(dtype):
        _codes(draw, "zero_points", (*grid[:-1], -(-grid[-1] // per_byte)))
        draw.case.static = True  # onnxruntime cannot infer packed zero points of unknown shapes.


@recipe("DequantizePacked")
def dequantise_packed(draw):
    name, (elements, nbytes, *_) = draw.pick(sorted(FORMATS.items()))
    shape = draw.between(1, 2), elements * draw.between(1, 2)
    draw.attribute("format", [f"gguf:{name}"])
    draw.attribute("shape", [list(shape)])
    draw.attribute("output_dtype", [1], present=draw.chance())
    draw.input(0, [shape[0] * shape[1] // elements * nbytes], low=0, high=63)


def _scales_the_bias(case):
    """Whether onnxruntime applies one of the scales after its product, which holds the bias."""
    scales = [x for name, x in case.inputs.items() if "scale" in name and x.shape not in ((), (1,))]
    by_column = {(*case.inputs["B"].shape[:-2], 1, case.inputs["B"].shape[-1])}
    by_column |= {case.inputs["B"].shape[-1:]} if case.inputs["B"].ndim == 2 else set()
    return "bias" in case.inputs and (
        len(scales) > 1 or any(x.shape not in by_column for x in scales)
    )


def _enlarges_the_result(case):
    scale = case.inputs.get("a_scale")
    return scale is not None and scale.ndim == 1 and case.inputs["B"].shape[1:][-1:] in ((), (1,))


def _is_spoiled_parameter(case):
    return any(word in case.spoiled for word in ("scale", "zero_point", "inputs."))


_LAYERS = (
    *_STRICT,
    *("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", "QLinearWhere", "QLinearConcat"),
    "QLinearGlobalAveragePool",
)
_PRODUCTS = "QGemm", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"

known(
    "An empty sum of bytes",
    _PRODUCTS,
    VALUES,
    lambda case: case.inputs["A"].size == 0,
    "onnxruntime leaves the result unwritten",
    domain=MICROSOFT,
)
known(
    "Too many scales or zero points",
    [*_LAYERS, "MatMulIntegerToFloat"],
    WE_REFUSE,
    lambda case: _is_spoiled_parameter(case) or _enlarges_the_result(case),
    "onnxruntime reads the first and ignores the rest",
    domain=MICROSOFT,
)
known(
    "One scale or zero point of any rank",
    [
        *(
            f"{MICROSOFT}.{name}"
            for name in (*_LAYERS, *_PRODUCTS, "QuantizeLinear", "DequantizeLinear")
        ),
        *(
            "QuantizeLinear",
            "DequantizeLinear",
            "MatMulInteger",
            "QLinearMatMul",
            "ConvInteger",
            "QLinearConv",
        ),
    ],
    THEY_REFUSE,
    lambda case: _is_spoiled_parameter(case) and case.inputs[case.spoiled].size == 1,
    "one number has only one meaning",
)
known(
    "The bias beside several scales",
    ["MatMulIntegerToFloat", "DynamicQuantizeMatMul"],
    VALUES,
    _scales_the_bias,
    "onnxruntime multiplies the bias by those scales",
    domain=MICROSOFT,
)
known(
    "Scales for each row of a product with a vector",
    ["MatMulIntegerToFloat"],
    (VALUES, THEY_REFUSE),
    lambda case: case.inputs["B"].ndim == 1 and case.inputs["a_scale"].ndim > 1,
    "onnxruntime broadcasts them against a result that has no columns",
    domain=MICROSOFT,
)
known(
    "Weights of the right size in another shape",
    ["MatMulNBits"],
    THEY_REFUSE,
    lambda case: case.spoiled in ("B", "scales", "zero_points", "bias", "g_idx"),
    "exporters differ in which axes they flatten",
    domain=MICROSOFT,
)
known(
    "MatMulNBits with g_idx",
    ["MatMulNBits"],
    VALUES,
    lambda case: "g_idx" in case.inputs,
    "onnxruntime's result is wrong even where g_idx names the ordinary blocks",
    domain=MICROSOFT,
)
known(
    "The range of data that is not finite",
    ["DynamicQuantizeLinear"],
    VALUES,
    lambda case: not np.isfinite(case.inputs["x"]).all(),
    "the scale is not finite, so the quantised values mean nothing",
)
known(
    "an attribute that is an empty list",
    ["ConvInteger", "QLinearConv", f"{MICROSOFT}.QLinearAveragePool"],
    THEY_REFUSE,
    lambda case: [] in case.attributes.values(),
    "only onnxruntime's shape inference refuses it",
)
lacks(["MatMulInteger", "QLinearMatMul"], r"IsScalarOr1ElementVector\(a_")
lacks(["QLinearMatMul", "MatMulInteger"], "IsBQuantParamSupported")
lacks(_PRODUCTS, "IsBQuantParamSupported|Per-Channel is not supported", domain=MICROSOFT)
lacks(["MatMulNBits"], "does not support 8-bit weights with float", domain=MICROSOFT)
lacks(["ConvInteger", "QLinearConv"], "Dilation not supported|Non per-tensor quantization")
lacks(["QuantizeLinear", "DequantizeLinear"], "not currently registered|must be 0 for per-tensor")
lacks(_STRICT, "Scale and Zero-point must be a scalar", domain=MICROSOFT)
