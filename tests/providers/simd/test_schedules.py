"""The loop schedules that only some shapes get, at sizes on both sides of their limits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mortise
from tests.harness import SIMD, Case, check, open_session, seeded, text_model
from tests.harness.running import oracle


def kernels(case):
    with mortise.record(kernels=True) as recording:
        open_session(SIMD, case.model).run(None, case.feeds)
    return [event.kernel for event in recording.events]


def case_of(nodes, is_static, constants=(), **feeds):
    def declared(name, x):
        kind = {"float32": "float", "float64": "double"}.get(x.dtype.name, x.dtype.name)
        return f"{kind}[{', '.join(str(n) if is_static else '?' for n in x.shape)}] {name}"

    inputs = ", ".join(declared(*pair) for pair in feeds.items())
    return Case(text_model(f"({inputs}) => (y) {{ {nodes} }}", **dict(constants)), feeds)


either_way = pytest.mark.parametrize("is_static", [False, True], ids=["symbolic", "static"])


@either_way
@pytest.mark.parametrize(
    ("image", "filters", "attributes"),
    [
        ((2, 3, 11, 67), (13, 3, 3, 3), "pads = [1, 0, 1, 2], strides = [2, 2]"),
        ((2, 6, 5, 29), (8, 3, 1, 1), "group = 2"),
        ((1, 1, 203), (9, 1, 10), "strides = [5]"),
        ((2, 5, 9, 35), (5, 1, 3, 3), "pads = [1, 1, 1, 1], group = 5, dilations = [2, 1]"),
        ((1, 20, 3, 70), (1, 20, 3, 5), "pads = [1, 2, 1, 2]"),
    ],
)
def test_a_lone_convolution_is_not_transposed(simd, is_static, image, filters, attributes):
    constants = {"w": seeded(*filters), "b": seeded(filters[0])}
    nodes = f"c = Conv<{attributes}>(x, w, b)  y = Relu(c)"
    case = case_of(nodes, is_static, constants, x=seeded(*image))
    check(simd, case)
    assert {"Im2colConv", "DepthwiseConv"}.isdisjoint(kernels(case))
    assert kernels(case)[-1] == ("VectorLoops" if filters[0] in (1, 5) else "Gemm")


def test_taps_that_meet_only_padding_are_dropped_for_as_long_as_they_do():
    case = case_of(
        "y = Conv<pads = [4, 4, 4, 4], dilations = [4, 4]>(x, w)",
        False,
        {"w": seeded(48, 48, 3, 3)},
        x=seeded(1, 48, 4, 3),
    )
    session, flops = open_session(SIMD, case.model), []
    for height, width in [(4, 3), (2, 4), (5, 4), (4, 5), (9, 9)]:
        feeds = {"x": seeded(1, 48, height, width)}
        with mortise.record(kernels=True) as recording:
            (y,) = session.run(None, feeds)
        assert_allclose(y, oracle(Case(case.model, feeds))[0], 1e-4, 1e-4)
        flops.append(sum(event.flops for event in recording.events) / (height * width))
    assert flops[:2] == [2 * 48 * 48] * 2


@either_way
@pytest.mark.parametrize("dtype", [np.float64, np.int32])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(7, 601, 35), (1, 50, 131), (4, 3, 64)])
def test_products_without_a_micro_kernel(simd, is_static, dtype, rows, depth, columns):
    a, b = (9 * seeded(rows, depth)).astype(dtype), (9 * seeded(depth, columns)).astype(dtype)
    check(simd, case_of("y = MatMul(a, b)", is_static, a=a, b=b), a @ b, rtol=1e-11, atol=1e-9)


@either_way
def test_points_times_a_tiny_matrix(simd, is_static):
    x, w = seeded(2051, 3), seeded(3, 4)
    case = case_of("y = MatMul(x, w)", is_static, {"w": w}, x=x)
    check(simd, case, x @ w)
    assert kernels(case) == ["VectorLoops"]


@either_way
@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
@pytest.mark.parametrize(("before", "after"), [(2, 19), (0, 3), (45, 50)])
def test_padding_with_a_tensors_own_elements(simd, is_static, mode, before, after):
    x = seeded(2, 11, 21)
    pads = {"pads": [0, 1, before, 0, 2, after]}
    wanted = np.pad(x, [(0, 0), (1, 2), (before, after)], mode)
    check(simd, case_of(f'y = Pad<mode = "{mode}">(x, pads)', is_static, pads, x=x), wanted)


@pytest.mark.parametrize(
    ("nodes", "feeds"),
    [
        ("y = Unique(x)", {"x": seeded(500)}),
        ("y = NonMaxSuppression(x, s, most)", {"x": seeded(1, 90, 4), "s": seeded(1, 1, 90)}),
    ],
)
def test_a_sort_is_not_repeated_in_the_stage_that_knows_its_count(
    nodes, feeds, tmp_path, monkeypatch
):
    monkeypatch.setenv("MORTISE_DUMP", str(tmp_path))
    case = case_of(nodes, False, {"most": [9]}, **feeds)
    open_session(SIMD, case.model).run(None, feeds)
    texts = [path.read_text() for path in sorted(tmp_path.glob("*/passes/0-lowered.txt"))]
    assert [text.count("= Sort") + text.count("= Suppression") for text in texts] == [1, 0]


@either_way
@pytest.mark.parametrize("mode", ["constant", "reflect"])
@pytest.mark.parametrize(("shape", "pads"), [((2, 5000, 1), (1500, 7)), ((9, 400, 3), (5, 1100))])
def test_padding_of_long_rows_and_of_pixels(simd, is_static, mode, shape, pads):
    x, given = seeded(*shape), {"pads": [1, pads[0], 0, 0, pads[1], 0]}
    wanted = np.pad(x, [(1, 0), pads, (0, 0)], mode)
    check(simd, case_of(f'y = Pad<mode = "{mode}">(x, pads)', is_static, given, x=x), wanted)


@either_way
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(16, 16), (17, 70), (65, 7), (5, 31)])
def test_transposes_with_ragged_squares(simd, is_static, dtype, shape):
    x = seeded(*shape).astype(dtype)
    check(simd, case_of("y = Transpose(x)", is_static, x=x), x.T, rtol=0, atol=0)


def test_a_final_reshape_is_not_a_copy():
    x, w = seeded(6, 20), seeded(20, 30)
    case = case_of("p = MatMul(x, w)  y = Reshape(p, to)", False, {"w": w, "to": [-1, 5, 6]}, x=x)
    check(SIMD, case, (x @ w).reshape(6, 5, 6))
    assert kernels(case) == ["Gemm"]


@pytest.mark.parametrize("attributes", ["group = 1", "strides = [2, 6], output_padding = [1, 5]"])
def test_a_transposed_convolution_of_one_pixel_and_then_of_more(attributes):
    weights, pixel = {"w": seeded(40, 30, 4, 4)}, seeded(2, 40, 1, 1)
    model = case_of(f"y = ConvTranspose<{attributes}>(x, w)", False, weights, x=pixel).model
    session = open_session(SIMD, model)
    for x in (pixel, seeded(1, 40, 1, 3), seeded(1, 40, 2, 2)):
        wanted = oracle(Case(model, {"x": x}))[0]
        assert_allclose(session.run(None, {"x": x})[0], wanted, 1e-4, 1e-4)


@pytest.mark.parametrize("distinct", [3, 10_000])
def test_the_largest_of_keys_in_a_narrow_range(simd, distinct):
    x = np.random.default_rng(0).integers(0, distinct, 1003)
    x[-1] = distinct  # It lies past the last whole vector.
    case = case_of("y, places = TopK(x, k)", False, {"k": [500]}, x=x)
    check(simd, case, np.sort(x)[::-1][:500])
