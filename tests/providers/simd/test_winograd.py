import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mortise import OrtValue, record
from mortise.providers import Settings
from mortise.providers.simd.kernels.dynamic_range import WINDOW_RANGE
from mortise.providers.simd.kernels.im2col import Im2colConv
from mortise.providers.simd.kernels.toom_cook import MOST_POINTS, Transform
from mortise.providers.simd.planning import patches
from mortise.providers.simd.provider import SimdProvider
from tests.harness import SIMD, Case, open_session, run, run_each, seeded, text_model
from tests.harness.error_bounds import assert_accurate, assert_within_bounds, distance
from tests.providers.simd.expected import (
    convolution,
    direct_convolution,
    layer,
    winograd_convolution,
)

UNFUSED = "GatherPatches", "MultiplyPoints", "FinishPatches"


def points(kernels):
    return [kernel.points for kernel in kernels if isinstance(kernel, Im2colConv)]


@pytest.mark.parametrize(
    ("shape", "attributes", "inputs"),
    [
        ((40, 35, 3, 3), {"pads": [1, 1, 1, 1]}, [(2, 13, 18), (1, 4, 4), (1, 33, 7)]),
        ((32, 48, 3, 3), {"pads": [2, 0, 1, 3], "dilations": [2, 3]}, [(1, 17, 22)]),
        ((70, 32, 7), {"pads": [9, 9], "dilations": [3]}, [(2, 101), (1, 16)]),
        ((64, 32, 5), {"group": 2}, [(1, 61)]),
        ((32, 32, 2, 3, 2), {"strides": [2, 1, 1]}, [(1, 5, 9, 8)]),
    ],
)
def test_winograd_agrees_with_the_direct_sum(simd, plans, shape, attributes, inputs):
    weights, channels = seeded(*shape), shape[1] * attributes.get("group", 1)
    runs = [{"x0": seeded(batch, channels, *lengths)} for batch, *lengths in inputs]
    results = run_each(simd, layer(weights, **attributes), *runs)
    assert len(plans) == 1
    assert points(plans[0])[0] > 1
    for feeds, (y,) in zip(runs, results, strict=True):
        assert_accurate(y, winograd_convolution(feeds["x0"], weights, **attributes), l2=1e-5)


def test_a_very_long_filter_is_direct(plans):
    weights, x = seeded(32, 32, 1000), seeded(1, 32, 1200)
    (y,) = run(SIMD, Case(layer(weights), {"x0": x}))
    assert all(count == 1 for count in points(plans[0]))
    assert distance(y, convolution(x, weights)) < 1e-6


class Number:
    """A float that answers to a kernel value's methods."""

    def __init__(self, value):
        self.value = value

    def __add__(self, other):
        return Number(self.value + other.value)

    def __sub__(self, other):
        return Number(self.value - other.value)

    def __mul__(self, factor):
        return Number(self.value * factor)

    def multiply_add(self, factor, addend):
        return self * factor + addend


def test_each_transform_is_a_correlation():
    for taps in range(2, MOST_POINTS):
        for outputs in range(2, MOST_POINTS - taps + 2):
            transform = Transform(outputs, taps)
            data, kernel = seeded(transform.points, dtype=float), seeded(taps, dtype=float)
            inputs = transform.transform_input([*map(Number, data)])
            pairs = zip(inputs, transform.filter_matrix() @ kernel, strict=True)
            found = [x.value for x in transform.transform_output([a * b for a, b in pairs])]
            np.testing.assert_allclose(found, np.correlate(data, kernel), atol=1e-12)


GEOMETRIES = [
    ((40, 35, 3, 3), {"pads": [1, 1, 1, 1]}, (2, 13, 18)),
    ((32, 48, 3, 3), {"pads": [2, 0, 1, 3], "dilations": [2, 3]}, (1, 17, 22)),
    ((32, 32, 11), {"pads": [9, 9], "dilations": [2]}, (2, 101)),
    ((32, 32, 2, 3, 2), {"strides": [2, 1, 1]}, (1, 5, 9, 8)),
    ((32, 2, 3, 3), {"group": 16}, (1, 12, 12)),
    ((36, 3, 1, 1), {"group": 18}, (1, 12, 12)),
]


@pytest.mark.parametrize(("shape", "attributes", "sizes"), GEOMETRIES)
def test_an_outlier_reaches_only_its_own_outputs(simd, plans, shape, attributes, sizes):
    weights, channels = seeded(*shape), shape[1] * attributes.get("group", 1)
    clean = seeded(sizes[0], channels, *sizes[1:])
    outliers = [np.inf, np.nan, -1e9, 1e4, 1e37]
    runs = [{"x0": clean.copy()} for _ in outliers]
    for feeds, outlier in zip(runs, outliers, strict=True):
        feeds["x0"].flat[:: clean.size // 3 + 7] = outlier
    runs = [{"x0": clean}, *runs, {"x0": clean}]
    results = run_each(simd, layer(weights, **attributes), *runs)
    for feeds, (y,) in zip(runs, results, strict=True):
        with np.errstate(invalid="ignore"):
            wanted = convolution(feeds["x0"], weights, **attributes)
        assert_allclose(y, wanted, rtol=1e-4, atol=2e-4)
    assert results[0][0].tobytes() == results[-1][0].tobytes()
    assert len(plans) == 1
    (kernel,) = (kernel for kernel in plans[0] if isinstance(kernel, Im2colConv))
    assert kernel.points > 1 or kernel.bundle > 1


@pytest.mark.parametrize(("shape", "attributes", "sizes"), GEOMETRIES[:3])
def test_a_window_of_zeros_gives_exactly_zero(shape, attributes, sizes):
    weights, x = seeded(*shape), seeded(sizes[0], shape[1], *sizes[1:])
    x *= seeded(sizes[0], 1, *sizes[1:], seed=1) > 1.8
    (y,) = run(SIMD, Case(layer(weights, **attributes), {"x0": x}))
    wanted = convolution(x, weights, **attributes)
    assert 0.1 < np.mean(wanted == 0) < 0.9
    assert_array_equal(y == 0, wanted == 0)
    assert_allclose(y, wanted, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("shape", [(32, 32, 3, 3), (32, 32, 5, 5), (64, 64, 7)], ids=str)
def test_the_documented_error_bound_holds_at_the_widest_range(plans, shape):
    dense = seeded(*shape)
    flat = abs(dense).reshape(len(dense), -1)
    dominated = dense * np.float32(1e-6 + (flat == flat.max(1, keepdims=True))).reshape(shape)
    x = np.sign(seeded(1, shape[1], *[(40, 40), (1600,)][4 - len(shape)]))
    x[..., np.arange(x.shape[-1]) % 17 > 7] *= 0.99 * WINDOW_RANGE
    for weights, bound in ((dense, 1e-6), (dominated, 3e-5)):
        (y,) = run(SIMD, Case(layer(weights), {"x0": x}))
        scale = abs(weights).reshape(len(weights), -1).sum(1) * abs(x).max()
        errors = abs(y - convolution(x, weights)).reshape(len(weights), -1).max(1)
        assert points(plans[-1])[0] > 1
        assert (errors < bound * scale).all()


def test_ordinary_inputs_do_take_the_transforms():
    case = Case(layer(seeded(32, 32, 3, 3)), {"x0": np.maximum(seeded(1, 32, 26, 26), 0)})
    (auto,), (off,) = (run((SIMD, {"winograd": choice}), case) for choice in ("auto", "off"))
    wanted = convolution(case.feeds["x0"], seeded(32, 32, 3, 3))
    assert distance(off, wanted) < 3e-7 < distance(auto, wanted) < 2e-6
    for y, algorithm in ((auto, winograd_convolution), (off, direct_convolution)):
        assert_within_bounds(y, algorithm(case.feeds["x0"], seeded(32, 32, 3, 3)))


def test_sizes_too_small_for_winograd_run_directly(plans):
    weights = seeded(512, 512, 3)
    runs = [{"x0": seeded(1, 512, length)} for length in (200, 2)]
    results = run_each(SIMD, layer(weights, pads=[1, 1]), *runs)
    transformed, direct = (
        distance(y, convolution(feeds["x0"], weights, pads=[1, 1]))
        for feeds, (y,) in zip(runs, results, strict=True)
    )
    assert direct < 3e-7 < transformed < 2e-6
    algorithms = winograd_convolution, direct_convolution
    for feeds, (y,), algorithm in zip(runs, results, algorithms, strict=True):
        assert_within_bounds(y, algorithm(feeds["x0"], weights, pads=[1, 1]))
    assert list(map(points, plans)) == [[8]]


@pytest.mark.parametrize(
    "first_filter", [1, -3, 1 / 16, np.inf, 1e36], ids=["ones", "whole", "blur", "inf", "huge"]
)
def test_weights_that_do_not_suit_the_transforms_are_used_as_they_are(plans, first_filter):
    weights, x = seeded(32, 32, 3, 3), np.rint(abs(seeded(1, 32, 16, 16))) + 1
    weights[0] = first_filter
    weights[0, 1:] *= first_filter < 1e30 or np.isinf(first_filter)
    (y,) = run(SIMD, Case(layer(weights), {"x0": x}))
    assert points(plans[0]) <= [1]
    assert_allclose(y[:, 0], convolution(x, weights)[:, 0], rtol=1e-6 * (first_filter > 1e30))


def test_a_masked_filter_feels_nothing_of_the_taps_that_it_ignores():
    weights, x = seeded(32, 32, 3, 3), seeded(1, 32, 18, 18)
    weights[3, :, 1:] = x[:, :, ::2] = 0
    (y,) = run(SIMD, Case(layer(weights), {"x0": x}))
    assert_array_equal(y[0, 3, ::2], 0)
    assert_accurate(y, direct_convolution(x, weights), l2=3e-7)


@pytest.mark.parametrize(
    ("use", "is_transformed"),
    [
        ("y = Greater(c, zero)", False),
        ("r = Relu(c)  t = Transpose(r)  y = Floor(t)", False),
        ("p = MaxPool<kernel_shape=[2,2]>(c)  y = Cast<to=6>(p)", False),
        ("y = ArgMax<axis=1>(c)", False),
        ("y = QuantizeLinear(c, two)", False),
        ("s = Add(c, two)  y = Div(two, s)", False),
        ("n = Neg(two)  y = Pow(c, n)", False),
        ("z = NonZero(x)  g = Gather(c, z)  y = Sign(g)", False),
        ("y = Div(c, two)", True),
        ("l = LeakyRelu(c)  s = Sigmoid(l)  y = Softmax(s)", True),
        ("s = Shape(c)  y = Div(s, s)", True),
        ("p = Pow(c, two)  m = ReduceMean(p)  y = Div(c, m)", True),
        ("s = ReduceSum(c)  y = Reciprocal(s)", True),
        ("p = MatMul(c, c)  y = Greater(p, zero)", True),
    ],
)
def test_a_result_that_is_compared_rounded_or_divided_by_is_direct(plans, use, is_transformed):
    graph = f"(float[1,32,18,18] x) => (y, c) {{ c = Conv(x, w)  {use} }}"
    constants = {"w": seeded(32, 32, 3, 3), "zero": np.float32(0), "two": np.float32(2)}
    x = seeded(1, 32, 18, 18) * (0 if "NonZero" in use else 1)
    open_session(SIMD, text_model(graph, **constants)).run(None, {"x": x})
    assert any(count > 1 for plan in plans for count in points(plan)) == is_transformed


def test_an_infinity_does_not_repeat_an_update_in_place():
    graph = """(float[1,32,12,12] x, float[2] state) => (y, updated) {
        y = Conv(x, w)  updated = ScatterElements<reduction="add">(state, place, step) }"""
    model = text_model(graph, w=seeded(32, 32, 3, 3), place=[1], step=np.float32([1]))
    session, state = open_session(SIMD, model), OrtValue.ortvalue_from_numpy(np.float32([5, 5]))
    binding = session.io_binding()
    binding.bind_cpu_input("x", np.full((1, 32, 12, 12), np.inf, np.float32))
    binding.bind_ortvalue_input("state", state)
    binding.bind_output("y")
    binding.bind_ortvalue_output("updated", state)
    session.run_with_iobinding(binding)
    assert state.numpy().tolist() == [5, 6]


def test_the_thread_count_changes_no_bit():
    x = seeded(1, 64, 30, 30)
    x[..., 11:19, 5] = 1e6  # So that blocks mix direct patches with transformed ones.
    case = Case(layer(seeded(80, 64, 3, 3), pads=[1, 1, 1, 1]), {"x0": x})
    (alone,), *shared = (run(SIMD, case, threads=count) for count in (1, 2, 5, 16))
    assert all(y.tobytes() == alone.tobytes() for (y,) in shared)


def test_the_allowance_goes_to_the_layer_that_saves_most_per_byte(plans, monkeypatch):
    graph = """(float[1,32,64,64] x) => (y, z) {
        small = MaxPool<kernel_shape=[4,4], strides=[4,4]>(x)
        z = Conv(small, w)  y = Conv(x, w) }"""
    monkeypatch.setattr(patches, "_ALLOWANCE", 36 * 32 * 32 * 4)
    run(SIMD, Case(text_model(graph, w=seeded(32, 32, 3, 3)), {"x": seeded(1, 32, 64, 64)}))
    (transformed,) = (k for k in plans[0] if points([k]) > [1])
    assert transformed.axes[0].output.extent == 62


@pytest.mark.parametrize(
    ("shape", "attributes", "few", "many"),
    [
        ((200, 36, 3, 3), {"group": 2, "pads": [1, 1, 1, 1]}, (3, 9, 10), (1, 50, 41)),
        ((150, 70, 7), {"pads": [9, 9], "dilations": [3]}, (3, 40), (2, 500)),
    ],
)
def test_many_threads_take_a_few_patches_in_three_launches_and_get_the_same_bits(
    simd, shape, attributes, few, many
):
    weights, channels = seeded(*shape), shape[1] * attributes.get("group", 1)
    runs = [{"x0": seeded(batch, channels, *lengths)} for batch, *lengths in (few, few, many)]
    runs[1]["x0"][1, 40, 2], runs[1]["x0"][2, 3, 8] = 1e9, np.inf  # These are not transformed.
    alone, shared = (run_each(simd, layer(weights, **attributes), *runs, threads=n) for n in (1, 8))
    for (expected,), (y,) in zip(alone, shared, strict=True):
        assert_array_equal(y, expected)
    reference = winograd_convolution(runs[0]["x0"], weights, **attributes)
    assert_accurate(shared[0][0], reference, l2=1e-5)
    session = open_session(simd, layer(weights, **attributes), threads=8)
    with record(kernels=True) as recording:
        session.run(None, runs[0]), session.run(None, runs[2])
    launched = [x.kernel for x in recording.events if x.kernel in (*UNFUSED, "WinogradConv")]
    assert launched == [*UNFUSED, "WinogradConv"]


def test_a_plan_for_many_threads_has_its_own_cache_entry_but_serves_any_number():
    one, three, many = (SimdProvider(settings=Settings(threads=n)) for n in (1, 3, 16))
    assert one.fingerprint() == three.fingerprint() != many.fingerprint()
    assert one.mismatch(many.fingerprint()) is None
