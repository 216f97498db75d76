"""Working memory is given back when it is no longer needed."""

import weakref

import numpy as np
import onnxruntime
import pytest

import mortise
from mortise.providers.simd import provider
from tests.harness import SIMD, text_model

MODEL = text_model(
    "(float[n,1] x) => (y) { t = Transpose(x)  p = Add(x, t)  c = CumSum(p, axis)"
    "  y = ReduceMax<keepdims=0>(c) }",
    axis=np.int64(1),
).SerializeToString()
LARGE, SMALL = 2000, 10
ARENA_BYTES = 4 * LARGE**2


@pytest.fixture
def holds_arena(monkeypatch):
    alive, new_arena = [], provider._new_arena

    def recording(*arguments):
        block = new_arena(*arguments)
        alive.append(weakref.ref(block))
        return block

    monkeypatch.setattr(provider, "_new_arena", recording)
    return lambda: any(ref() and ref().nbytes >= ARENA_BYTES for ref in alive)


def opened(keep=True):
    options = mortise.SessionOptions()
    options.enable_cpu_mem_arena = keep
    session = mortise.InferenceSession(MODEL, options, [SIMD])

    def run(length, times=1, options=None):
        for _ in range(times):
            assert session.run(None, {"x": np.ones((length, 1), "f")}, options) == [2 * length]

    run(SMALL)
    return run


@pytest.fixture
def run(holds_arena):
    return opened()


def test_an_arena_that_stays_unused_goes_unless_large_runs_recur(run, holds_arena):
    run(LARGE, times=20)
    run(SMALL, times=20)
    assert holds_arena()
    run(SMALL, times=20)
    assert not holds_arena()
    run(LARGE)
    run(SMALL, times=40)
    assert holds_arena()


def test_without_an_arena_nothing_is_kept(holds_arena):
    run = opened(keep=False)
    run(LARGE)
    assert not holds_arena()


@pytest.mark.parametrize("package", [mortise, onnxruntime])
def test_a_run_can_ask_to_shrink(run, holds_arena, package):
    options = package.RunOptions()
    run(LARGE, options=options)
    assert holds_arena()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    run(LARGE, options=options)
    assert not holds_arena()
