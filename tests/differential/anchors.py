"""Steps that add matrix products, attention, convolutions and pools to a graph."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.differential.basics import binary, permuted, reshaped, softmax, unary
from tests.differential.graph import fixed, number_of, require

CHANNELS = (1, 2, 3, 4, 8, 12, 16, 17, 24, 32, 48, 64, 65)


def swapped(g, x):
    return permuted(g, x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def linear(g, x, columns):
    weights = g.data([x.lengths[-1], columns], x.dtype, constant=0.8, terms=max(x.lengths[-1]))
    y = g.apply("MatMul", np.matmul, x, weights)
    return (
        g.apply("Add", np.add, y, g.data([columns], x.dtype, constant=0.9)) if g.chance(0.5) else y
    )


def matmul(g, x):
    require(x.rank)
    if g.chance(0.4):  # Products of one left side may be merged.
        columns = g.length(varies=0.1)
        products = [
            linear(g, x, columns if g.chance(0.7) else g.length())
            for _ in range(g.random.randint(1, 3))
        ]
        return products[-1]
    require(x.rank > 1)
    if g.chance(0.15):
        return g.apply("MatMul", np.matmul, x, swapped(g, x))
    batch = [fixed(1) if g.chance(0.3) else n for n in x.lengths[:-2]][g.random.randint(0, 1) :]
    on_left, turned = g.chance(0.3), g.chance(0.4)
    depth = x.lengths[-2 if on_left else -1]
    matrix = [depth, g.length()][:: -1 if on_left != turned else 1]
    other = g.data([*batch, *matrix], x.dtype, terms=max(depth))
    other = swapped(g, other) if turned else other
    return g.apply("MatMul", np.matmul, *((other, x) if on_left else (x, other)))


def gemm(g, x):
    require(x.rank == 2 and x.is_float)
    turn_a, turn_b, columns = int(g.chance(0.3)), int(g.chance(0.5)), g.length()
    depth = x.lengths[1 - turn_a]
    b = g.data([depth, columns][:: -1 if turn_b else 1], x.dtype, terms=max(depth))

    def function(a, b, c):
        return (a.T if turn_a else a) @ (b.T if turn_b else b) / 2 + c

    c = g.data([columns], x.dtype)
    return g.apply("Gemm", function, x, b, c, transA=turn_a, transB=turn_b, alpha=0.5)


def attention(g, x):
    require(x.is_float and x.rank in (2, 3, 4))
    if x.rank == 3 and g.chance(0.6):
        return _attention_layer(g, x)
    *batch, _, features = x.lengths
    count = g.length()
    shared = [fixed(1) if g.chance(0.15) else length for length in batch]
    keys = g.data([*shared, count, features], x.dtype, constant=0.2, terms=max(features))
    return _attend(
        g, x, swapped(g, keys), g.data([*shared, count, g.length()], x.dtype, constant=0.2)
    )


def _attention_layer(g, x):
    heads, features = g.random.choice((1, 2, 3)), g.random.choice((1, 4, 16, 17))
    width, split = fixed(heads * features), [*x.lengths[:2], fixed(heads), fixed(features)]
    queries, keys, values = (
        permuted(g, reshaped(g, linear(g, x, width), split), order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    y = permuted(g, _attend(g, queries, keys, values), [0, 2, 1, 3])
    return reshaped(g, y, [*x.lengths[:2], width])


def _attend(g, queries, keys, values):
    def number(value):
        return g.constant(value, queries.dtype)

    if g.chance(0.3):
        queries, keys = (g.apply("Mul", np.multiply, x, number(0.5)) for x in (queries, keys))
    scores = g.apply("MatMul", np.matmul, queries, keys)
    if g.chance(0.5):
        scores = g.apply("Div", np.divide, scores, number(4))
    if g.chance(0.3):
        lengths = [fixed(1) if g.chance(0.4) else length for length in scores.lengths]
        seen = g.apply(
            "Greater", np.greater, g.data(lengths, queries.dtype), number(-1), dtype=bool
        )
        scores = g.apply("Where", np.where, seen, scores, number(-50), dtype=queries.dtype)
    if g.chance(0.4):
        scores = g.random.choice((binary, binary, unary))(g, scores)
    weights = softmax(g, scores, -1 if g.chance(0.9) else -2)
    if g.chance(0.3):
        is_nan = g.apply("IsNaN", np.isnan, weights, dtype=bool)
        weights = g.apply("Where", np.where, is_nan, number(0), weights, dtype=queries.dtype)
    return g.apply("MatMul", np.matmul, weights, values)


def _window(g, x, *, dilates=True):
    """The attributes of a sliding window, most often one of the usual ones."""
    require(x.is_float and x.rank in (3, 4, 5))
    rank, pick = x.rank - 2, g.random.choice
    if g.chance(0.6):
        size, stride = pick((1, 3, 3, 3, 5)), pick((1, 1, 1, 2))
        lists = [size] * rank, [stride] * rank, [1] * rank, [size // 2 * g.chance(0.8)] * 2 * rank
    else:
        sizes = [pick((1, 2, 3, 4, 7)) for _ in range(rank)]
        steps = ([pick((1, 1, 2, 3)) if wanted else 1 for _ in sizes] for wanted in (True, dilates))
        lists = sizes, *steps, [g.random.randrange(size) for size in sizes * 2]
    return dict(zip(("kernel_shape", "strides", "dilations", "pads"), lists, strict=True))


def _patches(x, outside, kernel_shape, strides, dilations, pads):
    """`[batch, channels, *positions, *taps]`"""
    widths = [(0, 0), (0, 0), *np.reshape(pads, (2, -1)).T]
    reach = (np.array(kernel_shape) - 1) * dilations + 1
    require(0 not in x.shape[2:])
    padded = np.pad(x, widths, constant_values=outside)
    windows = sliding_window_view(padded, reach, tuple(range(2, x.ndim)))
    return windows[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]


def _correlate(x, weights, groups, window):
    rank = x.ndim - 2
    axes = [1, *range(-rank, 0)], list(range(1, 2 + rank))
    pairs = zip(
        np.split(_patches(x, 0, **window), groups, 1), np.split(weights, groups), strict=True
    )
    return np.moveaxis(np.concatenate([np.tensordot(a, b, axes) for a, b in pairs], -1), -1, 1)


def _filters(g, x, window):
    channels = number_of(x.lengths[1])
    require(channels)
    groups = g.random.choice([1, 1, 1, channels, *(n for n in (2, 3) if channels % n == 0)])
    each = g.random.choice((1, 1, 1, 2) if groups == channels > 1 else CHANNELS)
    return groups, each, channels // groups, list(map(fixed, window["kernel_shape"]))


def convolution(g, x):
    window = _window(g, x)
    groups, each, depth, taps = _filters(g, x, window)
    terms = depth * np.prod(window["kernel_shape"])
    weights = g.data(
        [fixed(groups * each), fixed(depth), *taps], x.dtype, constant=0.9, terms=terms
    )
    biases = [g.data([fixed(groups * each)], x.dtype, constant=0.9)] if g.chance(0.6) else []

    def function(a, w, *b):
        return _correlate(a, w, groups, window) + np.reshape(sum(b), (-1, *[1] * len(taps)))

    # Transformed convolutions round even small whole numbers.
    return g.apply("Conv", function, x, weights, *biases, rounds=True, group=groups, **window)


def transposed_convolution(g, x):
    window = _window(g, x)
    groups, each, depth, taps = _filters(g, x, window)
    weights = g.data([x.lengths[1], fixed(each), *taps], x.dtype, constant=0.9, terms=4 * depth)
    sizes, strides, dilations, pads = map(np.array, window.values())

    def function(a, w):
        require(0 not in a.shape[2:])
        lengths = (np.array(a.shape[2:]) - 1) * strides + 1
        y = np.zeros((len(a), groups * each, *(lengths + (sizes - 1) * dilations)))
        grouped = a.reshape(len(a), groups, depth, *a.shape[2:])
        for tap in np.ndindex(*sizes):
            part = y[:, :, *map(slice, tap * dilations, tap * dilations + lengths, strides)]
            matrices = w[:, :, *tap].reshape(groups, depth, each)
            part += np.einsum("ngd...,gde->nge...", grouped, matrices).reshape(part.shape)
        before, after = pads.reshape(2, -1)
        require(all(before + after < y.shape[2:]))
        return y[:, :, *map(slice, before, y.shape[2:] - after)]

    return g.apply("ConvTranspose", function, x, weights, rounds=True, group=groups, **window)


def pool(g, x):
    window = _window(g, x, dilates=False)
    taps = tuple(range(2 - x.rank, 0))
    if g.chance(0.5):
        return g.apply("MaxPool", lambda a: _patches(a, -np.inf, **window).max(taps), x, **window)

    def average(a):
        return _patches(a, 0, **window).sum(taps) / _patches(np.ones_like(a), 0, **window).sum(taps)

    return g.apply("AveragePool", average, x, rounds=True, **window)


IMAGE_STEPS = {convolution: 30, transposed_convolution: 4, pool: 6}
TOKEN_STEPS = {matmul: 16, gemm: 4, attention: 10}
