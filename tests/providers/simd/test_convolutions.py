import numpy as np
import pytest

from mortise.providers.simd.kernels.toom_cook import MOST_POINTS, Transform
from mortise.providers.simd.planning import patches
from tests.harness import SIMD, Case, node_case, open_session, run, run_each, seeded, text_model
from tests.providers.simd.expected import convolution, distance, names


def layer(weights, **attributes):
    return node_case(
        "Conv", seeded(*[1] * weights.ndim), weights, constants=[1], **attributes
    ).model


def points(kernels):
    return [kernel.points for kernel in kernels if type(kernel).__name__ == "Patches"]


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
        assert distance(y, convolution(feeds["x0"], weights, **attributes)) < 1e-5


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
            pairs = zip(transform.spread([*map(Number, data)]), transform.filter_matrix() @ kernel)  # noqa: B905
            found = [x.value for x in transform.gather([a * b for a, b in pairs])]
            np.testing.assert_allclose(found, np.correlate(data, kernel), atol=1e-12)


@pytest.mark.parametrize("poison", [np.inf, np.nan])
@pytest.mark.parametrize(("shape", "group"), [((32, 32, 3, 3), 1), ((32, 2, 1, 1), 16)])
def test_a_value_that_is_not_finite_reaches_only_its_own_outputs(plans, poison, shape, group):
    weights, clean = seeded(*shape), seeded(1, 32, 12, 12)
    x = clean.copy()
    x[0, 5, 6, 6] = poison
    session = open_session(SIMD, layer(weights, group=group))
    before, found, after = (session.run(None, {"x0": each})[0] for each in (clean, x, clean))
    np.testing.assert_allclose(found, convolution(x, weights, group=group), 1e-4, 1e-4)
    assert len(plans) == 2
    assert before.tobytes() == after.tobytes()


def test_sizes_too_small_for_winograd_run_directly(plans):
    weights = seeded(512, 512, 3)
    session = open_session(SIMD, layer(weights, pads=[1, 1]))
    for length, programs in ((200, 1), (1, 2)):
        x = seeded(1, 512, length)
        assert (
            distance(session.run(None, {"x0": x})[0], convolution(x, weights, pads=[1, 1])) < 1e-5
        )
        assert len(plans) == programs
    assert (points(plans[0]), points(plans[1])) == ([8], [])


def test_the_allowance_goes_to_the_layer_that_saves_most_per_byte(plans, monkeypatch):
    graph = """(float[1,32,64,64] x) => (y, z) {
        small = MaxPool<kernel_shape=[4,4], strides=[4,4]>(x)
        z = Conv(small, w)  y = Conv(x, w) }"""
    monkeypatch.setattr(patches, "_ALLOWANCE", 36 * 32 * 32 * 4)
    run(SIMD, Case(text_model(graph, w=seeded(32, 32, 3, 3)), {"x": seeded(1, 32, 64, 64)}))
    (transformed,) = (k for k in plans[0] if points([k]) > [1])
    assert transformed.axes[0].output.extent == 62


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((20, 3, 7, 7), {"pads": [3, 3, 3, 3], "strides": [2, 2]}),
        ((24, 4, 3, 3), {"pads": [1, 1, 1, 1], "strides": [2, 2], "group": 6}),
        ((21, 1, 3, 3), {"pads": [1, 0, 1, 2], "strides": [1, 2], "group": 21}),
        ((32, 1, 5), {"pads": [6, 6], "dilations": [3], "group": 32}),
    ],
)
def test_stems_narrow_groups_and_depthwise(simd, shape, attributes):
    weights, channels = seeded(*shape), shape[1] * attributes.get("group", 1)
    sizes = [(2, 9, 37), (1, 3, 2)]
    runs = [
        {"x0": seeded(batch, channels, *lengths[4 - len(shape) :])} for batch, *lengths in sizes
    ]
    for feeds, (y,) in zip(runs, run_each(simd, layer(weights, **attributes), *runs), strict=True):
        assert distance(y, convolution(feeds["x0"], weights, **attributes)) < 1e-6


def test_padding_and_a_prologue_reach_no_memory(simd, plans):
    graph = """(float[n,h,w,12] x) => (y) {
        t = Transpose<perm=[0,3,1,2]>(x)  e = Neg(t)  p = Pad(e, pads)
        c = Conv<strides=[2,2], pads=[1,0,0,0]>(p, w)  y = Transpose<perm=[0,2,3,1]>(c) }"""
    w, x = seeded(24, 12, 3, 3), seeded(2, 10, 23, 12)
    model = text_model(graph, w=w, pads=[0, 0, 0, 1, 0, 0, 2, 1])
    (y,) = run(simd, Case(model, {"x": x}))
    wanted = convolution(-x.transpose(0, 3, 1, 2), w, pads=[1, 1, 2, 1], strides=[2, 2])
    assert distance(y, wanted.transpose(0, 2, 3, 1)) < 1e-6
    assert names(plans[0])[0] == "Patches"


@pytest.mark.parametrize(("value", "pads"), [(1.0, [0, 0, 1, 0, 0, 1]), (0.0, [0, 0, 1, 0, 0, -2])])
def test_padding_that_is_not_zeros_or_that_crops_stays_apart(value, pads):
    graph = "(float[1,4,9] x) => (y) { p = Pad(x, pads, value)  y = Conv<pads=[0,2]>(p, w) }"
    w, x = seeded(5, 4, 3), seeded(1, 4, 9)
    (y,) = run(SIMD, Case(text_model(graph, w=w, pads=pads, value=np.float32(value)), {"x": x}))
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1)], constant_values=value)[..., : 10 + pads[-1]]
    assert distance(y, convolution(padded, w, pads=[0, 2])) < 1e-6


def test_the_thread_count_changes_no_bit():
    case = Case(layer(seeded(80, 64, 3, 3), pads=[1, 1, 1, 1]), {"x0": seeded(1, 64, 30, 30)})
    (alone,), *shared = (run(SIMD, case, threads=count) for count in (1, 2, 5, 16))
    assert all(y.tobytes() == alone.tobytes() for (y,) in shared)


@pytest.mark.parametrize(("stride", "dilation", "threads"), [(1, 2, 3), (2, 1, 1)])
def test_a_depthwise_convolution_runs_in_bands_with_its_neighbours(
    simd, plans, stride, dilation, threads
):
    attributes = {
        "pads": [2, 1, 1, 1],
        "strides": [stride] * 2,
        "dilations": [dilation, 1],
        "group": 44,
    }
    spelled = ", ".join(f"{name}={value}" for name, value in attributes.items())
    graph = f"""(float[n,h,w,12] x) => (y) {{
        t = Transpose<perm=[0,3,1,2]>(x)  e = Conv(t, expand)  r = Relu(e)
        d = Conv<{spelled}>(r, middle)  p = Conv(d, project)  y = Transpose<perm=[0,2,3,1]>(p) }}"""
    given = {
        "expand": seeded(44, 12, 1, 1),
        "middle": seeded(44, 1, 3, 3),
        "project": seeded(9, 44, 1, 1),
    }
    runs = [{"x": seeded(*shape, 12)} for shape in ((2, 61, 23), (3, 2, 5), (1, 30, 800))]
    results = run_each(simd, text_model(graph, **given), *runs, threads=threads)
    (bands,) = (kernel for kernel in plans[0] if names([kernel]) == ["Bands"])
    assert bands.expand
    assert bands.project
    for feeds, (y,) in zip(runs, results, strict=True):
        wide = np.maximum(convolution(feeds["x"].transpose(0, 3, 1, 2), given["expand"]), 0)
        wanted = convolution(convolution(wide, given["middle"], **attributes), given["project"])
        assert distance(y, wanted.transpose(0, 2, 3, 1)) < 1e-6
