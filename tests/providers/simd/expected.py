"""Answers in float64, from NumPy alone."""

import itertools

import numpy as np

from tests.harness import node_case, seeded


def distance(found, wanted):
    assert found.shape == wanted.shape
    return np.linalg.norm((found - wanted).ravel()) / np.linalg.norm(wanted.ravel())


def layer(weights, **attributes):
    return node_case(
        "Conv", seeded(*[1] * weights.ndim), weights, constants=[1], **attributes
    ).model


def names(kernels):
    return [type(kernel).__name__ for kernel in kernels]


def convolution(x, weights, *, pads=None, strides=None, dilations=None, group=1):
    rank, window = x.ndim - 2, weights.shape[2:]
    pads, strides, dilations = (
        pads or [0] * 2 * rank,
        strides or [1] * rank,
        dilations or [1] * rank,
    )
    x = np.pad(x.astype(float), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    x = x.reshape(len(x), group, -1, *x.shape[2:])
    weights = weights.astype(float).reshape(group, -1, *weights.shape[1:])
    total = 0
    for taps in itertools.product(*map(range, window)):
        axes = zip(taps, window, x.shape[3:], strides, dilations, strict=True)
        seen = [slice(t * d, n - (w - 1 - t) * d, s) for t, w, n, s, d in axes]
        total = total + np.einsum("ngc...,gfc->ngf...", x[..., *seen], weights[..., *taps])
    return total.reshape(len(x), -1, *total.shape[3:])


def softmax(scores):
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)
