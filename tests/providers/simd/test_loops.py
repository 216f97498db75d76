import numpy as np
import pytest

from tests.harness import Case, run, run_each, seeded, text_model
from tests.harness.error_bounds import assert_accurate, exact
from tests.providers.simd.expected import names


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("uint8", np.uint8)])
def test_transposing_in_squares(simd, plans, name, dtype):
    graph = f"({name}[b,m,n] x) => (y) {{ t = Transpose<perm=[0,2,1]>(x)  y = Add(t, t) }}"
    runs = [{"x": seeded(*shape, dtype=dtype)} for shape in ((2, 70, 131), (1, 16, 32), (3, 2, 5))]
    for feeds, (y,) in zip(runs, run_each(simd, text_model(graph), *runs), strict=True):
        np.testing.assert_array_equal(y, 2 * feeds["x"].swapaxes(1, 2))
    assert list(map(names, plans)) == [["BlockTranspose"]]


def test_a_long_sum_is_shared_out_and_loses_little(simd, plans):
    graph = "(float[m,n] x) => (y) { y = ReduceSum<keepdims=0>(x) }"
    runs = [{"x": seeded(*shape) + 3} for shape in ((1000, 1003), (2, 3))]
    for feeds, (y,) in zip(runs, run_each(simd, text_model(graph), *runs), strict=True):
        assert_accurate(y, exact(feeds["x"]).sum(keepdims=False), l2=3e-7)
    assert len(plans[0]) > 1


def test_a_softmax_across_rows(simd):
    runs = [{"x": seeded(2, rows, 21)} for rows in (600, 1, 33)]
    model = text_model("(float[b,m,21] x) => (y) { y = Softmax<axis=1>(x) }")
    static = text_model("(float[2,600,21] x) => (y) { y = Softmax<axis=1>(x) }")
    results = run_each(simd, model, *runs) + run_each(simd, static, runs[0])
    for feeds, (y,) in zip([*runs, runs[0]], results, strict=True):
        assert_accurate(y, exact(feeds["x"]).softmax(1), l2=1e-6)


def test_a_group_norm_over_nhwc_memory(simd):
    graph = """(float[2,40,30,12] x) => (y) {
        e = Exp(x)  t = Transpose<perm=[0,3,1,2]>(e)  r = Reshape(t, groups)
        n = InstanceNormalization(r, scale, bias)  u = Reshape(n, image)  v = Relu(u)
        y = Transpose<perm=[0,2,3,1]>(v) }"""
    x, scale, bias = seeded(2, 40, 30, 12), seeded(3), seeded(3, seed=1)
    model = text_model(graph, groups=[2, 3, -1], image=[2, 12, 40, 30], scale=scale, bias=bias)
    (y,) = run(simd, Case(model, {"x": x}))
    normal = exact(x.reshape(2, -1, 3, 4)).exp().normalised((1, 3), 1e-5)
    wanted = (normal * scale[:, None] + bias[:, None]).relu()
    assert_accurate(y, wanted.rearranged(lambda a: a.reshape(x.shape)), l2=1e-6)


def test_sine_and_cosine_are_within_one_unit_in_the_last_place(simd):
    patterns = np.random.default_rng(0).integers(0, 2**32, 200_000, np.uint32).view(np.float32)
    near_zeros = np.arange(3_000_000, step=7) * np.pi / 2
    x = np.concatenate([patterns, near_zeros, seeded(1000), [0, -0.0, np.inf]], dtype=np.float32)
    model = text_model("(float[n] x) => (s, c) { s = Sin(x)  c = Cos(x) }")
    for found, function in zip(run(simd, Case(model, {"x": x})), (np.sin, np.cos), strict=True):
        with np.errstate(invalid="ignore"):
            wanted = function(x.astype(float)).astype(np.float32)
        real = np.isfinite(x)
        assert np.isnan(found[~real]).all()
        np.testing.assert_array_max_ulp(found[real], wanted[real], 1)
        np.testing.assert_array_equal(np.signbit(found[real]), np.signbit(wanted[real]))


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("uint8", np.uint8)])
@pytest.mark.parametrize("stride", [2, 3, 8])
def test_short_strides_touch_only_their_own_elements(simd, name, dtype, stride):
    graph = f"""({name}[m,{stride}] x, {name}[{stride},m] t) => (split, joined, backwards) {{
        split = Transpose(x)  joined = Transpose(t)
        backwards = Slice(t, last, before, one, step) }}"""
    bounds = {"last": [-1], "before": [-9999], "one": [1], "step": [-stride]}
    model = text_model(graph, **{key: np.int64(value) for key, value in bounds.items()})
    runs = [
        {"x": seeded(m, stride, dtype=dtype), "t": seeded(stride, m, dtype=dtype)}
        for m in (211, 64, 17, 3)
    ]
    for feeds, found in zip(runs, run_each(simd, model, *runs), strict=True):
        wanted = feeds["x"].T, feeds["t"].T, feeds["t"][:, ::-stride]
        for ours, theirs in zip(found, wanted, strict=True):
            np.testing.assert_array_equal(ours, theirs)


def test_a_query_against_a_fed_database_packs_nothing(simd, plans):
    model = text_model("(float[m,k] query, float[k,n] data) => (y) { y = MatMul(query, data) }")
    runs = [{"query": seeded(rows, 130), "data": seeded(130, 301)} for rows in (1, 2, 40)]
    for feeds, (y,) in zip(runs, run_each(simd, model, *runs), strict=True):
        assert_accurate(y, exact(feeds["query"]) @ exact(feeds["data"]), l2=3e-7)
    thin, tiled = map(names, plans)
    assert thin == ["VectorLoops"] != tiled


def test_one_row_times_a_constant_stays_tiled_with_an_open_batch_size(simd, plans):
    x, w = seeded(1, 1, 130), seeded(130, 301)
    model = text_model("(float[batch,n,130] x) => (y) { y = MatMul(x, w) }", w=w)
    ((y,),) = run_each(simd, model, {"x": x})
    assert_accurate(y, exact(x) @ exact(w), l2=3e-7)
    assert list(map(names, plans)) == [["Gemm"]]
