"""Attention for a few queries, over caches that are long enough to be cut into stretches."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mortise
from tests.harness import SIMD, open_session, run_each, seeded, text_model


def attended(q, k, v, lengths):
    """In float64, where the last query sees each sequence's keys up to its length."""
    k, v = (np.repeat(x.astype(float), q.shape[1] // x.shape[1], 1) for x in (k, v))
    results = []
    for n, length in enumerate(lengths):
        scores = q[n] @ k[n, :, :length].swapaxes(1, 2) / np.sqrt(q.shape[3])
        last = np.arange(length - q.shape[2], length)[:, None]
        weights = np.exp(np.where(np.arange(length) <= last, scores, -np.inf))
        results.append(weights / weights.sum(-1, keepdims=True) @ v[n, :, :length])
    return np.stack(results)


def model_of(heads, kv_heads, features, columns):
    return text_model(
        f"""(float[2, {heads}, n, {features}] q, float[2, {kv_heads}, m, {features}] k,
            float[2, {kv_heads}, m, {columns}] v, int64[2] lengths) => (y) {{
            y = Attention<is_causal=1>(q, k, v, "", "", "", lengths) }}""",
        opset=24,
    )


def feeds_of(heads, kv_heads, features, columns, queries, lengths):
    capacity = max(lengths) + 70
    k, v = seeded(2, kv_heads, capacity, features), seeded(2, kv_heads, capacity, columns, seed=1)
    for n, length in enumerate(lengths):
        k[n, :, length:] = v[n, :, length:] = np.nan
    return {"q": seeded(2, heads, queries, features), "k": k, "v": v, "lengths": np.array(lengths)}


@pytest.mark.parametrize("sizes", [(6, 1, 64, 64), (10, 2, 20, 44), (4, 1, 8, 3)], ids=str)
def test_grouped_heads_see_only_the_used_part_of_a_long_cache(sizes):
    runs = [feeds_of(*sizes, *run) for run in ((1, [64, 1]), (3, [66, 4200]), (9, [130, 9]))]
    for feeds, (y,) in zip(runs, run_each(SIMD, model_of(*sizes), *runs), strict=True):
        assert_allclose(y, attended(*feeds.values()), 1e-4, 1e-5)


@pytest.mark.parametrize("queries", [1, 150])
def test_any_number_of_threads_gives_the_same_bits(queries):
    sizes = 6, 1, 64, 64
    feeds = feeds_of(*sizes, queries, [3000, 700])
    sessions = (open_session(SIMD, model_of(*sizes), threads=n) for n in (1, 11))
    assert_array_equal(*(session.run(None, feeds)[0] for session in sessions))


def test_a_float16_cache_is_updated_in_place():
    model = text_model("""(float16[1, n, 32] q, float16[1, n, 16] k, float16[1, 1, 80, 16] keys,
        float16[1, 1, 80, 16] values, int32[1] last, int32 total)
        => (y, float16[1, 1, 80, 16] new_keys, float16[1, 1, 80, 16] new_values) {
        y, new_keys, new_values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>
            (q, k, k, keys, values, last, total) }""")
    session = open_session(SIMD, model)
    binding, q, k = (
        session.io_binding(),
        seeded(1, 70, 32).astype("e"),
        seeded(1, 70, 16).astype("e"),
    )
    binding.bind_output("y")
    for name in ("keys", "values"):
        cache = mortise.Tensor.from_numpy(np.full((1, 1, 80, 16), np.nan, "e"))
        binding.bind_ortvalue_input(name, cache)
        binding.bind_ortvalue_output(f"new_{name}", cache)
    with mortise.record() as recording:
        for first, end in ((0, 69), (69, 70)):
            feeds = q[:, first:end], k[:, first:end], np.int32([end - 1]), np.array(end, "i")
            for name, value in zip(("q", "k", "last", "total"), feeds, strict=True):
                binding.bind_cpu_input(name, value)
            session.run_with_iobinding(binding)
    wanted = attended(q[:, -1].reshape(1, 2, 1, 16), k[None], k[None], [70])
    assert_allclose(binding.get_outputs()[0].numpy().ravel(), wanted.ravel(), 2e-3, 1e-3)
    assert recording.bytes_copied == 0
