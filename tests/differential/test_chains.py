"""The quick mode of the deep chains, and the cases that random ones would rarely meet."""

import subprocess
import sys

import numpy as np
import pytest

from mortise.providers.compiled import compiling
from tests.differential import chains
from tests.differential.chains import QUICK_SIDES, Chain, random_chain
from tests.harness import SIMD
from tests.harness.setups import Setup

SMALL_AND_LARGE = (1, 3, 5, 3), (1, 3, 359, 641)


@pytest.mark.soak
def test_chains_at_full_size_give_numpys_values():
    options = ["--chains", "--count", "20", "--setups", "simd"]
    done = subprocess.run(
        [sys.executable, "-m", "tests.differential", *options], capture_output=True, text=True
    )
    assert done.stdout == "20 tried: 20 right\n", done.stdout + done.stderr


@pytest.mark.parametrize("seed", range(6))
def test_random_chains_give_numpys_values_on_simd(seed):
    random_chain(seed, QUICK_SIDES, depths=(6, 8, 12)).check(Setup(SIMD))


def test_code_compiled_for_a_small_image_serves_a_large_one(provider, compilations):
    c = Chain(0, [(1, 3, 5, 3), (1, 3, 1080, 1920)])
    for _ in range(4):
        chains.scramble(c, [0, 1, 3, 2])
    c.check(Setup(provider))
    assert len(compilations) == 1


@pytest.mark.soak
def test_lengths_may_depend_on_hundreds_of_slices():
    c = Chain(0, [(1, 1, 1, 61), (1, 1, 1, 4099)])
    for _ in range(150):
        for count, start, step in ((3, 1, 2), (2, 0, 3)):
            chains.copy_along(c, 3, count)
            chains.cut(c, 3, start, chains.END, step)
    c.check(Setup(SIMD))


@pytest.mark.parametrize("step", [chains.END, -chains.END])
def test_a_step_may_overflow_where_it_is_never_taken(provider, step):
    c = Chain(0, SMALL_AND_LARGE)
    chains.cut(c, 2, 1, step, step)
    c.check(Setup(provider))


def test_sizes_that_would_overflow_a_division_get_other_code(provider, compilations):
    c = Chain(0, SMALL_AND_LARGE)
    chains.scramble(c, [0, 1, 3, 2])
    chains.cut(c, 2, 1, chains.END, 2**46)
    session = Setup(provider).open(c.model())
    for x, wanted, count in zip(c.feeds["x"], c.arrays, (1, 3), strict=True):
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], wanted)
        assert len(compilations) == count


def test_a_chain_may_have_each_of_its_views_stored(monkeypatch):
    monkeypatch.setattr(compiling, "NESTING_LIMIT", 0)
    random_chain(3, QUICK_SIDES, depths=(12,)).check(Setup(SIMD))


def test_a_stride_that_is_a_minimum_is_not_taken_for_a_broadcast(provider):
    c = Chain(0, [(1, 2, 32, 3), (1, 1, 64, 5)])
    shortest = c.node("Min", c.lengths([2]), c.lengths([3]))
    flat = c.node("Reshape", c.tip, [-1])
    rows = c.node("Reshape", flat, c.node("Concat", [64], shortest, axis=0))
    c.advance(c.node("Slice", rows, [0], [1], [1]), lambda x: x.reshape(64, -1)[:, :1])
    c.check(Setup(provider))
