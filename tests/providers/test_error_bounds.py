"""One wrong element at an edge passes a comparison of whole tensors, but not its own bound."""

import random
from functools import partial

import numpy as np
import pytest

from tests.differential import comparison
from tests.differential.graph import Graph, fixed
from tests.harness import SIMD, node_case, run, seeded
from tests.harness.error_bounds import assert_accurate, distance, exact
from tests.providers.simd.expected import direct_convolution, winograd_convolution


@pytest.mark.parametrize(
    ("op_type", "shapes", "expected", "l2"),
    [
        ("MatMul", [(401, 37), (37, 67)], lambda a, b: exact(a) @ b, 5e-6),
        ("Conv", [(2, 3, 61, 61), (20, 3, 1, 1)], direct_convolution, 1e-6),
        ("Conv", [(2, 35, 13, 18), (40, 35, 3, 3)], winograd_convolution, 1e-5),
        ("Softmax", [(600, 21)], lambda x: exact(x).softmax(), 1e-6),
    ],
    ids=["gemm", "direct", "winograd", "softmax"],
)
def test_a_wrong_edge_cannot_hide_in_a_norm(op_type, shapes, expected, l2):
    operands = [seeded(*shape) for shape in shapes]
    wanted = expected(*operands)
    (y,) = run(SIMD, node_case(op_type, *operands, constants=[1]))
    assert_accurate(y, wanted, l2=l2)
    y.flat[-1] += l2 / 2 * np.linalg.norm(y)
    assert distance(y, wanted.value) < l2
    with pytest.raises(AssertionError, match=f"1 of {y.size} elements"):
        assert_accurate(y, wanted, l2=l2)


def test_a_small_element_of_a_random_graph_cannot_hide_behind_a_large_one():
    g = Graph(random.Random(0))
    sizes = g.constant([100, 0.25], np.float32)
    x = g.apply("Tanh", np.tanh, g.data([fixed(5), fixed(2)]), rounds=True)
    output = g.apply("Mul", np.multiply, x, sizes)
    y = output.arrays[0].astype(np.float32)
    judge = partial(comparison.judge, y, output, 0, "")
    judge()
    y[-1, -1] += 1e-3
    with pytest.raises(AssertionError, match="1 of 10 elements"):
        judge()
