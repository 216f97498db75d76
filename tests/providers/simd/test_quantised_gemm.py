import numpy as np
import pytest

from mortise.compiler.dtypes import U8
from mortise.providers.simd.kernels.quantised_gemm import QuantisedGemm
from mortise.providers.simd.microkernels.instructions import best_instruction
from mortise.providers.simd.native.target import choose_target
from tests.harness import Case, run, run_each, text_model
from tests.providers.simd.expected import convolution

PAIRS = [(127, 127), (-128, -128), (127, 2), (127, 1), (-128, -1), (-128, 0), (-128, 127)]


def weights(columns, depth, share):
    """Small ones, and that share of pairs at and beyond what 16 bits can hold."""
    random = np.random.default_rng(0)
    pairs = random.integers(-60, 60, (columns, depth // 2, 2))
    chosen = random.random(pairs.shape[:2]) < share
    pairs[chosen] = random.choice(PAIRS, chosen.sum())
    return pairs.reshape(columns, depth).astype(np.int8)


def bright(*shape):
    return np.random.default_rng(1).choice(np.uint8([0, 254, 255, 255]), shape)


def has_corrections(plan):
    (gemm,) = (kernel for kernel in plan if isinstance(kernel, QuantisedGemm))
    return gemm.outputs[0].corrections_slot is not None


def saturates(simd):
    target = choose_target(simd[1]["isa"])
    return best_instruction(target, U8, may_saturate=True).saturates


@pytest.mark.parametrize("share", [0, 0.01, 1])
def test_weights_that_would_saturate_give_exact_sums(simd, plans, share):
    w = np.stack(np.split(weights(2 * 77, 132, share), 2)).swapaxes(1, 2)
    model = text_model("(uint8[2,m,132] x) => (y) { y = MatMulInteger(x, w) }", w=w)
    runs = [{"x": bright(2, m, 132)} for m in (2, 3, 4, 5, 13)]
    for feeds, (y,) in zip(runs, run_each(simd, model, *runs), strict=True):
        np.testing.assert_array_equal(y, feeds["x"].astype(np.int64) @ w)
    assert has_corrections(plans[0]) == (saturates(simd) and share < 1)


def test_a_correction_finds_its_place_in_a_window(simd, plans):
    w = weights(40, 9 * 16, 0.01).reshape(40, 3, 3, 16).transpose(0, 3, 1, 2)
    x = bright(1, 16, 7, 6)
    graph = "(uint8[1,16,7,6] x) => (y) { y = ConvInteger<pads=[1,1,1,1]>(x, w) }"
    (y,) = run(simd, Case(text_model(graph, w=w), {"x": x}))
    np.testing.assert_array_equal(y, convolution(x, w, pads=[1, 1, 1, 1]))
    assert has_corrections(plans[0]) == saturates(simd)
