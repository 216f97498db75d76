import numpy as np
import pytest

from tests.harness import (
    OPENCL,
    SIMD,
    check,
    node_case,
    open_session,
    oracle,
    run,
    run_each,
    seeded,
)
from tests.ops.checking import refused

EXPERTS, HIDDEN, INNER = 5, 40, 24
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}


def mixture(op_type, tokens, *weights, **attributes):
    x, logits = seeded(tokens, HIDDEN), seeded(tokens, EXPERTS).round()  # Some experts tie.
    settings = {"domain": "com.microsoft", "constants": range(2, 15), "k": 2, **attributes}
    return node_case(op_type, x, logits, *weights, **settings)


def float_layers():
    first, second = seeded(EXPERTS, 2 * INNER, HIDDEN) / 8, seeded(EXPERTS, HIDDEN, INNER) / 8
    return [first, seeded(EXPERTS, 2 * INNER), second, seeded(EXPERTS, HIDDEN)]


def test_experts_follow_onnxruntime_for_any_number_of_tokens():
    """With 1,500 tokens, an expert has several blocks of rows."""
    cases = [mixture("MoE", n, *float_layers(), swiglu_limit=1.5, **SWIGLU) for n in (1500, 7, 2)]
    found = run_each(SIMD, cases[0].model, *(case.feeds for case in cases))
    for (y,), case in zip(found, cases, strict=True):
        np.testing.assert_allclose(y, oracle(case)[0], 1e-4, 1e-5)


def test_quantised_experts_follow_onnxruntime():
    random, layers, zeros = np.random.default_rng(0), [], []
    for columns, depth in ((2 * INNER, HIDDEN), (HIDDEN, INNER)):
        packed = random.integers(256, size=(EXPERTS, columns, depth // 2), dtype=np.uint8)
        layers += packed, seeded(EXPERTS, columns) / 64, seeded(EXPERTS, columns, seed=1)
        zeros.append(random.integers(256, size=(EXPERTS, columns // 2), dtype=np.uint8))
    check(SIMD, mixture("QMoE", 37, *layers, None, None, None, *zeros, **SWIGLU))


def test_geglu_with_its_gates_side_by_side_follows_the_schema():
    """onnxruntime has no CPU kernel for either."""
    first, first_bias, second, second_bias = layers = float_layers()
    case = mixture("MoE", 3, *layers, k=EXPERTS, activation_type="geglu", swiglu_fusion=2)
    x, powers = case.feeds["x0"], np.exp(case.feeds["x1"])
    gate, linear = np.split(np.einsum("th,eih->tei", x, first) + first_bias, 2, axis=2)
    inner = gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * linear
    results = np.einsum("tei,ehi->teh", inner, second) + second_bias
    check(SIMD, case, np.einsum("te,teh->th", powers / powers.sum(1, keepdims=True), results))


def test_opencl_leaves_experts_to_the_next_provider():
    session = open_session([OPENCL, SIMD], mixture("MoE", 3, *float_layers(), **SWIGLU).model)
    (node,) = session.get_placement().partitions[0].nodes
    assert "no tiled kernel" in node.reasons[OPENCL]


def test_the_result_does_not_depend_on_the_threads():
    case = mixture("MoE", 1500, *float_layers(), swiglu_limit=1.5, **SWIGLU)
    np.testing.assert_array_equal(run(SIMD, case, threads=1), run(SIMD, case, threads=5))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (mixture("MoE", 3, *float_layers(), k=6, **SWIGLU), "cannot choose 6 of 5 experts"),
        (mixture("MoE", 3, *float_layers()), "weights has the shape"),
    ],
)
def test_experts_that_do_not_fit_are_errors(case, message):
    refused(case, message)
