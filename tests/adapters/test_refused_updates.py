"""An update whose index is refused leaves a tensor that is updated in place as it was."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mortise
from tests.harness import SIMD, node_case, open_session, seeded

CACHE, ROW, TOKEN = seeded(1, 1, 4, 8), seeded(1, 1, 1, 8, seed=1), seeded(1, 1, 8, seed=2)


def attention(last, total, **attributes):
    inputs = TOKEN, TOKEN, TOKEN, CACHE, CACHE, np.int32([last]), np.int32(total)
    heads = {"num_heads": 1, "kv_num_heads": 1, "domain": "com.microsoft", "outputs": 3}
    return node_case("GroupQueryAttention", *inputs, **heads, **attributes), {3: 1, 4: 2}


CASES = {
    "full cache": (node_case("TensorScatter", CACHE, ROW, np.int64([4]), opset=24), {0: 0}),
    "elements": (node_case("ScatterElements", CACHE, np.full(ROW.shape, -5), ROW, axis=2), {0: 0}),
    "rows": (node_case("ScatterND", CACHE, np.int64([[0, 0, 4]]), ROW[0, 0]), {0: 0}),
    "past the total": attention(4, 4),
    "negative length": attention(-1, 4),
    "sliding": attention(9, 7, sliding_window_cache=1, local_window_size=2),
}


@pytest.mark.parametrize("name", CASES)
def test_no_row_is_lost(name):
    case, shared = CASES[name]
    session = open_session(SIMD, case.model)
    binding = session.io_binding()
    for feed in case.feeds.items():
        binding.bind_cpu_input(*feed)
    for output in session.get_outputs():
        binding.bind_output(output.name)
    caches = [CACHE.copy() for _ in shared]
    for cache, (past, present) in zip(caches, shared.items(), strict=True):
        tensor = mortise.Tensor.from_numpy(cache)
        binding.bind_ortvalue_input(f"x{past}", tensor)
        binding.bind_ortvalue_output(f"y{present}", tensor)
    with pytest.raises(Exception, match=r"has to lie from|does not agree"):
        session.run_with_iobinding(binding)
    for cache in caches:
        assert_array_equal(cache, CACHE)
