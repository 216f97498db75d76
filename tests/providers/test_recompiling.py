"""Lengths that may be zero, and clamped bounds, stop causing compilations."""

import numpy as np
import pytest

import mortise
from tests.harness import SIMD, Case, open_session, oracle, run_each, seeded, text_model


def compilations_for(provider, model, runs):
    """Also checks each result, between guard bytes."""
    for feeds, found in zip(runs, run_each(provider, model, *runs), strict=True):
        for ours, theirs in zip(found, oracle(Case(model, feeds)), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4, strict=True)
    session = open_session(SIMD, model)
    for feeds in runs:
        session.run(None, feeds)
    return session.get_compile_counts()["compilations"]


def of_random_lengths(names, most, *rest, count=25):
    random = np.random.default_rng(0)
    return [{x: seeded(random.integers(0, most), *rest) for x in names} for _ in range(count)]


def test_experts_that_may_get_no_tokens(provider):
    experts = " ".join(
        f"""k{n} = Constant<value_int={n}>()  e{n} = Equal(best, k{n})  z{n} = NonZero(e{n})
        t{n} = Transpose(z{n})  g{n} = GatherND(x, t{n})  m{n} = MatMul(g{n}, w)
        h{n + 1} = ScatterND<reduction="add">(h{n}, t{n}, m{n})"""
        for n in range(5)
    )
    graph = f"""(float[5,16] x) => (h5) {{
        h0 = Relu(x)  scores = MatMul(x, router)  best = ArgMax<axis=1, keepdims=0>(scores)
        {experts} }}"""
    model = text_model(graph, router=seeded(16, 5), w=seeded(16, 16))
    runs = [{"x": seeded(5, 16, seed=seed)} for seed in range(25)]
    assert compilations_for(provider, model, runs) <= 4


def test_pieces_that_may_be_empty(provider):
    graph = """(float[k,8] a, float[l,8] b, float[m,8] c, float[n,8] d) => (y, z) {
        p = MatMul(a, w)  q = Softmax(b)  r = Neg(c)  y = Concat<axis=0>(p, q, r, d)
        z = Exp(y) }"""
    runs = [*of_random_lengths("abcd", 3, 8), dict.fromkeys("abcd", seeded(0, 8))]
    assert compilations_for(provider, text_model(graph, w=seeded(8, 8)), runs) <= 3


def test_slices_whose_bounds_may_be_clamped(provider):
    graph = """(float[k,4] a, float[l,4] b, float[m,4] c) => (x, y, z) {
        x = Slice(a, first, end)  y = Slice(b, first, end)  z = Slice(c, first, end) }"""
    model = text_model(graph, first=np.int64([2]), end=np.int64([6]))
    assert compilations_for(provider, model, of_random_lengths("abc", 10, 4)) <= 4


def test_a_result_that_an_empty_tensor_does_not_empty_is_still_right(provider):
    graph = """(float[k,4] a, float[l,4] b, float[m,4] c) => (x, y, z) {
        x = ReduceSum(a, axes)  y = Pad(b, pads)  z = Gemm<transA=1>(c, c) }"""
    model = text_model(graph, axes=np.int64([0]), pads=np.int64([1, 0, 1, 0]))
    assert compilations_for(provider, model, of_random_lengths("abc", 2, 4, count=12)) <= 8


def test_a_session_that_keeps_compiling_names_the_guard_once():
    model = text_model("(float[n] x, int64[m] shape) => (y) { y = Expand(x, shape) }")
    session = open_session(SIMD, model)
    runs = [{"x": seeded(1), "shape": np.ones(rank, np.int64)} for rank in (*range(1, 16), 15)]
    with pytest.warns(mortise.ProviderWarning, match=r"12 times.*shape\.shape\[0\]") as seen:
        list(map(session.run, [None] * len(runs), runs))
    assert len(seen) == 1
    assert session.get_compile_counts() == {"compilations": 15, "cache_hits": 1}


def test_a_length_is_inferred_beside_lengths_that_may_be_zero(provider):
    graph = """(float[k,6] a, float[l,4] b, float[m,4] c, int64[3] shape) => (x, y, z) {
        x = Reshape<allowzero=1>(a, shape)  y = Neg(b)  z = Neg(c) }"""
    runs = of_random_lengths("bc", 2, 4, count=12)
    for number, feeds in enumerate(runs):
        feeds |= {"a": seeded(number % 2, 6), "shape": np.int64([number % 2, 2, -1])}
    assert compilations_for(provider, text_model(graph), runs) <= 6
