import numpy as np

from tests.harness import node_case, seeded
from tests.ops.checking import check_each


def test_a_fused_convolution_adds_and_then_activates(provider):
    operands = seeded(2, 4, 7, 5), seeded(6, 2, 3, 3), seeded(6), seeded(2, 6, 7, 5, seed=1)
    activations = {"Relu": 0, "Tanh": 0, "Sigmoid": 0, "LeakyRelu": 1, "HardSigmoid": 2, "Clip": 2}
    cases = [
        node_case(
            "FusedConv",
            *operands[: 2 + number % 3],
            domain="com.microsoft",
            group=2,
            pads=[1] * 4,
            activation=name,
            activation_params=[0.25, 0.5][:count] or None,
        )
        for number, (name, count) in enumerate(activations.items())
    ]
    check_each(provider, *cases)


def test_a_group_norm_in_either_layout(provider):
    x, scale, bias = seeded(2, 5, 3, 12), seeded(12), seeded(12, seed=1)
    groups = x.astype(float).reshape(2, 15, 4, 3)
    centred = groups - groups.mean((1, 3), keepdims=True)
    y = (centred / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)).reshape(x.shape)
    y = np.float32(y * scale + bias)

    def case(image, **given):
        return node_case("GroupNorm", image, scale, bias, domain="com.microsoft", groups=4, **given)

    check_each(
        provider,
        (case(x, activation=1), y / (1 + np.exp(-y))),
        (case(x.transpose(0, 3, 1, 2), activation=0, channels_last=0), y.transpose(0, 3, 1, 2)),
    )
