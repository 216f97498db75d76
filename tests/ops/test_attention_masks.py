"""What lies in keys and values that no query sees never reaches a result."""

from functools import partial

import numpy as np
import pytest

from tests.harness import SIMD, node_case, oracle, run_each, seeded, together

microsoft = partial(node_case, domain="com.microsoft", opset=24)
BATCH, HEADS, KEYS, FEATURES = 2, 2, 11, 8
LENGTHS = np.array([9, 6])
IS_USED = np.arange(KEYS) < LENGTHS[:, None]
K, V = (seeded(BATCH, HEADS, KEYS, FEATURES, seed=n) for n in range(2))


def joined(x):
    return x.swapaxes(1, 2).reshape(BATCH, x.shape[2], -1)


def standard(q, k, v, *optional, **attributes):
    return node_case("Attention", q, k, v, *optional, opset=24, static=True, **attributes)


def multi_head(q, k, v, *optional):
    return microsoft("MultiHeadAttention", joined(q), k, v, None, *optional, num_heads=HEADS)


def grouped(q, k, v, *optional, total=9, **attributes):
    """The step's own token is the last that is used."""
    new = seeded(BATCH, 1, HEADS * FEATURES)
    inputs = joined(q[:, :, :1]), new, new, k, v, np.int32(LENGTHS - 1), np.int32(total), *optional
    counts = {"num_heads": HEADS, "kv_num_heads": HEADS}
    return microsoft("GroupQueryAttention", *inputs, outputs=3, **counts, **attributes)


def addends(q, penalty):
    mask = np.float32(np.where(IS_USED[:, None, None], 0, penalty))
    return mask.repeat(q.shape[2], 2)


MAIN_WAYS = {
    "padding lengths": lambda *qkv: multi_head(*qkv, np.int32(LENGTHS)),
    "used length": lambda *qkv: standard(*qkv, None, None, None, LENGTHS, is_causal=1),
}
OTHER_WAYS = {
    "boolean mask": lambda q, k, v: standard(q, k, v, addends(q, 1) == 0),
    "growing cache": lambda q, k, v: grouped(q, k[:, :, :8], v[:, :, :8]),
    "infinite addends": lambda q, k, v: standard(q, k, v, addends(q, -np.inf)),
    "lowest addends": lambda q, k, v: standard(q, k, v, addends(q, np.finfo(np.float32).min)),
    "causal order": lambda *qkv: standard(*qkv, is_causal=1),
    "float64 softmax": lambda *qkv: standard(*qkv, None, None, None, LENGTHS, softmax_precision=11),
    "padding mask": lambda *qkv: multi_head(*qkv, np.int32(IS_USED)),
    "bias": lambda q, k, v: multi_head(q, k, v, None, addends(q, -1e4)),
    "cache with room": grouped,
    "sinks": lambda *qkv: grouped(*qkv, *[None] * 4, seeded(HEADS)),
}


def assert_garbage_is_ignored(provider, ways, queries, **settings):
    q = seeded(BATCH, HEADS, queries, FEATURES)

    def case(fill):
        k, v = (np.where(IS_USED[:, None, :, None], x, np.float32(fill)) for x in (K, V))
        return together(*(way(q, k, v) for way in ways))

    clean = case(0)
    runs = [case(fill).feeds for fill in (np.nan, np.inf, -3e38)]
    expected = oracle(clean)
    for results in run_each(provider, clean.model, *runs, **settings):
        for found, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(found, wanted, 1e-4, 1e-5)


def test_unused_rows_may_hold_anything(provider):
    assert_garbage_is_ignored(provider, MAIN_WAYS.values(), 5)


@pytest.mark.parametrize(("queries", "fusion"), [(1, True), (5, False)])
def test_every_way_of_hiding_a_key_ignores_its_row(queries, fusion):
    assert_garbage_is_ignored(SIMD, (MAIN_WAYS | OTHER_WAYS).values(), queries, fusion=fusion)


def test_rows_before_a_local_window_may_hold_anything():
    q = seeded(BATCH, HEADS, 1, FEATURES)
    is_old = (np.arange(KEYS) < LENGTHS[:, None] - 3)[:, None, :, None]
    spoiled = grouped(q, *(np.where(is_old, np.nan, x) for x in (K, V)), local_window_size=3)
    ((y, *_),) = run_each(SIMD, spoiled.model, spoiled.feeds)
    np.testing.assert_allclose(y, oracle(grouped(q, K, V, local_window_size=3))[0], 1e-4, 1e-5)


def test_a_nan_in_a_used_row_is_kept():
    v = V.copy()
    v[0, 0, 2, 3] = np.nan
    case = multi_head(seeded(BATCH, HEADS, 1, FEATURES), K, v, np.int32(IS_USED))
    ((y,),) = run_each(SIMD, case.model, case.feeds)
    assert np.argwhere(np.isnan(y)).tolist() == [[0, 0, 3]]
