import math
from functools import partial

import numpy as np
import pytest

from tests.harness import SIMD, check, node_case, oracle, run, seeded
from tests.ops.checking import check_each, refused

microsoft = partial(node_case, domain="com.microsoft")
X, SKIP = seeded(2, 3, 20), seeded(2, 3, 20, seed=1)
GAMMA, BETA, BIAS = (seeded(20, seed=n) for n in range(3))


def test_the_gelu_family(provider):
    values, gates = np.split(X + BIAS, 2, 2)
    gated = values * gates * (1 + np.vectorize(math.erf, "f")(gates / math.sqrt(2))) / 2
    check_each(
        provider,
        microsoft("Gelu", X),
        microsoft("BiasGelu", X, BIAS),
        microsoft("FastGelu", X, BIAS),
        microsoft("QuickGelu", X),
        (microsoft("BiasSplitGelu", X, BIAS), gated),
    )


def test_fused_matmul_transposes_and_scales():
    check_each(
        SIMD,
        microsoft("FusedMatMul", seeded(2, 5, 3), seeded(4, 5), transA=1, transB=1, alpha=0.5),
        microsoft(
            "FusedMatMul", seeded(4, 2, 3, 5), seeded(5, 2, 3, 6), transBatchA=1, transBatchB=1
        ),
        microsoft(
            "FusedMatMul", seeded(5, 2, 3), seeded(5, 2, 6), transBatchA=1, transA=1, transBatchB=1
        ),
        microsoft("FusedMatMul", seeded(5), seeded(5, 3), transA=1),
        (microsoft("FusedMatMul", seeded(5, 3), seeded(5), transA=1), seeded(5, 3).T @ seeded(5)),
    )


def test_gamma_needs_an_element_for_each_feature():
    refused(microsoft("SkipLayerNormalization", X, SKIP, GAMMA[:1]), "gamma has the shape")


def test_skip_norms_also_give_their_sum(provider):
    joined = X + SKIP[0] + BIAS
    mean, factor = joined.mean(2, keepdims=True), (joined.var(2, keepdims=True) + 0.01) ** -0.5
    case = microsoft(
        "SkipLayerNormalization", X, SKIP[0], GAMMA, BETA, BIAS, epsilon=0.01, outputs=4
    )
    check(provider, case, (joined - mean) * factor * GAMMA + BETA, mean, factor, joined)


def test_simplified_norms():
    check(SIMD, microsoft("SkipSimplifiedLayerNormalization", X, SKIP, GAMMA, BIAS, outputs=4))
    check(SIMD, node_case("SimplifiedLayerNormalization", X, GAMMA, epsilon=0.1, outputs=2))


def test_a_half_precision_norm_does_not_overflow():
    x = np.full((1, 1, 20), 6e4, np.float16)
    (y,) = run(SIMD, microsoft("SkipSimplifiedLayerNormalization", x, x, np.ones(20, np.float16)))
    np.testing.assert_array_equal(y, np.ones_like(x))


def embedded(ids, *optional, segments=True):
    kinds = (np.int32([[0, 0, 1], [1, 0, 1]]), seeded(2, 20)) if segments else (None, None)
    tables = seeded(11, 20), seeded(6, 20), kinds[1]
    inputs = np.int32(ids), kinds[0], *tables, GAMMA, BETA, *optional
    return microsoft("EmbedLayerNormalization", *inputs, outputs=3, static=True)


def test_embed_layer_norm(provider):
    ids = [[3, 10, 0], [7, 7, 1]]
    check_each(
        provider,
        embedded(ids, np.int32([[1, 1, 1], [1, 0, 0]])),
        embedded(ids, None, np.int32([[5, 0, 2]]), segments=False),
    )


def test_an_id_outside_the_vocabulary_is_an_error():
    for bad in (11, -1):
        refused(embedded([[3, bad, 0], [7, 7, 1]]), "out of range for the word embeddings")


@pytest.mark.parametrize("has_bias", [False, True])
def test_gemm_fast_gelu_is_a_product_and_then_fast_gelu(has_bias):
    x, w, bias = seeded(2, 3, 7), seeded(7, 5), [seeded(5)] * has_bias
    (y,) = run(SIMD, microsoft("GemmFastGelu", x, w, *bias))
    np.testing.assert_allclose(y, oracle(microsoft("FastGelu", x @ w, *bias))[0], 1e-5, 1e-6)
