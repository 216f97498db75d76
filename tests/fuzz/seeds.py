"""The valid models that mutants are made from."""

import numpy as np

from tests.harness import Case, node_case, seeded, text_model
from tests.harness.classical import ml_case, numbered_ensemble, svm_attributes

VECTOR, MATRIX, CUBE, IMAGE = seeded(5), seeded(3, 5), seeded(2, 3, 4), seeded(1, 4, 5, 6)
CHANNELS, ONE, HALF = seeded(4), np.float32(1), np.float32(0.5)
INTEGERS, FLAGS = seeded(3, 5, dtype=np.int32), seeded(3, 5, dtype=bool)
BYTES, ZERO = seeded(3, 5, dtype=np.uint8), np.uint8(3)
HEADS, BOXES = seeded(1, 2, 3, 4), np.float32([[0, 0, 3, 3], [1, 1, 4, 4]])
WINDOW = {"kernel_shape": [2, 3], "strides": [2, 1], "pads": [1, 0, 0, 1]}

_UNARY = """Abs Neg Floor Ceil Round Sign Exp Log Sqrt Reciprocal Tanh Erf Sin Atanh Relu LeakyRelu
    Elu Selu Celu ThresholdedRelu Shrink Sigmoid HardSigmoid HardSwish Softplus Softsign Mish Gelu
    IsNaN IsInf Identity Shape Size Flatten Softmax LogSoftmax Hardmax LpNormalization EyeLike Trilu
    ArgMax ArgMin NonZero Dropout"""
_BINARY = "Add Sub Mul Div Pow Equal Less GreaterOrEqual Max Min Sum Mean PRelu"
_REDUCTIONS = "Sum Prod Max Min Mean L1 L2 SumSquare LogSum LogSumExp"


def _elementwise():
    yield from (node_case(name, MATRIX) for name in _UNARY.split())
    yield from (node_case(name, MATRIX, VECTOR) for name in _BINARY.split())
    yield from (node_case(name, INTEGERS, INTEGERS[0] | 1) for name in ("Mod", "Div", "BitwiseXor"))
    yield node_case("BitShift", BYTES, BYTES[0] % 4, direction="LEFT")
    yield node_case("And", FLAGS, FLAGS[0])
    yield node_case("Where", FLAGS, MATRIX, VECTOR)
    yield node_case("Clip", MATRIX, -ONE, HALF)
    yield node_case("Clip", MATRIX, min=-1.0, max=0.5, opset=10)
    yield node_case("Cast", abs(MATRIX), to=6)
    yield node_case("CastLike", INTEGERS, ONE)


def _shapes():
    yield node_case("Reshape", CUBE, [0, -1, 2])
    yield node_case("Squeeze", IMAGE, [0])
    yield node_case("Unsqueeze", MATRIX, [0, -1])
    yield node_case("Unsqueeze", MATRIX, axes=[1], opset=11)
    yield node_case("Transpose", CUBE, perm=[2, 0, 1])
    yield node_case("Expand", VECTOR, [2, 1])
    yield node_case("Tile", MATRIX, [2, 1])
    yield node_case("Concat", MATRIX, MATRIX[:1], axis=0)
    yield node_case("Split", MATRIX, [2, 3], axis=1, outputs=2)
    yield node_case("Split", MATRIX, num_outputs=2, axis=1, outputs=2)
    yield node_case("Slice", CUBE, [1, -1], [3, 0], [1, 2], [1, -2])
    yield node_case("Slice", CUBE, starts=[1], ends=[3], axes=[2], opset=9)
    yield node_case("Pad", MATRIX, [1, 0, 0, 2], ONE)
    yield node_case("Pad", MATRIX, [1, 2], None, [1], mode="reflect")
    yield node_case("CenterCropPad", MATRIX, [4, 2])
    yield node_case("DepthToSpace", IMAGE, blocksize=2)
    yield node_case("SpaceToDepth", IMAGE[:, :, :4], blocksize=2)
    yield node_case("Trilu", MATRIX, 1, upper=0)
    yield node_case("ConstantOfShape", [2, 3])
    yield node_case("Range", 1, 9, 2)
    yield node_case("Range", HALF, 3 * ONE, HALF)
    yield node_case("OneHot", [0, -1, 2], 3, VECTOR[:2])
    yield node_case("ReverseSequence", CUBE, [2, 1, 2])


def _indexing():
    yield node_case("Gather", CUBE, [[0, -1]], axis=1)
    yield node_case("GatherElements", MATRIX, [[0, -1], [2, 1]])
    yield node_case("GatherND", CUBE, [[1], [-1]], batch_dims=1)
    yield node_case("ScatterElements", MATRIX, [[0, -1]], MATRIX[:1, :2], reduction="add")
    yield node_case("ScatterND", MATRIX, [[2], [0]], MATRIX[:2])
    yield node_case("TensorScatter", CUBE, CUBE[:, :1], [0, 2], opset=24)
    yield node_case("TopK", MATRIX, [2], outputs=2)
    yield node_case("Compress", MATRIX, [True, False, True], axis=0)
    yield node_case("Unique", MATRIX.round(), outputs=4)
    yield node_case("CumSum", MATRIX, 1, reverse=1)
    yield node_case("NonMaxSuppression", BOXES[None], seeded(1, 2, 2), [2], [HALF / 2], [-ONE])


def _sums():
    yield from (node_case(f"Reduce{name}", abs(CUBE), [1]) for name in _REDUCTIONS.split())
    yield node_case("ReduceMean", CUBE, axes=[0, -1], keepdims=0, opset=13)
    yield node_case("Softmax", CUBE, axis=1, opset=11)
    yield node_case("LayerNormalization", CUBE, CHANNELS, CHANNELS)
    yield node_case("RMSNormalization", CUBE, CHANNELS, opset=23)
    yield node_case("InstanceNormalization", IMAGE, CHANNELS, CHANNELS)
    yield node_case("GroupNormalization", IMAGE, CHANNELS, CHANNELS, num_groups=2)
    yield node_case("BatchNormalization", IMAGE, CHANNELS, CHANNELS, CHANNELS, abs(CHANNELS))
    yield node_case("MeanVarianceNormalization", IMAGE)
    yield node_case("LRN", IMAGE, size=3)
    yield node_case("MatMul", CUBE, seeded(4, 5))
    yield node_case("Gemm", MATRIX, MATRIX, VECTOR[:3], transB=1, alpha=0.5)
    yield node_case("Einsum", CUBE, MATRIX, equation="bij,ik->bjk")
    yield node_case("Det", CUBE[..., :3])
    yield node_case("Attention", HEADS, HEADS, HEADS, MATRIX[:, :3], opset=23)
    yield node_case("RotaryEmbedding", HEADS, *[seeded(5, 2)] * 2, [[0, 4, 2]], opset=23)
    yield node_case("NegativeLogLikelihoodLoss", MATRIX, [0, 4, 2])
    yield node_case("SoftmaxCrossEntropyLoss", MATRIX, [0, 4, 2], VECTOR)


def _images():
    yield node_case("Conv", IMAGE, seeded(2, 4, 2, 3), VECTOR[:2], constants=[1], **WINDOW)
    yield node_case("Conv", IMAGE, seeded(4, 1, 3, 3), group=4, auto_pad="SAME_UPPER")
    yield node_case("Conv", CUBE, seeded(2, 3, 2), dilations=[2])
    yield node_case("ConvTranspose", IMAGE, seeded(4, 2, 2, 3), output_padding=[1, 0], **WINDOW)
    yield node_case("MaxPool", IMAGE, outputs=2, **WINDOW)
    yield node_case("AveragePool", IMAGE, ceil_mode=1, **WINDOW)
    yield node_case("LpPool", IMAGE, **WINDOW)
    yield from (node_case(name, IMAGE) for name in ("GlobalAveragePool", "GlobalMaxPool"))
    yield node_case("MaxUnpool", CUBE[:1, :1, :2], [[[1, 2]]], kernel_shape=[2], strides=[2])
    yield node_case("Resize", IMAGE, None, np.float32([1, 1, 2, 0.5]), mode="linear")
    yield node_case("Resize", IMAGE, None, None, [1, 4, 7, 3])
    yield node_case("Upsample", IMAGE, np.float32([1, 1, 2, 2]), opset=9)
    yield node_case("Col2Im", seeded(1, 4, 4), [3, 3], [2, 2])
    yield node_case("GridSample", IMAGE, seeded(1, 2, 3, 2))
    yield node_case("AffineGrid", seeded(1, 2, 3), [1, 1, 3, 4])
    yield node_case("RoiAlign", IMAGE, BOXES, [0, 0], output_height=2, output_width=2)
    yield node_case(
        "MaxRoiPool", IMAGE, np.float32([[0, 0, 0, 3, 3]]), pooled_shape=[2, 2], opset=21
    )
    yield node_case("DeformConv", IMAGE, seeded(1, 4, 2, 2), seeded(1, 8, 4, 5))


def _signals():
    for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        weights = seeded(1, 2 * gates, 4), seeded(1, 2 * gates, 2), seeded(1, 4 * gates)
        lengths, first = np.int32([2, 1, 2]), seeded(1, 3, 2)
        yield node_case(name, CUBE, *weights, lengths, first, hidden_size=2, outputs=2)
    yield node_case("DFT", seeded(1, 6, 2), 5, 1)
    yield node_case("STFT", seeded(1, 12, 1), 2, CHANNELS)
    yield node_case("HannWindow", 6)
    yield node_case("MelWeightMatrix", 3, 16, 8000, 20 * ONE, 3000 * ONE)


def _quantised():
    image, filters = seeded(1, 2, 4, 4, dtype=np.uint8), seeded(3, 2, 2, 2, dtype=np.uint8)
    step = np.float32(0.37)
    yield node_case("QuantizeLinear", MATRIX, abs(VECTOR), BYTES[0])
    yield node_case("DequantizeLinear", BYTES, step, ZERO)
    yield node_case("DynamicQuantizeLinear", MATRIX, outputs=3)
    yield node_case("MatMulInteger", BYTES, BYTES.T.copy(), ZERO, ZERO)
    yield node_case("ConvInteger", image, filters, ZERO)
    yield node_case("QLinearMatMul", BYTES, step, ZERO, BYTES.T.copy(), step, ZERO, ONE, ZERO)
    yield node_case("QLinearConv", image, step, ZERO, filters, step, ZERO, ONE, ZERO)


def _classical():
    trees = numbered_ensemble(np.random.default_rng(0), np.float32, 2, 4, 5, 2)
    yield ml_case("TreeEnsemble", MATRIX, version=5, **trees)
    yield ml_case("SVMRegressor", MATRIX, **svm_attributes(5, [2]))
    yield ml_case("SVMClassifier", MATRIX, **svm_attributes(5, [1, 2, 1], probabilities=True))
    yield ml_case("OneHotEncoder", np.int64([[1], [4]]), cats_int64s=[4, 2])
    yield ml_case("LabelEncoder", [1, 4], version=2, keys_int64s=[4, 2], values_floats=[1.0, 2])
    yield ml_case("FeatureVectorizer", MATRIX, MATRIX, inputdimensions=[4, 6])


def _dynamically_quantised():
    w, r, projection = (
        seeded(*shape, dtype=np.int8) // 4 for shape in ((1, 4, 8), (1, 2, 8), (5, 6))
    )
    step, domain = np.float32([0.01]), {"domain": "com.microsoft"}
    optional = [None] * 5 + [step, np.int8([0])] * 2
    yield node_case("DynamicQuantizeLSTM", CUBE[:, :1], w, r, *optional, hidden_size=2, **domain)
    yield node_case(
        "QAttention", BYTES[None], projection, seeded(6), step, step, num_heads=2, **domain
    )


_GRAPHS = (
    """{ s = Shape(x) n = Gather(s, zero) l = Unsqueeze(n, first) t = Concat<axis = 0>(rest, l)
         r = Reshape(x, t) y = MatMul(r, x) }""",
    """{ m = ReduceMean(x, rest) d = Sub(x, m) q = Mul(d, d) v = ReduceMean(q, rest)
         r = Sqrt(v) y = Div(d, r) }""",
    "{ t = Transpose(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x) }",
    "{ r = Relu(x) n = NonZero(r) t = Transpose(n) y = GatherND(x, t) }",
    """{ m = ReduceMax<keepdims = 0>(x) c = Cast<to = 9>(m) y = If(c) <
         then_branch = a () => (float[?, ?] u) { u = Neg(x) },
         else_branch = b () => (float[?, ?] v) { v = Add(x, x) }> }""",
    """{ y, z = Scan(x, x) <num_scan_inputs = 1, body =
         b (float[?, ?] s, float[?] e) => (float[?, ?] t, float[?] o) { t = Add(s, e) o = Neg(e) }>
       }""",
    "{ s = SplitToSequence(x) t = SequenceErase(s, zero) y = ConcatFromSequence<axis = 1>(t) }",
)


def _graphs():
    for body in _GRAPHS:
        model = text_model(f"(float[?, ?] x) => (y) {body}", zero=0, first=[0], rest=[-1])
        yield Case(model, {"x": MATRIX})


def seed_cases():
    families = _elementwise, _shapes, _indexing, _sums, _images, _signals, _quantised, _graphs
    families += _classical, _dynamically_quantised
    return [case for family in families for case in family()]
