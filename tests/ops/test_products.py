import numpy as np
import pytest

import mortise
from tests.harness import SIMD, check, node_case, run, seeded
from tests.ops.checking import refused


@pytest.mark.parametrize(
    ("left", "right"),
    [((5,), (5,)), ((5,), (5, 3)), ((2, 5), (5,)), ((2, 1, 3, 5), (4, 5, 7)), ((3, 0), (0, 4))],
)
def test_matmul_follows_numpy(provider, left, right):
    a, b = seeded(*left), seeded(*right, seed=1)
    check(provider, node_case("MatMul", a, b), a @ b)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float64])
def test_matmul_of_other_types(provider, dtype):
    a, b = seeded(3, 17, dtype=dtype), seeded(17, 5, dtype=dtype)
    check(provider, node_case("MatMul", a, b), a @ b)


def test_gemm_transposes_and_scales(provider):
    a, b, c = seeded(7, 3), seeded(5, 7), seeded(5)
    case = node_case("Gemm", a, b, c, constants=[1], transA=1, transB=1, alpha=0.5, beta=2.0)
    check(provider, case, 0.5 * a.T @ b.T + 2 * c)


def test_gemm_refuses_an_addend_larger_than_the_product(provider):
    with pytest.raises(mortise.InvalidArgument, match=r"Gemm 'node': C has the shape \[4, 5\]"):
        run(provider, node_case("Gemm", seeded(1, 7), seeded(7, 5), seeded(4, 5)))


def test_gemm_takes_a_batch_only_from_opset_29():
    a, b = seeded(2, 3, 4), seeded(4, 5)
    check(SIMD, node_case("Gemm", a, b, opset=29), a @ b)
    refused(node_case("Gemm", a, b), "not rank 2")
