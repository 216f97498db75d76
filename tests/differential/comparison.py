"""Builds the graph for a seed, and holds each way of running it to NumPy's values."""

import random

import numpy as np

from tests.differential import anchors, basics
from tests.differential.graph import RUNS, Graph, fixed
from tests.harness.error_bounds import assert_within_bounds
from tests.harness.guard_pages import run_guarded

_TOLERANCE = 1e-4
_SIDES = (1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 28)


def _start(g):
    """The first value, and the steps that suit it."""
    batch, kind = g.length((1, 1, 1, 2, 3)), g.random.randrange(3)
    if kind == 0:
        sides = [g.length(_SIDES) for _ in range(g.random.choice((1, 2, 2, 2, 2, 3)))]
        lengths, steps = (
            [batch, fixed(g.random.choice(anchors.CHANNELS)), *sides],
            anchors.IMAGE_STEPS,
        )
    elif kind == 1:
        lengths = [batch] * g.random.randint(0, 2) + [g.length(), g.length(varies=0.2)]
        steps = anchors.TOKEN_STEPS
    else:
        lengths, steps = [g.length() for _ in range(g.random.randint(0, 4))], {anchors.matmul: 2}
    g.values.append(g.data(lengths, constant=0))
    return basics.STEPS | steps


def random_graph(seed):
    """The graph and its outputs: all that nothing uses, and a few more."""
    g, steps = Graph(random.Random(seed)), None
    while steps is None:
        steps = g.attempt(_start)
    tips = g.values[:]
    for _ in range(g.random.randint(2, 7)):
        result = None
        while result is None:
            (step,) = g.random.choices([*steps], [*steps.values()])
            result = g.attempt(step, tips[-1] if g.chance(0.75) else g.random.choice(tips))
        tips.append(result)
    used = {name for node in g.nodes for name in node.input}
    return g, [x for x in g.values[1:] if x.name not in used or g.chance(0.07)]


def compare(seed, setup):
    g, outputs = random_graph(seed)
    session = setup.open(g.model(outputs), threads=1 + seed % 3)
    for run in range(RUNS):
        results = run_guarded(session, g.feeds(run), at_end=run != 1)
        for found, output in zip(results, outputs, strict=True):
            judge(found, output, run, f"{setup.name}, {output.name} in run {run}")


def judge(found, output, run, where):
    wanted = output.arrays[run]
    assert (found.dtype, found.shape) == (output.dtype, wanted.shape), where
    if output.is_exact:
        np.testing.assert_array_equal(found, wanted, where)
        return
    np.testing.assert_allclose(found, wanted, 0, _TOLERANCE * output.magnitude, False, where)
    assert_within_bounds(found, output.bounded(run), where)
