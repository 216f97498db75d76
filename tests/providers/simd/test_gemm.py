from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from mortise.providers.simd.native.target import choose_target, host_targets
from tests.harness import SIMD, Case, run, run_each, seeded, text_model
from tests.harness.error_bounds import assert_accurate, exact
from tests.providers.simd.expected import names

LAYER = "(float[m,k] x, float[m,n] r) => (y) { p = MatMul(x, w)  s = Add(p, r)  y = Relu(s) }"
BFLOAT16 = {"avx512bf16", "bf16"}
HAS_BFLOAT16 = bool(BFLOAT16 & choose_target(None).features)


@pytest.mark.parametrize("stored", [np.float32, np.float16])
@pytest.mark.parametrize(("depth", "columns"), [(3, 5), (37, 24), (3101, 67)])
def test_every_height_of_tile_and_block(simd, depth, columns, stored):
    w = seeded(depth, columns, dtype=stored)
    model = text_model(LAYER.replace("p = ", "w = Cast<to=1>(stored)  p = "), stored=w)
    runs = [{"x": seeded(m, depth), "r": seeded(m, columns)} for m in (*range(1, 10), 53, 401)]
    for feeds, (y,) in zip(runs, run_each(simd, model, *runs), strict=True):
        assert_accurate(y, (exact(feeds["x"]) @ w + feeds["r"]).relu(), l2=5e-6)


def test_a_right_operand_that_is_computed_and_transposed(simd):
    graph = """(float[b,m,k] x, float[b,n,k] w) => (y) {
        t = Transpose<perm=[0,2,1]>(w)  y = MatMul(x, t) }"""
    shapes = [(2, 7, 19, 33), (3, 1, 64, 130), (1, 30, 2, 2)]
    runs = [{"x": seeded(b, m, k), "w": seeded(b, n, k, seed=1)} for b, m, k, n in shapes]
    for feeds, (y,) in zip(runs, run_each(simd, text_model(graph), *runs), strict=True):
        assert_accurate(y, exact(feeds["x"]) @ feeds["w"].swapaxes(1, 2), l2=1e-6)


def test_products_of_one_input_are_one_gemm(simd, plans):
    graph = """(float[b,m,40] x) => (q, k, v) {
        p = MatMul(x, wq)  q = Add(p, bias)  k = MatMul(x, wk)  u = MatMul(x, wv)  v = Relu(u) }"""
    given = {"wq": seeded(40, 70), "wk": seeded(40, 9), "wv": seeded(40, 128), "bias": seeded(70)}
    x = seeded(2, 11, 40)
    q, k, v = run(simd, Case(text_model(graph, **given), {"x": x}))
    assert list(map(names, plans)) == [["Gemm"]]
    assert_accurate(q, exact(x) @ given["wq"] + given["bias"], l2=1e-6)
    assert_accurate(k, exact(x) @ given["wk"], l2=1e-6)
    assert_accurate(v, (exact(x) @ given["wv"]).relu(), l2=1e-6)


def test_a_product_that_needs_its_sibling_waits_for_it(plans):
    graph = """(float[m,40] x) => (gate, y) {
        g = MatMul(x, a)  gate = Relu(g)  up = MatMul(x, b)  y = Mul(up, gate) }"""
    a, b, x = seeded(40, 70), seeded(40, 70, seed=1), seeded(5, 40)
    _, y = run(SIMD, Case(text_model(graph, a=a, b=b), {"x": x}))
    assert list(map(names, plans)) == [["Gemm", "Gemm"]]
    assert_accurate(y, (exact(x) @ b) * (exact(x) @ a).relu(), l2=1e-6)


def test_float16_weights_stay_in_16_bits_and_are_summed_in_32(simd, plans):
    w, x = seeded(3000, 24, dtype=np.float16), seeded(9, 3000, dtype=np.float16)
    model = text_model("(float16[m,k] x) => (y) { y = MatMul(x, w) }", w=w)
    (y,) = run(simd, Case(model, {"x": x}))
    assert plans[0][-1].micro.b_storage == np.float16
    # One rounding to float16 at the end, where sums in float16 would be some ten times further.
    wanted = exact(x) @ w
    wanted.error += 2**-11 * abs(wanted.value)
    assert_accurate(y, wanted, l2=2**-11)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_weights_that_fit_16_bits_are_stored_so_and_no_bit_changes(simd, plans, half):
    graph = "(float[m,900] x, int64[2] i) => (y, rows) { y = MatMul(x, w)  rows = Gather(w, i) }"
    fits, feeds = seeded(900, 120, dtype=half).astype(np.float32), {"i": np.int64([899, 0])}
    all_but_one = fits.copy()
    all_but_one[-1, -1] = 1 + 2**-23
    runs = [{"x": seeded(m, 900), **feeds} for m in (1, 50)]
    narrow, wide = (run_each(simd, text_model(graph, w=w), *runs) for w in (fits, all_but_one))
    for (y, rows), (wide_y, _) in zip(narrow, wide, strict=True):
        assert y[:, :-1].tobytes() == wide_y[:, :-1].tobytes()
        assert rows.tobytes() == fits[[899, 0]].tobytes()
    first, *_, last = (k.micro.b_storage for plan in plans for k in plan if hasattr(k, "micro"))
    assert first == (np.float32 if (simd[1]["isa"], half) == ("sse", np.float16) else half)
    assert last == np.float32


@pytest.mark.skipif(not HAS_BFLOAT16, reason="this CPU has no bfloat16 products")
@pytest.mark.parametrize("depth", [2, 70, 4100])
def test_bf16_rounds_both_factors_and_nothing_else(depth, monkeypatch):
    target = replace(choose_target(None), has_fast_bfloat16=True)
    monkeypatch.setitem(host_targets(), target.isa, target)
    w, feeds = seeded(depth, 40), {"x": seeded(23, depth), "r": seeded(23, 40)}
    (y,) = run((SIMD, {"precision": "bf16"}), Case(text_model(LAYER, w=w), feeds))
    x, w = (a.astype(ml_dtypes.bfloat16).astype(float) for a in (feeds["x"], w))
    assert_accurate(y, (exact(x) @ w + feeds["r"]).relu(), l2=5e-6)


@pytest.mark.skipif(not HAS_BFLOAT16, reason="this CPU has no bfloat16 products")
def test_bf16_rounds_only_the_weights_where_its_dot_products_are_slow(plans, monkeypatch):
    target = replace(choose_target(None), has_fast_bfloat16=False)
    monkeypatch.setitem(host_targets(), target.isa, target)
    w, feeds = seeded(4100, 40), {"x": seeded(23, 4100), "r": seeded(23, 40)}
    (y,) = run((SIMD, {"precision": "bf16"}), Case(text_model(LAYER, w=w), feeds))
    w = w.astype(ml_dtypes.bfloat16)
    assert [kernel.micro.b_storage for kernel in plans[0]] == [w.dtype]
    assert_accurate(y, (exact(feeds["x"]) @ w + feeds["r"]).relu(), l2=5e-6)


def test_bf16_without_the_instructions_warns_and_computes_in_fp32(simd, monkeypatch):
    target = choose_target(simd[1]["isa"])
    monkeypatch.setitem(
        host_targets(), target.isa, replace(target, features=target.features - BFLOAT16)
    )
    w, feeds = seeded(70, 40), {"x": seeded(3, 70), "r": seeded(3, 40)}
    with pytest.warns(UserWarning, match="computing in fp32"):
        (y,) = run((SIMD, {**simd[1], "precision": "bf16"}), Case(text_model(LAYER, w=w), feeds))
    assert_accurate(y, (exact(feeds["x"]) @ w + feeds["r"]).relu(), l2=1e-6)


@pytest.mark.parametrize(("depth", "parts"), [(8192, 8), (10_010, 7), (8209, 1), (4096, 1)])
def test_a_small_product_is_shared_along_its_long_sum(plans, depth, parts):
    model = text_model(LAYER, w=(w := seeded(depth, 10)))
    for rows in (1, 70):
        case = Case(model, feeds := {"x": seeded(rows, depth), "r": seeded(rows, 10)})
        (alone,), (shared,) = (run(SIMD, case, threads=count) for count in (1, 7))
        assert_accurate(alone, (exact(feeds["x"]) @ w + feeds["r"]).relu(), l2=1e-6)
        assert shared.tobytes() == alone.tobytes()
    assert [plan[0].batch.extent for plan in plans] == [parts, parts, 1, 1]


def test_a_long_sum_of_batched_and_fed_operands_is_split_too(simd, plans):
    graph = """(float[2,3,9000] a, float[2,20,9000] b) => (y) {
        t = Transpose<perm=[0,2,1]>(b)  y = MatMul(a, t) }"""
    a, b = seeded(2, 3, 9000), seeded(2, 20, 9000, seed=1)
    (y,) = run(simd, Case(text_model(graph), {"a": a, "b": b}))
    assert_accurate(y, exact(a) @ b.swapaxes(1, 2), l2=1e-6)
    assert [kernel.batch.extent for kernel in plans[0] if hasattr(kernel, "micro")] == [2 * 6]


@pytest.mark.parametrize("depth", [900, 1152])  # Many threads cut the second into other slices.
def test_the_thread_count_changes_no_bit(depth):
    model = text_model(LAYER, w=(w := seeded(depth, 200)))
    runs = [{"x": seeded(rows, depth), "r": seeded(rows, 200)} for rows in (1, 49, 310)]
    alone, *others = (run_each(SIMD, model, *runs, threads=count) for count in (1, 2, 3, 7, 16))
    for feeds, (y,), *shared in zip(runs, alone, *others, strict=True):
        assert_accurate(y, (exact(feeds["x"]) @ w + feeds["r"]).relu(), l2=1e-6)
        assert all(other.tobytes() == y.tobytes() for (other,) in shared)


@pytest.mark.parametrize(("other", "fusion", "kept"), [(1, True, 0), (1, False, 1), (0, True, 1)])
def test_subnormals_count_as_zeros_only_in_a_layer_beside_ordinary_weights(other, fusion, kept):
    graph = """(float[1,1] x) => (product, biased, scaled) {
        product = MatMul(x, w)  p = MatMul(x, zeros)  biased = Add(p, w)  scaled = Mul(x, w) }"""
    w, x = np.float32([[2.0**-140, other]]), np.float32([[2.0**100]])
    case = Case(text_model(graph, w=w, zeros=0 * w), {"x": x})
    product, biased, scaled = (y[0].tolist() for y in run(SIMD, case, fusion=fusion))
    assert product == [kept * 2.0**-40, other * 2.0**100]
    assert biased == [kept * 2.0**-140, other]
    assert scaled == [2.0**-40, other * 2.0**100]
