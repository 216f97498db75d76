import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness import SIMD, check, node_case, seeded
from tests.ops.checking import check_each, refused


def spread(x, weights, group, strides, dilations, extras):
    """The definition: each input adds a copy of the filters, scaled by it, to the output."""
    lengths = (np.array(x.shape[2:]) - 1) * strides + (np.array(weights.shape[2:]) - 1) * dilations
    y = np.zeros((len(x), group, weights.shape[1], *(lengths + 1 + extras)), np.float32)
    for channel, *at in np.ndindex(x.shape[1:]):
        for tap in np.ndindex(weights.shape[2:]):
            place = np.multiply(at, strides) + np.multiply(tap, dilations)
            term = np.outer(x[:, channel, *at], weights[channel, :, *tap])
            y[:, channel // (x.shape[1] // group), :, *place] += term
    return y.reshape(len(x), -1, *y.shape[3:])


@settings(max_examples=settings.default.max_examples // 5)
@given(st.data(), st.integers(1, 3), st.sampled_from([(1, 2, 3), (2, 2, 1), (3, 1, 1), (2, 1, 16)]))
def test_conv_transpose_follows_its_definition(data, rank, layout):
    def each(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    group, channels, filters = layout
    x, weights = (
        seeded(2, group * channels, *each(3, 4)),
        seeded(group * channels, filters, *each(1, 4)),
    )
    strides, dilations, befores, afters = each(1, 3), each(1, 3), each(0, 1), each(0, 1)
    extras = [extra % stride for extra, stride in zip(each(0, 2), strides, strict=True)]
    bias = seeded(group * filters)
    whole = spread(x, weights, group, strides, dilations, extras) + bias.reshape(-1, *[1] * rank)
    kept = [slice(a, -b or None) for a, b in zip(befores, afters, strict=True)]
    case = node_case(
        *("ConvTranspose", x, weights, bias),
        constants=data.draw(st.sampled_from([(), (1, 2)])),
        group=group,
        strides=strides,
        dilations=dilations,
        output_padding=extras,
        pads=befores + afters,
    )
    check(SIMD, case, whole[:, :, *kept])


def test_padding_that_follows_from_the_wanted_shape(provider):
    x, weights = seeded(1, 3, 5), seeded(3, 2, 3)
    whole = spread(x, weights, 1, [2], [2], [0])  # 13 long, of which 10 are wanted.

    def case(**padding):
        return node_case(
            "ConvTranspose", x, weights, constants=[1], strides=[2], dilations=[2], **padding
        )

    check_each(
        provider,
        (case(auto_pad="SAME_UPPER"), whole[..., 1:-2]),
        (case(auto_pad="SAME_LOWER"), whole[..., 2:-1]),
        (case(output_shape=[10]), whole[..., 2:-1]),
    )


def test_same_padding_adds_nothing_where_the_kernel_is_shorter_than_the_stride():
    x, weights = seeded(1, 2, 4), seeded(2, 3, 2)
    check(SIMD, node_case("ConvTranspose", x, weights, strides=[3], auto_pad="SAME_UPPER"))


def test_no_phase_multiplies_by_taps_that_it_lacks():
    """Times a zero that stood in for a tap, the infinity would spread NaN."""
    x, weights = seeded(1, 1, 3, 4), seeded(1, 16, 3, 3)
    x[0, 0, 1, 1] = np.inf
    case = node_case("ConvTranspose", x, weights, constants=[1], strides=[2, 2], pads=[1] * 4)
    check(SIMD, case, spread(x, weights, 1, [2, 2], [1, 1], [0, 0])[..., 1:-1, 1:-1])


def test_col2im_adds_overlapping_blocks(provider):
    attributes = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    check(provider, node_case("Col2Im", seeded(2, 12, 15), [5, 6], [3, 2], **attributes))


def test_shapes_that_do_not_fit_are_errors():
    refused(node_case("ConvTranspose", seeded(1, 3, 5), seeded(2, 2, 3)), "channels .* 3 and 2")
    x, weights = seeded(1, 1, 3), seeded(1, 1, 3)
    refused(node_case("ConvTranspose", x, weights, strides=[2], output_shape=[9]), "cannot give 9")
    refused(node_case("ConvTranspose", x, weights, strides=[2], output_padding=[2]), "less than")
    refused(node_case("Col2Im", seeded(1, 4, 5), [3, 3], [2, 2]), r"not \[1, 4, 4\]")
