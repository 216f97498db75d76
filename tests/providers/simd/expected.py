"""Expected values in float64, computed with NumPy alone."""

import itertools
from functools import partial

import numpy as np

from tests.harness import node_case, seeded
from tests.harness.error_bounds import sum_of_products, winograd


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


def direct_convolution(x, weights, **attributes):
    return sum_of_products(partial(convolution, **attributes), x, weights)


def winograd_convolution(x, weights, **attributes):
    return winograd(partial(convolution, **attributes), x, weights)
