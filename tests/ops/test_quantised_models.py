"""Small models in each form that onnxruntime's quantiser writes, and the patterns within them."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from mortise.adapters.recording import record
from tests.harness import (
    SIMD,
    Case,
    check,
    node_case,
    open_session,
    oracle,
    run,
    seeded,
    text_model,
    together,
)
from tests.ops.test_quantisation import codes

NETWORK = text_model(
    """(float[n, 3, 12, 12] x) => (float[n, 5] y) {
        a0 = Conv<pads = [1, 1, 1, 1]>(x, w0, b0)
        a = Relu(a0)
        p = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(a)
        d0 = Conv<pads = [1, 1, 1, 1], group = 8>(p, w1)
        d = LeakyRelu(d0)
        e = Conv(d, w2, b0)
        sum = Add(e, p)
        gate = Sigmoid(sum)
        gated = Mul(gate, sum)
        both = Concat<axis = 1>(gated, p)
        small = AveragePool<kernel_shape = [2, 2]>(both)
        mean = GlobalAveragePool(small)
        flat = Flatten(mean)
        hidden = Gemm<transB = 1>(flat, w3, b0)
        y = MatMul(hidden, w4)
    }""",
    opset=17,
    w0=seeded(8, 3, 3, 3) / 5,
    b0=seeded(8) / 3,
    w1=seeded(8, 1, 3, 3) / 3,
    w2=seeded(8, 8, 1, 1) / 3,
    w3=seeded(8, 16) / 4,
    w4=seeded(8, 5),
)
FEEDS = {"x": seeded(16, 3, 12, 12)}


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([FEEDS])

    def get_next(self):
        return next(self.feeds, None)


def quantised(folder, form, activations=None, weights=QuantType.QInt8, per_channel=False):
    source, target = folder / "float.onnx", folder / "quantised.onnx"
    onnx.save(NETWORK, source)
    settings = {"weight_type": weights, "per_channel": per_channel}
    if form is None:
        quantization.quantize_dynamic(source, target, **settings)
    else:
        settings |= {"quant_format": form, "activation_type": activations}
        # Weights of 8 bits would saturate onnxruntime's integer products on a CPU without VNNI.
        settings["reduce_range"] = form == QuantFormat.QOperator
        quantization.quantize_static(source, target, Samples(), **settings)
    return Case(onnx.load(target), FEEDS)


FORMS = {
    "dynamic": (None, None, QuantType.QUInt8),
    "qdq-signed": (QuantFormat.QDQ, QuantType.QInt8),
    "qdq-per-channel": (QuantFormat.QDQ, QuantType.QUInt8, QuantType.QInt8, True),
    "operators-per-channel": (QuantFormat.QOperator, QuantType.QUInt8, QuantType.QInt8, True),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_quantised_model_is_as_near_to_its_twin_as_in_onnxruntime(provider, form, tmp_path):
    case = quantised(tmp_path, *FORMS[form])
    (exact,), (theirs,), (ours,) = oracle(Case(NETWORK, FEEDS)), oracle(case), run(provider, case)
    assert np.linalg.norm(ours - exact) <= 1.1 * np.linalg.norm(theirs - exact)
    assert np.linalg.norm(ours - theirs) <= 0.5 * np.linalg.norm(theirs - exact)
    # A near tie may round the other way, which moves no element further than quantising does.
    np.testing.assert_allclose(ours, theirs, 0, abs(theirs - exact).max())


@pytest.mark.parametrize("form", FORMS)
def test_every_product_of_a_quantised_model_is_one_of_bytes(form, tmp_path):
    session = open_session(SIMD, quantised(tmp_path, *FORMS[form]).model)
    with record(kernels=True) as recording:
        session.run(None, FEEDS)
    kernels = [event.kernel for event in recording.events]
    assert (
        {"QuantisedGemm", "QuantisedDepthwiseConv"}
        <= set(kernels)
        <= {"QuantisedGemm", "QuantisedDepthwiseConv", "VectorLoops"}
    )


def requantised(middle, x, scale=0.5, zero=3, **initializers):
    model = text_model(
        f"""(uint8{list(x.shape)} x) => (y) {{
            real = DequantizeLinear(x, s, z)
            {middle}
            y = QuantizeLinear(result, t, u)
        }}""",
        s=np.float32(0.5),
        z=np.uint8(3),
        t=np.float32(scale),
        u=np.uint8(zero),
        **initializers,
    )
    return Case(model, {"x": x})


def test_requantising_keeps_ties_bounds_and_signs(provider):
    """All scales are powers of two, so that the long way is exact."""
    x = np.arange(256, dtype=np.uint8).reshape(1, 4, 8, 8)
    numbers = {"c": np.float32([1, -2, 0.25, 4]).reshape(4, 1, 1), "six": np.float32(6)}
    pool = "MaxPool<kernel_shape = [2, 3], pads = [1, 1, 0, 1]>"
    cases = [
        requantised("result = Identity(real)", x, scale=1),
        requantised("m = Mul(real, c) result = Sub(six, m)", x, 2, 101, **numbers),
        requantised("m = Add(real, c) result = Clip(m, , six)", x, 0.25, **numbers),
        requantised("m = Mul(real, real) result = Add(m, real)", x, 64),
        requantised("result = Relu(real)", x, scale=-1, zero=200),
        requantised(f"result = {pool}(real)", x),
        requantised(f"m = Neg(real) result = {pool}(m)", x),
        requantised("result = Pad(real, pads)", x, pads=np.array([0, 0, 1, 1] * 2)),
    ]
    check(provider, together(*cases))


def test_scales_that_change_along_the_sum_stay_out_of_the_integer_product(provider):
    a, b = codes(5, 6, dtype=np.uint8), codes(6, 6, dtype=np.int8)
    scales = np.abs(seeded(6)) / 100
    cases = [
        Case(
            text_model(
                f"""(uint8[5, 6] a) => (y) {{
                    left = DequantizeLinear<axis = 1>(a, {left})
                    right = DequantizeLinear<axis = 0>(b, {right})
                    y = MatMul(left, right)
                }}""",
                b=b,
                each=scales,
                one=np.float32(0.5),
            ),
            {"a": a},
        )
        for left, right in (("each", "one"), ("one", "each"))
    ]
    expected = ((a * scales) @ b / 2).astype(np.float32)
    check(provider, together(*cases), expected, expected, atol=1e-3)


def test_the_other_operators_on_codes_agree_with_onnxruntime(provider):
    x, y = codes(2, 4, 5, 3, dtype=np.int8), codes(2, 4, 5, 3, dtype=np.int8, seed=1)
    ours, other = (np.float32(0.0371), np.int8(-5)), (np.float32(0.0513), np.int8(11))
    a, b = codes(6, 7, dtype=np.uint8), codes(7, 5, dtype=np.int8) // 2
    a_unit, b_unit = (np.float32(0.01), np.uint8(120)), (np.abs(seeded(5)), np.zeros(5, np.int8))

    def case(name, *inputs, **attributes):
        return node_case(name, *inputs, domain="com.microsoft", static=True, **attributes)

    cases = [
        case("QLinearAdd", x, *ours, y[0], *other, *other),
        case("QLinearWhere", x > 0, x, *ours, y, *other, *other, constants=(2, 3, 5, 6, 7, 8)),
        case("QLinearGlobalAveragePool", x, *ours, *ours, channels_last=1),
        case("QGemm", a.T.copy(), *a_unit, b, *b_unit, seeded(5, dtype=np.int32), transA=1),
        case("MatMulIntegerToFloat", a, b, a_unit[0], b_unit[0], a_unit[1], None, seeded(5)),
        case("DynamicQuantizeMatMul", seeded(6, 7), b, *b_unit, seeded(5)),
        case("QuantizeLinear", seeded(9), *ours),
        case("DequantizeLinear", x, *ours),
    ]
    unit = np.float32(1 / 256), np.int8(-128)
    softmax = case("QLinearSoftmax", x, *ours, *unit, axis=1, constants=range(1, 5))
    softmax.model.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", 13))
    both = together(*cases, softmax)
    for found, wanted in zip(run(provider, both), oracle(both), strict=True):
        assert found.dtype == wanted.dtype
        np.testing.assert_allclose(found, wanted.astype(float), 1e-5, 1e-4)
