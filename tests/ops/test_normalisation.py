import numpy as np
import pytest

from tests.harness import SIMD, Case, check, node_case, seeded, text_model
from tests.ops.checking import by_reference, check_each, floats, refused

X = seeded(2, 6, 3, 5)
SCALE, BIAS, MEAN = (seeded(6, seed=n) for n in range(3))
VARIANCE = seeded(6, seed=3) ** 2


def standardised(x, axes, epsilon=1e-5):
    x = x.astype(float)
    return floats((x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon))


def by_channel(values):
    return values[:, None, None]


def test_norms_of_each_kind(provider):
    groups = standardised(X.reshape(2, 2, -1), 2).reshape(X.shape)
    check_each(
        provider,
        node_case("LayerNormalization", X, seeded(3, 5), seeded(3, 5, seed=1), axis=2, outputs=3),
        node_case("InstanceNormalization", X, SCALE, BIAS),
        node_case("BatchNormalization", X, SCALE, BIAS, MEAN, VARIANCE),
        (
            node_case("GroupNormalization", X, SCALE, BIAS, num_groups=2),
            groups * by_channel(SCALE) + by_channel(BIAS),
        ),
        (node_case("MeanVarianceNormalization", X), standardised(X, (0, 2, 3), 0)),
        node_case("LpNormalization", X, axis=1, p=1),
        node_case("LRN", X, size=3, alpha=0.5),
        by_reference(node_case("LRN", X, size=4, alpha=0.5, beta=0.6)),
    )


def test_a_large_mean_does_not_swallow_the_variance():
    x, ones = seeded(1, 2, 64) + 1000, np.ones(2, np.float32)
    case = node_case("GroupNormalization", x, ones, 0 * ones, num_groups=1)
    check(SIMD, case, standardised(x, (1, 2)), atol=1e-3)


def test_a_norm_of_equal_float64_values_is_zero(provider):
    x = np.repeat(1e11 * seeded(4, 3, 1, dtype=float), 1000, 2)
    cases = (
        node_case("LayerNormalization", x, np.ones(1000)),
        node_case("InstanceNormalization", x, np.ones(3), np.zeros(3)),
        node_case("MeanVarianceNormalization", x, axes=[2]),
    )
    check_each(provider, *((case, np.zeros(x.shape)) for case in cases), atol=0)


def test_group_norm_scaled_whole_groups_before_opset_21():
    groups = standardised(X.reshape(2, 2, -1), 2) * SCALE[:2, None] + BIAS[:2, None]
    case = node_case("GroupNormalization", X, SCALE[:2], BIAS[:2], num_groups=2, opset=18)
    check(SIMD, case, groups.reshape(X.shape))


@pytest.mark.parametrize(
    "settings", [{"training_mode": 1, "outputs": 3}, {"opset": 9, "outputs": 5}], ids=str
)
def test_a_batch_norm_in_training_uses_the_batch(settings):
    mean, variance = X.mean((0, 2, 3)), X.var((0, 2, 3))
    y = standardised(X, (0, 2, 3)) * by_channel(SCALE) + by_channel(BIAS)
    outputs = y, 0.75 * MEAN + 0.25 * mean, 0.75 * VARIANCE + 0.25 * variance
    outputs += mean, (variance + 1e-5) ** -0.5
    case = node_case(
        "BatchNormalization", X, SCALE, BIAS, MEAN, VARIANCE, momentum=0.75, **settings
    )
    check(SIMD, case, *outputs[: settings["outputs"]])


def test_a_batch_norm_of_opset_7_may_treat_each_pixel_apart():
    scale, bias, mean, root = (seeded(6, 3, 5, seed=n) for n in range(4))
    case = node_case("BatchNormalization", X, scale, bias, mean, root**2, spatial=0, opset=7)
    check(SIMD, case, (X - mean) / np.sqrt(root**2 + 1e-5) * scale + bias)


def test_lp_normalisation_at_the_ends_of_the_range():
    x = floats([[3e30, 4e30], [3e-30, -4e-30], [0, 0]])
    check(SIMD, node_case("LpNormalization", x), floats([[0.6, 0.8], [0.6, -0.8], [0, 0]]))


@pytest.mark.parametrize("keep", [0, 1])
def test_a_look_alike_of_layer_norm_keeps_its_own_meaning(provider, keep):
    """Without `keepdims`, the rows' means of a square matrix broadcast along the columns."""
    graph = f"""(float[5,5] x) => (y) {{
        mean = ReduceMean<axes=[-1], keepdims={keep}>(x)
        centred = Sub(x, mean)
        squares = Pow(centred, two)
        variance = ReduceMean<axes=[-1], keepdims={keep}>(squares)
        padded = Add(variance, epsilon)
        deviation = Sqrt(padded)
        y = Div(centred, deviation)
    }}"""
    x = seeded(5, 5)
    centred = x - x.mean(1, keepdims=keep)
    model = text_model(graph, 17, two=floats(2), epsilon=floats(1e-5))
    expected = centred / np.sqrt((centred**2).mean(1, keepdims=keep) + 1e-5)
    check(provider, Case(model, {"x": x}), expected)


def test_softmaxes_along_one_axis(provider):
    powers = np.exp(X) / np.exp(X).sum(1, keepdims=True)
    check_each(
        provider,
        (node_case("Softmax", X + 200, axis=1), powers),
        (node_case("LogSoftmax", X, axis=1), np.log(powers)),
        (node_case("Hardmax", floats([[1, 3, 3], [2, 0, 1]])), floats([[0, 1, 0], [1, 0, 0]])),
    )


def test_softmaxes_flattened_their_trailing_axes_before_opset_13(provider):
    powers = np.exp(X) / np.exp(X).sum((1, 2, 3), keepdims=True)
    check_each(
        provider,
        (node_case("Softmax", X, opset=11), powers),
        (node_case("LogSoftmax", X, opset=11), np.log(powers)),
        (node_case("Hardmax", X, axis=2, opset=11), floats(X.max((2, 3), keepdims=True) == X)),
    )


def test_log_softmax_keeps_a_probability_just_below_one():
    x = floats([[0, -30, -30], [1, 1, -np.inf]])
    expected = floats([[-2 * np.exp(-30), -30, -30], [-np.log(2), -np.log(2), -np.inf]])
    check(SIMD, node_case("LogSoftmax", x), expected, atol=0)


@pytest.mark.parametrize("opset", [12, 13, 22])
def test_losses_weigh_and_ignore_classes(opset):
    scores, labels = seeded(2, 6, 3), np.int64([[0, 5, -1], [2, -1, 2]])
    logs = scores - np.log(np.exp(scores).sum(1, keepdims=True))
    weights = VARIANCE[labels] * (labels >= 0)
    losses = -np.take_along_axis(logs, labels[:, None], 1)[:, 0] * weights
    common = {"ignore_index": -1, "opset": opset}
    check_each(
        SIMD,
        (
            node_case("SoftmaxCrossEntropyLoss", scores, labels, VARIANCE, **common),
            losses.sum() / weights.sum(),
        ),
        (
            node_case(
                "NegativeLogLikelihoodLoss", logs, labels, VARIANCE, reduction="none", **common
            ),
            losses,
        ),
    )


def test_parameters_of_the_wrong_shape_are_errors():
    refused(node_case("LayerNormalization", seeded(1, 4), seeded(3, 4)), "the scale has the shape")
    refused(node_case("GroupNormalization", X, SCALE, BIAS, num_groups=4), "cannot form 4 groups")


def test_mean_variance_normalisation_does_not_depend_on_the_scale():
    x = np.float32([[1e-9, 3e-9], [5, 5]])
    check(SIMD, node_case("MeanVarianceNormalization", x, axes=[1]), np.float32([[-1, 1], [0, 0]]))


def test_parameters_for_each_channel_have_to_be_vectors():
    refused(node_case("InstanceNormalization", X, SCALE[None], BIAS), "not rank 1")
    refused(node_case("BatchNormalization", X, SCALE, BIAS, MEAN[None], VARIANCE), r"not \[6\]")
