import numpy as np
import pytest

from tests.harness import run_each, seeded, text_model
from tests.harness.error_bounds import assert_accurate, exact
from tests.providers.simd.expected import names

GRAPH = """
    (float[b,h,m,{0}] q, float[b,h,n,{0}] k, float[b,h,n,{1}] v, float[b,1,m,n] mask) => (y) {{
    t = Transpose<perm=[0,1,3,2]>(k)  p = MatMul(q, t)  s = Div(p, scale)  masked = Add(s, mask)
    w = Softmax(masked)  lost = IsNaN(w)  kept = Where(lost, zero, w)  y = MatMul(kept, v) }}"""


@pytest.mark.parametrize(("features", "columns"), [(64, 64), (15, 70)])
def test_one_kernel_serves_decoding_and_prompts(simd, plans, features, columns):
    constants = {"scale": np.float32(7), "zero": np.float32(0)}
    runs = []
    for queries, keys in ((5, 37), (1, 130), (3, 2), (4, 16), (61, 75)):
        mask = np.where(seeded(2, 1, queries, keys) > 1, -np.inf, 0).astype(np.float32)
        mask[1, 0, -1] = -np.inf
        q, k = seeded(2, 3, queries, features), seeded(2, 3, keys, features, seed=1)
        runs.append({"q": q, "k": k, "v": seeded(2, 3, keys, columns, seed=2), "mask": mask})
    results = run_each(simd, text_model(GRAPH.format(features, columns), **constants), *runs)
    assert all(names(kernels)[0] == "FusedAttention" for kernels in plans)
    for feeds, (y,) in zip(runs, results, strict=True):
        q, k, v, mask = (x.astype(float) for x in feeds.values())
        weights = (exact(q) @ k.swapaxes(2, 3) / 7 + mask).softmax()
        assert_accurate(y, weights @ v, l2=2e-6)
