"""Steps that add elementwise operators, views and reductions to a graph."""

import math

import numpy as np

from tests.differential.graph import RUNS, fixed, require

erf = np.vectorize(math.erf, otypes=[float])
_CURVES = {
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Erf": erf,
    "Gelu": lambda x: x / 2 * (1 + erf(x / math.sqrt(2))),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Softplus": lambda x: np.logaddexp(x, 0),
}
_BENDS = {"Relu": lambda x: np.maximum(x, 0), "Neg": np.negative, "Abs": abs, "Identity": np.array}
_PAIRS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum}


def choose(g, table):
    return g.random.choice(list(table.items()))


def any_axis(g, x):
    require(x.rank)
    return g.random.randrange(-x.rank, x.rank)


def partner(g, x):
    """Something that broadcasts with `x`: another value, itself, or new data."""
    if g.chance(0.5):
        others = [y for y in g.values if y.dtype == x.dtype and y.lengths == x.lengths]
        return g.random.choice([x, *others])
    lengths = []
    for length in x.lengths[g.random.randint(0, x.rank) * g.chance(0.6) :]:
        if length == fixed(1) and g.chance(0.3):
            length = g.length((2, 3, 17))
        elif g.chance(0.1):  # Broadcast in some runs only.
            length = tuple(g.random.choice((1, n)) for n in length)
        lengths.append(fixed(1) if g.chance(0.25) else length)
    return g.data(lengths, x.dtype)


def unary(g, x):
    if x.is_float and g.chance(0.6):
        return g.apply(*choose(g, _CURVES), x, rounds=True)
    if x.is_float and x.is_exact and g.chance(0.2):
        return g.apply(*choose(g, {"Floor": np.floor, "Round": np.rint, "Sign": np.sign}), x)
    if g.chance(0.2):
        return g.apply("Clip", np.clip, x, g.constant(-1, x.dtype), g.constant(2, x.dtype))
    return g.apply(*choose(g, _BENDS), x)


def binary(g, x):
    return g.apply(*choose(g, _PAIRS), *g.random.sample([x, partner(g, x)], 2))


def division(g, x):
    divisor = g.apply("Add", np.add, g.apply("Abs", abs, partner(g, x)), g.constant(1, x.dtype))
    if x.is_float:
        return g.apply("Div", np.divide, x, divisor, rounds=True)
    return g.apply(
        *choose(g, {"Div": lambda a, b: (a - np.fmod(a, b)) // b, "Mod": np.mod}), x, divisor
    )


def selection(g, x):
    left = x if x.is_exact else g.data(x.lengths, x.dtype)
    right = partner(g, left)
    require(right.is_exact)
    flags = g.apply(*choose(g, {"Less": np.less, "Equal": np.equal}), left, right, dtype=bool)
    return g.apply("Where", np.where, flags, x, partner(g, x), dtype=x.dtype)


def cast(g, x):
    codes = {np.float32: 1, np.int32: 6, np.int64: 7, np.float64: 11}

    def to(value, dtype, code):
        return g.apply("Cast", lambda a: a.astype(dtype), value, dtype=dtype, to=code)

    require(x.is_exact)
    if g.chance(0.5):  # Through a type that loses something.
        x = to(x, *choose(g, {np.float16: 10, bool: 9, np.int16: 5}))
    return to(x, *choose(g, codes))


def permuted(g, x, order):
    return g.apply("Transpose", lambda a: a.transpose(order), x, perm=order)


def transpose(g, x):
    require(x.rank)
    return permuted(g, x, g.random.sample(range(x.rank), x.rank))


def reshaped(g, x, lengths):
    shape = g.given([[length[run] for length in lengths] for run in range(RUNS)], constant=0.9)
    return g.apply("Reshape", np.reshape, x, shape, allowzero=1)


def reshape(g, x):
    axis, lengths = any_axis(g, x) % x.rank, x.lengths
    if axis and g.chance(0.5):
        lengths[axis - 1 : axis + 1] = [tuple(np.multiply(*lengths[axis - 1 : axis + 1]))]
    elif axis and g.chance(0.3):
        lengths[axis - 1 : axis + 1] = lengths[axis], lengths[axis - 1]
    else:
        require(x.rank < 5)
        factors = [n for n in (1, 2, 3, 4, 8) if not any(size % n for size in lengths[axis])]
        factor = g.random.choice(factors)
        parts = [fixed(factor), tuple(size // factor for size in lengths[axis])]
        lengths[axis : axis + 1] = g.random.sample(parts, 2)
    return reshaped(g, x, lengths)


def reshape_by_shape(g, x):
    """Back to its shape, or to that reversed, by way of one axis."""
    shape = g.apply("Shape", lambda a: np.array(a.shape), x, dtype=np.int64)
    require(x.rank)
    if g.chance(0.5):
        shape = g.apply("Gather", np.take, shape, g.constant(np.arange(x.rank)[::-1]))
    flat = unary(g, g.apply("Flatten", lambda a: a.reshape(1, a.size), x, axis=0))
    return g.apply("Reshape", np.reshape, flat, shape, allowzero=1)


def stretch(g, x):
    require(x.rank < 5)
    axis = g.random.randint(0, x.rank)
    x = g.apply("Unsqueeze", lambda a, _: np.expand_dims(a, axis), x, g.steering([axis]))
    counts = g.steering([g.random.choice((1, 1, 2, 3)) for _ in range(x.rank)])
    if g.chance(0.5):
        return g.apply("Tile", np.tile, x, counts)
    shape = g.steering([3 if n == axis else 1 for n in range(x.rank)])
    return g.apply("Expand", lambda a, s: a * np.ones(s, a.dtype), x, shape)


def cut(g, x):
    axis, step = any_axis(g, x), g.random.choice((1, 1, 2, 3, -1, -2))
    start = g.random.choice((0, 1, 2, -5) if step > 0 else (-1, 2**63 - 1, 9))
    end = g.random.choice((-1, 6, 17, 2**63 - 1) if step > 0 else (0, -(2**63)))
    part = (slice(None),) * (axis % x.rank) + (slice(start, end, step),)
    return g.apply(
        "Slice", lambda a, *_: a[part], x, *(g.steering([n]) for n in (start, end, axis, step))
    )


def concat(g, x):
    axis, pieces = any_axis(g, x), [x]
    for _ in range(g.random.randint(1, 2)):
        lengths = x.lengths
        lengths[axis] = g.length()
        other = g.data(lengths, x.dtype) if g.chance(0.5) else x
        pieces.append(unary(g, other) if g.chance(0.5) else other)
    g.random.shuffle(pieces)
    return g.apply("Concat", lambda *arrays: np.concatenate(arrays, axis), *pieces, axis=axis)


def split(g, x):
    axis = any_axis(g, x)
    sizes = g.given([[n // 2, n - n // 2] for n in x.lengths[axis]], constant=0.9)
    halves = g.apply("Split", lambda a, s: np.split(a, s[:1], axis), x, sizes, axis=axis)
    return g.random.choice(halves)


def pad(g, x):
    mode = g.random.choice(("constant", "constant", "edge", "reflect", "wrap"))
    require(x.rank)
    widths = [[g.random.choice((0, 0, 1, 2)) for _ in range(2)] for _ in range(x.rank)]
    for length, pair in zip(x.lengths, widths, strict=True):
        if mode != "constant" and min(length) <= max(pair):
            pair[:] = 0, 0
    pads = g.steering(np.ravel(widths, "F"))
    return g.apply("Pad", lambda a, _: np.pad(a, widths, mode), x, pads, mode=mode)


def gather(g, x):
    axis = any_axis(g, x)
    lengths = [g.length() for _ in range(g.random.randint(0, 1 + (x.rank < 4)))]
    indices = g.positions(lengths, x.lengths[axis])
    return g.apply("Gather", lambda a, i: np.take(a, i, axis), x, indices, axis=axis)


def reduced(g, x, kind, axes, keep):
    function = {"Sum": np.sum, "Max": np.max, "Min": np.min, "Mean": np.mean}[kind]
    require(kind == "Sum" or all(min(x.lengths[axis]) for axis in axes))

    def reduce(a, _):
        return function(a, tuple(axes), keepdims=keep)

    rounds = kind == "Mean"
    return g.apply(f"Reduce{kind}", reduce, x, g.steering(axes), rounds=rounds, keepdims=int(keep))


def reduction(g, x):
    require(x.rank)
    axes = g.random.sample(range(x.rank), g.random.randint(1, min(x.rank, 2)))
    kind = g.random.choice(("Sum", "Max", "Min", "Mean" if x.is_float else "Sum"))
    result = reduced(g, x, kind, axes, g.chance(0.7))
    return g.apply("Sub", np.subtract, x, result) if g.chance(0.4) else result


def ordering(g, x):
    axis = any_axis(g, x)
    if g.chance(0.5):
        return g.apply("CumSum", lambda a, _: a.cumsum(axis), x, g.constant(axis))
    require(x.is_exact)
    return g.apply("ArgMax", lambda a: a.argmax(axis, keepdims=True), x, dtype=np.int64, axis=axis)


def softmax(g, x, axis=None):
    require(x.is_float)
    axis = any_axis(g, x) if axis is None else axis

    def function(a):
        powers = np.exp(a - a.max(axis, keepdims=True, initial=-np.inf))
        return powers / powers.sum(axis, keepdims=True)

    if g.chance(0.7):
        return g.apply("Softmax", function, x, rounds=True, axis=axis)
    shifted = g.apply("Sub", np.subtract, x, reduced(g, x, "Max", [axis], True))
    powers = g.apply("Exp", np.exp, shifted, rounds=True)
    return g.apply("Div", np.divide, powers, reduced(g, powers, "Sum", [axis], True))


def norm(g, x):
    """Layer normalisation as exporters spell it, or with dropped axes its look-alike."""
    require(x.is_float and x.rank)
    if g.chance(0.3):

        def function(a, scale):
            return (
                (a - a.mean(-1, keepdims=True)) / np.sqrt(a.var(-1, keepdims=True) + 0.25) * scale
            )

        require(min(x.lengths[-1]))
        scale = g.data(x.lengths[-1:], x.dtype)
        return g.apply("LayerNormalization", function, x, scale, rounds=True, epsilon=0.25)
    axes, keep = [-1 if g.chance(0.6) else any_axis(g, x)], g.chance(0.7)
    centred = g.apply("Sub", np.subtract, x, reduced(g, x, "Mean", axes, keep))
    variance = reduced(g, g.apply("Mul", np.multiply, centred, centred), "Mean", axes, keep)
    spread = g.apply("Sqrt", np.sqrt, g.apply("Add", np.add, variance, g.constant(0.25, x.dtype)))
    return g.apply("Div", np.divide, centred, spread)


STEPS = {
    unary: 5,
    binary: 7,
    division: 1,
    selection: 1,
    cast: 1,
    transpose: 3,
    reshape: 3,
    reshape_by_shape: 1,
    stretch: 1,
    cut: 2,
    concat: 2,
    split: 1,
    pad: 2,
    gather: 1,
    reduction: 3,
    ordering: 1,
    softmax: 1,
    norm: 2,
}
