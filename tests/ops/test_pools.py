import itertools
import math

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.harness import SIMD, Case, check, node_case, seeded, text_model
from tests.ops.checking import check_each, floats, refused


@st.composite
def geometries(draw):
    rank = draw(st.integers(1, 3))

    def each(low, high, count=rank):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    attributes = {"kernel_shape": each(1, 3), "strides": each(1, 3), "dilations": each(1, 2)}
    mode = draw(st.sampled_from(["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]))
    if mode == "NOTSET":
        attributes |= {"pads": each(0, 2, 2 * rank), "ceil_mode": draw(st.integers(0, 1))}
    elif mode != "VALID":  # Beyond these, onnxruntime departs from the specification.
        attributes |= {"strides": each(1, 2), "dilations": [1] * rank}
    return each(5, 8), attributes | {"auto_pad": mode}


def axis_windows(length, axis, rank, attributes):
    """By the specification's formulas, each window's coordinates; and the padded range."""
    taps, stride, dilation = (attributes[n][axis] for n in ("kernel_shape", "strides", "dilations"))
    reach = (taps - 1) * dilation + 1
    before, after = attributes.get("pads", [0] * 2 * rank)[axis::rank]
    if attributes["auto_pad"].startswith("SAME"):
        count = math.ceil(length / stride)
        padding = max((count - 1) * stride + reach - length, 0)
        before = padding // 2 if attributes["auto_pad"] == "SAME_UPPER" else math.ceil(padding / 2)
        after = padding - before
    else:
        rounded = math.ceil if attributes.get("ceil_mode") else math.floor
        count = rounded((length + before + after - reach) / stride) + 1
        count -= attributes.get("ceil_mode", 0) and (count - 1) * stride >= length + before
    starts = range(-before, count * stride - before, stride)
    return [range(start, start + reach, dilation) for start in starts], length + after


@settings(max_examples=settings.default.max_examples // 5)
@given(geometries())
def test_pools_and_convolutions_slide_as_specified(geometry):
    image, attributes = geometry
    x, weights = seeded(1, 2, *image), seeded(1, 2, *attributes["kernel_shape"])
    axes, ends = zip(
        *(axis_windows(n, i, len(image), attributes) for i, n in enumerate(image)), strict=True
    )
    shape = tuple(map(len, axes))
    best, mean, padded_mean, norm = np.zeros((4, 1, 2, *shape), np.float32)
    winners, convolved = np.zeros(best.shape, np.int64), np.zeros((1, 1, *shape), np.float32)
    numbers = np.arange(x.size).reshape(x.shape)
    for channel, *at in np.ndindex(2, *shape):
        points = np.array(
            list(itertools.product(*(axis[i] for axis, i in zip(axes, at, strict=True))))
        )
        inside = ((points >= 0) & (points < image)).all(1)
        assume(inside.any())
        values, here = x[0, channel, *points[inside].T], (0, channel, *at)
        best[here], mean[here], norm[here] = values.max(), values.mean(), np.linalg.norm(values, 3)
        padded_mean[here] = values.sum() / (points < ends).all(1).sum()
        winners[here] = numbers[0, channel, *points[inside][values.argmax()]]
        convolved[0, 0, *at] += values @ weights[0, channel].ravel()[inside]
    rows = [
        (node_case("MaxPool", x, outputs=2, **attributes), best, winners),
        (node_case("AveragePool", x, **attributes), mean),
        (node_case("AveragePool", x, count_include_pad=1, **attributes), padded_mean),
        (node_case("LpPool", x, p=3, **attributes), norm),
    ]
    if not attributes.pop("ceil_mode", 0):
        rows.append((node_case("Conv", x, weights, **attributes), convolved))
    check_each(SIMD, *rows)


def test_pools_of_each_kind(provider):
    x, window = (
        seeded(2, 3, 7, 9),
        {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]},
    )
    check_each(
        provider,
        node_case("MaxPool", x, outputs=2, storage_order=1, **window),
        node_case("MaxPool", seeded(1, 2, 7, 9, dtype=np.int8), outputs=2, **window),
        node_case("AveragePool", x, ceil_mode=1, **window),
        node_case("LpPool", x, **window),
        (node_case("GlobalLpPool", x, p=1), abs(x).sum((2, 3), keepdims=True)),
        node_case("GlobalMaxPool", x),
        node_case("GlobalAveragePool", x),
    )


def test_zeros_padded_before_a_max_pool_take_part(provider):
    graph = """(float[1,1,n] x) => (y) {
        padded = Pad(x, pads)
        y = MaxPool<kernel_shape=[2]>(padded)
    }"""
    model = text_model(graph, pads=[0, 0, 1, 0, 0, 1])
    check(provider, Case(model, {"x": floats([[[-3, -1, -2]]])}), floats([[[0, -1, -1, 0]]]))


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_follows_onnxruntime(auto_pad):
    x = seeded(1, 16, 12, 9)
    dilated = {"kernel_shape": [3, 2], "dilations": [2, 3], "auto_pad": auto_pad}
    sparse = {"kernel_shape": [1, 2], "strides": [6, 5], "auto_pad": auto_pad}
    check_each(
        SIMD,
        node_case("MaxPool", x, outputs=2, **dilated),
        node_case("LpPool", x, **dilated),
        node_case("AveragePool", x, **sparse),
        node_case("Conv", x, seeded(3, 16, 1, 2), constants=[1], **sparse),
        node_case("Conv", x, seeded(16, 1, 1, 2), group=16, **sparse),
    )


def test_dilated_average_pool_keeps_the_length_with_same_padding():
    x = floats([[[1, 2, 3, 4]]])
    case = node_case("AveragePool", x, kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER")
    check(SIMD, case, floats([[[2, 2, 3, 3]]]))


def test_a_pool_has_one_window_where_the_image_is_a_little_too_short():
    x, window = seeded(1, 2, 2, 7), {"kernel_shape": [3, 3], "strides": [2, 2]}
    check_each(SIMD, node_case("MaxPool", x, **window), node_case("AveragePool", x, **window))


def test_a_window_that_steps_over_the_image_averages_to_zero():
    check(
        SIMD,
        node_case("AveragePool", seeded(1, 2, 2), kernel_shape=[2], dilations=[3], pads=[1, 1]),
    )


def test_impossible_windows_are_errors():
    refused(node_case("Conv", seeded(1, 1, 2), seeded(1, 1, 3)), "does not fit")
    refused(
        node_case("Conv", seeded(1, 1, 4), seeded(1, 1, 3), pads=[1, 1], auto_pad="VALID"), "both"
    )
    refused(node_case("GlobalMaxPool", seeded(2, 3)), "not rank 3 or more")
    refused(node_case("MaxPool", seeded(1, 1, 2), kernel_shape=[5]), "does not fit")
