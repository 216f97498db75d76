"""Sums are judged against float64, and have to be as close to it as onnxruntime's are."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.harness import SIMD, Case, node_case, oracle, run, run_each, seeded, text_model, together

ULP = 2.0**-23
"""Relative to a float32 result, one unit in its last place is at most this."""
BLOCK_DRIFT = 128 * ULP / 8
"""The bound for each element, as all terms are positive. A block has 128 additions, and equal
terms are all rounded the same way: by an eighth of the block's last place on average."""


def positive(*shape, dtype=np.float32):
    """Terms of one sign, whose rounding errors do not cancel."""
    return np.random.default_rng(shape).random(shape, dtype) + dtype(0.1)


def tenths(*shape):
    """Equal terms, which are all rounded the same way."""
    return np.full(shape, 0.1, np.float32)


def error(found, exact):
    assert found.shape == exact.shape
    return np.sqrt(np.mean(np.square((found - exact) / exact)))


def as_accurate_as_onnxruntime(provider, cases, exact):
    for case, found, wanted in zip(
        cases,
        run_each(provider, cases[0].model, *(case.feeds for case in cases)),
        exact,
        strict=True,
    ):
        assert error(found[0], wanted) <= error(oracle(case)[0], wanted) + ULP
        assert_allclose(found[0], wanted, rtol=BLOCK_DRIFT)


@pytest.mark.parametrize("static", [False, True])
def test_products_do_not_drift(provider, static):
    sizes = [(3, 300_001, 5), (1, 20_000, 40), (13, 700, 130)][: 1 if static else None]
    pairs = [(make(m, k), make(k, n)) for m, k, n in sizes for make in (positive, tenths)]
    cases = [node_case("MatMul", a, b, static=static) for a, b in pairs]
    as_accurate_as_onnxruntime(provider, cases, [a.astype(float) @ b for a, b in pairs])


def test_a_product_of_doubles_does_not_drift(provider):
    a, b = np.full((2, 200_000), 0.1), np.ones((200_000, 16))
    assert_allclose(run(provider, node_case("MatMul", a, b))[0], 20_000, rtol=1e-14)


def test_a_tall_depthwise_window_does_not_drift(provider):
    case = node_case("Conv", tenths(1, 4, 9000, 2), tenths(4, 1, 9000, 1), group=4, constants=[1])
    assert_allclose(run(provider, case)[0], 9000 * float(np.float32(0.1)) ** 2, rtol=2e-6)


def test_attention_over_many_keys_does_not_drift(provider):
    cases, exact = [], []
    for queries, make in ((1, positive), (1, tenths), (5, positive), (5, tenths)):
        q, k, v = make(1, 1, queries, 8), make(1, 1, 70_001, 8), make(1, 1, 70_001, 4)
        weights = np.exp(q.astype(float) @ k.swapaxes(2, 3) / 8**0.5)
        cases.append(node_case("Attention", q, k, v, opset=23))
        exact.append(weights / weights.sum(-1, keepdims=True) @ v)
    as_accurate_as_onnxruntime(provider, cases, exact)


@pytest.mark.parametrize("axis", [0, 1])
def test_long_sums_are_within_two_units_in_the_last_place(provider, axis):
    arrays = [make(*(9, 400_003)[:: 2 * axis - 1]) for make in (positive, tenths)]
    model = node_case("ReduceSum", arrays[0], [axis], constants=[1], keepdims=0).model
    for x, (y,) in zip(
        arrays, run_each(provider, model, *({"x0": x} for x in arrays)), strict=True
    ):
        assert_allclose(y, x.sum(axis, dtype=float), rtol=2 * ULP)


@pytest.mark.parametrize("axes", [[3], [1], [2, 3], [0, 1, 2, 3]], ids=str)
def test_the_mean_of_equal_values_is_that_value(provider, axes):
    shapes = [(2, 3, 7, 11), (1, 768, 3, 5), (1, 2, 301, 1001), (3, 5, 1, 4099)]
    values = np.float32([1234.567, 0.1, -1.9999, 7.3e-5, 3.3e20, 0.7])
    arrays = [np.full(shape, value) for shape in shapes for value in values]
    model = node_case("ReduceMean", arrays[0], axes, constants=[1]).model
    for x, (y,) in zip(
        arrays, run_each(provider, model, *({"x0": x} for x in arrays)), strict=True
    ):
        assert_array_equal(y, x.flat[0])


def test_norms_of_nearly_constant_data(provider):
    model = text_model(
        """(float[n, c, 768] x) => (layer, instance) {
            layer = LayerNormalization(x, row_of_ones)
            instance = InstanceNormalization(x, ones, zeros) }""",
        row_of_ones=np.ones(768, np.float32),
        ones=np.ones(3, np.float32),
        zeros=np.zeros(3, np.float32),
    )
    flat = np.broadcast_to(1000 + 200 * positive(2, 3, 1), (2, 3, 768))
    rough = flat + seeded(2, 3, 768) / 100
    found_flat, found_rough = run_each(provider, model, {"x": flat.copy()}, {"x": rough})
    assert_array_equal(found_flat, 0)
    centred = rough - rough.mean(-1, dtype=float, keepdims=True).astype(np.float32)
    wanted = centred / np.sqrt(np.square(centred, dtype=float).mean(-1, keepdims=True) + 1e-5)
    assert_allclose(found_rough, [wanted, wanted], rtol=1e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_product_of_factors_is_rounded_once(axis):
    x = np.moveaxis(1 + seeded(100_000, 3) / 1000, 0, axis).copy()
    (found,) = run(SIMD, node_case("ReduceProd", x, [axis], constants=[1]))
    assert_allclose(found, x.prod(axis, float, keepdims=True), rtol=ULP)


def test_compensation_keeps_infinities_and_nans(provider):
    x = positive(4, 10_000)
    x[0, 5], x[1, 7000], x[2, [3, 9000]], x[3, :2] = np.inf, -np.inf, [np.inf, -np.inf], np.nan
    case = together(
        node_case("ReduceSum", x, [1], constants=[1]),
        node_case("ReduceMean", x, [1], constants=[1]),
        node_case("MatMul", x, positive(10_000, 1)),
    )
    for y in run(provider, case):
        assert_array_equal(y.ravel(), [np.inf, -np.inf, np.nan, np.nan])


def test_a_folded_sum_does_not_drift(provider):
    model = text_model("() => (y) { y = ReduceSum(x, axes) }", x=tenths(100_000, 2), axes=[0])
    assert_allclose(run(provider, Case(model, {}))[0], 10_000, rtol=1e-7)
