"""Deep chains of views over images of realistic size, with NumPy's values beside them.

Each step keeps the axes `[batch, channels, height, width]`, and takes its lengths from `Shape`
as an exported model would. So one model serves for all runs, whose sizes differ widely.
"""

import operator
import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.harness.error_bounds import (
    Bounded,
    assert_within_bounds,
    exact,
    sum_of_products,
    winograd,
)
from tests.harness.guard_pages import run_guarded

SIDES = (1080, 1920), (720, 1280), (1087, 1913), (1021, 769), (299, 4099), (1024, 1024)
QUICK_SIDES = (359, 641), (499, 503), (127, 2053)
_SMALL_SIDES = (1, 2, 3, 5, 8, 16, 17)
_DEPTHS = (3, 4, 6, 8, 12, 20, 50)
_MOST_CHANNELS = 12
_TOLERANCE = 1e-4
END = 2**63 - 1


class Chain:
    """A model under construction. `tip` names its newest value, which is `arrays` in the runs."""

    def __init__(self, seed, shapes):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.constants = [], []
        self.arrays = [self.numbers.integers(-99, 100, s).astype(np.float32) for s in shapes]
        self.feeds = {"x": self.arrays}
        self.tip = "x"
        self.errors = None
        """Once a step has rounded: for each run, a bound on the error of each element."""
        self._first_size = max(x.size for x in self.arrays)

    def constant(self, values, dtype=np.int64):
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def given(self, arrays):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = arrays
        return name

    def node(self, op_type, *inputs, **attributes):
        """Inputs are names, or else the integers of a constant."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op_type, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def lengths(self, axes):
        return self.node("Gather", self.node("Shape", self.tip), axes)

    def advance(self, tip, function):
        """Take a step that does not round, so each element's error moves with the element."""
        self.tip, self.arrays = tip, list(map(function, self.arrays))
        if self.errors:
            self.errors = [abs(function(error)) for error in self.errors]

    def bounded(self):
        if not self.errors:
            return list(map(exact, self.arrays))
        return list(map(Bounded, self.arrays, self.errors))

    def compute(self, tip, function, *others):
        """Take a step that rounds. `function` takes and returns `Bounded` values."""
        results = list(map(function, self.bounded(), *others))
        self.tip = tip
        self.arrays, self.errors = [x.value for x in results], [x.error for x in results]

    def apply(self, op_type, function, *inputs, **attributes):
        self.advance(self.node(op_type, self.tip, *inputs, **attributes), function)

    @property
    def growth(self):
        return max(x.size for x in self.arrays) / self._first_size

    @property
    def shortest_side(self):
        return min(min(x.shape[2:]) for x in self.arrays)

    def model(self):
        def declared(name, arrays):
            lengths = zip(*(x.shape for x in arrays), strict=True)
            shape = [n[0] if len(set(n)) == 1 else None for n in lengths]
            return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

        inputs = [declared(*feed) for feed in self.feeds.items()]
        outputs = [onnx.ValueInfoProto(name=self.tip)]
        graph = helper.make_graph(self.nodes, "chain", inputs, outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)

    def check(self, setup):
        session = setup.open(self.model())
        for run, wanted in enumerate(self.arrays):
            feeds = {name: arrays[run] for name, arrays in self.feeds.items()}
            (found,) = run_guarded(session, feeds, at_end=run != 1)
            where = f"{setup.name}, run {run} on {feeds['x'].shape}"
            assert found.shape == wanted.shape, where
            allowed = _TOLERANCE * np.abs(wanted).max() if self.errors else 0
            wrong = np.count_nonzero(~(np.abs(found - wanted) <= allowed))
            assert not wrong, f"{where}: {wrong} of {wanted.size} are wrong"
            if self.errors:
                assert_within_bounds(found, Bounded(wanted, self.errors[run]), where)


def scramble(c, order=None):
    """A transpose that is read in the old shape, which no two divisions undo."""
    order = order or c.random.choice(([0, 1, 3, 2], [0, 1, 3, 2], c.random.sample(range(4), 4)))
    turned = c.node("Transpose", c.tip, perm=order)
    c.advance(
        c.node("Reshape", turned, c.node("Shape", c.tip)),
        lambda x: x.transpose(order).reshape(x.shape),
    )


def turn(c):
    c.apply("Transpose", lambda x: x.swapaxes(2, 3), perm=[0, 1, 3, 2])


def regroup(c):
    c.apply("Reshape", lambda x: x.reshape(x.swapaxes(2, 3).shape), c.lengths([0, 1, 3, 2]))


def cut(c, axis, start, end, step):
    part = (slice(None),) * axis + (slice(start, end, step),)
    c.apply("Slice", lambda x: x[part], [start], [end], [axis], [step])


def flip(c):
    cut(c, c.random.randint(1, 3), -1, -END, -1)


def crop(c):
    if c.shortest_side > 2:
        cut(c, c.random.randint(2, 3), 1, c.random.choice((-1, END)), 1)


def pad(c):
    modes = ["constant", "edge", "wrap"] + ["reflect"] * (c.shortest_side > 2)
    mode = c.random.choice(modes)
    widths = [(0, 0), (0, 0), *(c.random.choices((0, 1, 2), k=2) for _ in range(2))]
    c.apply("Pad", lambda x: np.pad(x, widths, mode), np.ravel(widths, "F"), mode=mode)


def copy_along(c, axis, count):
    counts = [count if n == axis else 1 for n in range(4)]
    c.apply("Tile", lambda x: np.tile(x, counts), counts)


def tile(c):
    """Copies side by side, thinned out again unless there is room for them."""
    axis, count = c.random.randint(2, 3), c.random.randint(2, 3)
    copy_along(c, axis, count)
    if c.growth > 1.2:
        cut(c, axis, 0, END, c.random.randint(count, 3))


def repeat(c):
    """Every row twice, then two rows of every four or six."""
    doubled = c.node("Expand", c.node("Unsqueeze", c.tip, [3]), [1, 1, 1, 2, 1])
    shape = c.node("Mul", c.node("Shape", c.tip), [1, 1, 2, 1])
    c.advance(c.node("Reshape", doubled, shape), lambda x: x.repeat(2, 2))
    cut(c, 2, 1, END, 3 if c.growth > 2 else 2)


def _pad_to_multiple(c, side):
    lengths = c.lengths([2, 3])
    count = c.node("Div", c.node("Add", lengths, [side - 1]), [side])
    missing = c.node("Sub", c.node("Mul", count, [side]), lengths)
    c.apply(
        "Pad",
        lambda x: np.pad(x, [(0, 0), (0, 0), *((0, -n % side) for n in x.shape[2:])]),
        c.node("Concat", [0] * 6, missing, axis=0),
    )


def shuffle_pixels(c):
    """Into the channels, or back out of them if there are many."""
    channels = c.arrays[0].shape[1]
    if channels % 4 == 0:
        mode = c.random.choice(("DCR", "CRD"))
        split, order = {
            "DCR": ((2, 2, channels // 4), (0, 3, 4, 1, 5, 2)),
            "CRD": ((channels // 4, 2, 2), (0, 1, 4, 2, 5, 3)),
        }[mode]

        def to_space(x):
            n, _, h, w = x.shape
            return x.reshape(n, *split, h, w).transpose(order).reshape(n, -1, 2 * h, 2 * w)

        c.apply("DepthToSpace", to_space, blocksize=2, mode=mode)
    elif 4 * channels <= _MOST_CHANNELS:

        def to_depth(x):
            n, _, h, w = x.shape
            blocks = x.reshape(n, channels, h // 2, 2, w // 2, 2).transpose(0, 3, 5, 1, 2, 4)
            return blocks.reshape(n, -1, h // 2, w // 2)

        _pad_to_multiple(c, 2)
        c.apply("SpaceToDepth", to_depth, blocksize=2)


def partition(c):
    """Square windows one after the other, read in the old shape."""
    side = c.random.choice((2, 7, 8))
    _pad_to_multiple(c, side)
    down, across = (c.node("Div", c.lengths([axis]), [side]) for axis in (2, 3))
    split = c.node("Concat", [-1], down, [side], across, [side], axis=0)
    windows = c.node("Transpose", c.node("Reshape", c.tip, split), perm=[0, 1, 3, 2, 4])

    def function(x):
        blocks = x.reshape(-1, x.shape[2] // side, side, x.shape[3] // side, side)
        return blocks.swapaxes(2, 3).reshape(x.shape)

    c.advance(c.node("Reshape", windows, c.node("Shape", c.tip)), function)


def roll(c):
    axis = c.random.randint(2, 3)
    pieces = [c.node("Slice", c.tip, [a], [b], [axis]) for a, b in ((1, END), (0, 1))]
    c.advance(c.node("Concat", *pieces, axis=axis), lambda x: np.roll(x, -1, axis))


def gather(c):
    axis = c.random.randint(1, 3)
    length = c.lengths(axis)
    places = c.node("Mod", c.node("Mul", c.node("Range", 0, length, 1), 11), length)
    c.apply(
        "Gather",
        lambda x: x.take(np.arange(x.shape[axis]) * 11 % x.shape[axis], axis),
        places,
        axis=axis,
    )


def negate(c):
    """Keeps the views on its two sides apart until they are fused."""
    c.apply("Neg", np.negative)


VIEWS = {
    scramble: 12,
    turn: 2,
    regroup: 3,
    flip: 2,
    crop: 1,
    pad: 2,
    tile: 2,
    repeat: 1,
    shuffle_pixels: 2,
    partition: 1,
    roll: 1,
    gather: 1,
    negate: 3,
}


def _add_residual(c, source):
    """Gives the newest value an epilogue that reads an earlier one through more views."""
    result, values = c.tip, c.bounded()
    c.tip, c.arrays, c.errors = source
    for _ in range(c.random.randint(0, 4)):
        c.random.choice((scramble, scramble, flip))(c)
    c.compute(c.node("Add", c.tip, result), operator.add, values)


def multiply(c):
    """Through a few columns and back, on either side."""
    source, on_left = (c.tip, c.arrays, c.errors), c.random.random() < 0.3
    lengths = [x.shape[2 if on_left else 3] for x in c.arrays]
    for shapes in ([(n, 8) for n in lengths], [(8, n) for n in lengths]):
        factors = [c.numbers.normal(0, s[0] ** -0.5, s).astype(np.float32) for s in shapes]
        if on_left:
            factors = [x.T.copy() for x in factors]
            c.compute(c.node("MatMul", c.given(factors), c.tip), lambda x, a: exact(a) @ x, factors)
        else:
            c.compute(c.node("MatMul", c.tip, c.given(factors)), operator.matmul, factors)
    _add_residual(c, source)


def convolve(c):
    source = c.tip, c.arrays, c.errors
    channels, side = c.arrays[0].shape[1], c.random.choice((1, 3))
    weights = c.numbers.normal(0, 0.2, (channels, channels, side, side)).astype(np.float32)

    def function(x, filters):
        padded, (h, w) = np.pad(x, [(0, 0)] * 2 + [(side // 2,) * 2] * 2), x.shape[2:]
        return sum(
            np.einsum("fc,nchw->nfhw", filters[..., i, j], padded[..., i : i + h, j : j + w])
            for i, j in np.ndindex(side, side)
        )

    tip = c.node("Conv", c.tip, c.constant(weights, np.float32), pads=[side // 2] * 4)
    algorithm = sum_of_products if side == 1 else winograd
    c.compute(tip, lambda x: algorithm(function, x, weights))
    _add_residual(c, source)


def reduce(c):
    kind = c.random.choice(("ReduceMax", "ReduceMean"))
    axes = c.random.choice(((1,), (2,), (3,), (2, 3)))
    tip = c.node("Add", c.tip, c.node(kind, c.tip, axes))

    def greatest(x):
        return x.max(axes, keepdims=True)

    if kind == "ReduceMean":
        c.compute(tip, lambda x: x + x.mean(axes))
    elif c.errors:
        c.compute(tip, lambda x: x + x.rearranged(greatest))
    else:
        c.advance(tip, lambda x: x + greatest(x))


def softmax(c):
    axis = c.random.randint(1, 3)
    c.apply("Div", lambda x: x / 64, c.constant(64, np.float32))
    c.compute(c.node("Softmax", c.tip, axis=axis), lambda x: x.softmax(axis))


def random_chain(seed, sides=SIDES, depths=_DEPTHS):
    """At one large size, or with symbolic sizes at a small one, the large one, and another."""
    pick = random.Random(seed)
    channels, large = pick.choice((1, 2, 3, 3)), pick.choice(sides)
    shapes = [(1, channels, *large)]
    if pick.random() < 0.75:
        small = (1, channels, *pick.choices(_SMALL_SIDES, k=2))
        shapes = [small, *shapes, (pick.randint(1, 2), channels, large[1] // 7, large[0] // 5)]
    c = Chain(seed, shapes)
    kinds = list(VIEWS) if pick.random() < 0.5 else [scramble, *pick.sample(list(VIEWS), 3)]
    steps = pick.choices(kinds, [VIEWS[kind] for kind in kinds], k=pick.choice(depths))
    for _ in range(pick.choice((0, 1, 1, 2))):
        steps.insert(
            pick.randint(0, len(steps)), pick.choice((multiply, convolve, reduce, softmax))
        )
    for step in [scramble, *steps]:
        step(c)
    return c
