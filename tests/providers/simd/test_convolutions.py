import numpy as np
import pytest

from tests.harness import SIMD, Case, run, run_each, seeded, text_model
from tests.harness.error_bounds import assert_accurate
from tests.providers.simd.expected import direct_convolution, layer, names


def as_nhwc(x):
    return x.transpose(0, 2, 3, 1)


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
        assert_accurate(y, direct_convolution(feeds["x0"], weights, **attributes), l2=1e-6)


def test_padding_and_a_prologue_reach_no_memory(simd, plans):
    graph = """(float[n,h,w,12] x) => (y) {
        t = Transpose<perm=[0,3,1,2]>(x)  e = Neg(t)  p = Pad(e, pads)
        c = Conv<strides=[2,2], pads=[1,0,0,0]>(p, w)  y = Transpose<perm=[0,2,3,1]>(c) }"""
    w, x = seeded(24, 12, 3, 3), seeded(2, 10, 23, 12)
    model = text_model(graph, w=w, pads=[0, 0, 0, 1, 0, 0, 2, 1])
    (y,) = run(simd, Case(model, {"x": x}))
    wanted = direct_convolution(-x.transpose(0, 3, 1, 2), w, pads=[1, 1, 2, 1], strides=[2, 2])
    assert_accurate(y, wanted.rearranged(as_nhwc), l2=1e-6)
    assert names(plans[0])[0] == "Im2colConv"


@pytest.mark.parametrize(("value", "pads"), [(1.0, [0, 0, 1, 0, 0, 1]), (0.0, [0, 0, 1, 0, 0, -2])])
def test_padding_that_is_not_zeros_or_that_crops_stays_apart(value, pads):
    graph = "(float[1,4,9] x) => (y) { p = Pad(x, pads, value)  y = Conv<pads=[0,2]>(p, w) }"
    w, x = seeded(5, 4, 3), seeded(1, 4, 9)
    (y,) = run(SIMD, Case(text_model(graph, w=w, pads=pads, value=np.float32(value)), {"x": x}))
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1)], constant_values=value)[..., : 10 + pads[-1]]
    assert_accurate(y, direct_convolution(padded, w, pads=[0, 2]), l2=1e-6)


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
    (bands,) = (kernel for kernel in plans[0] if names([kernel]) == ["InvertedResidual"])
    assert bands.expand
    assert bands.project
    for feeds, (y,) in zip(runs, results, strict=True):
        wide = direct_convolution(feeds["x"].transpose(0, 3, 1, 2), given["expand"]).relu()
        filtered = direct_convolution(wide, given["middle"], **attributes)
        wanted = direct_convolution(filtered, given["project"])
        assert_accurate(y, wanted.rearranged(as_nhwc), l2=1e-6)
