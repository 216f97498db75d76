"""A compiled stage is data, which another process can load and run."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mortise.providers.simd import provider
from mortise.providers.simd.native import jit
from tests.harness import SIMD, open_session, seeded, text_model

LOADER = """
import pickle, sys
import mortise
from mortise.providers.compiled.workspace import Workspace
from mortise.providers.simd.native import jit
from mortise.providers.simd.native.pool import shared_pool
from mortise.providers.simd.program import SimdProgram
from mortise.providers.tensors import HOST

shared_pool()
del jit.compiled  # From here on, all code has to come from the image.
image, runs = pickle.load(sys.stdin.buffer)
program = SimdProgram(image, 2, Workspace("loaded", HOST, HOST.allocate, sys.maxsize, 64))
results = []
for symbols, inputs in runs:
    try:
        with mortise.record(kernels=True) as recording:
            outputs = program.run(symbols, inputs, [None] * len(image.output_names))
        results.append((outputs, recording.events))
    except mortise.InvalidArgument as error:
        results.append(str(error))
pickle.dump(results, sys.stdout.buffer)
"""

WEIGHTS = {"table": seeded(50, 40), "w": seeded(40, 72) / 6, "b": seeded(72)}
EMBEDDING = text_model(
    """(int64[n] ids) => (y) {
        [lookup] e = Gather(table, ids)  p = MatMul(e, w)  q = Add(p, b)  y = Softmax(q) }""",
    **WEIGHTS,
)


@pytest.fixture
def image_of(monkeypatch):
    """The image that a session builds for its first run."""
    images, load = [], provider.SimdProgram
    monkeypatch.setattr(provider, "SimdProgram", lambda *a: images.append(a[0]) or load(*a))

    def build(model, feeds):
        open_session(SIMD, model).run(None, feeds)
        return images.pop()

    return build


def run_elsewhere(image, *inputs):
    """For models with one input, whose first length is the only symbol."""
    runs = [((len(x),), [x]) for x in inputs]
    finished = subprocess.run(
        [sys.executable, "-c", LOADER],
        input=pickle.dumps((image, runs)),
        capture_output=True,
        cwd=Path(__file__).parents[3],
    )
    assert finished.returncode == 0, finished.stderr.decode()
    return pickle.loads(finished.stdout)


def test_another_process_runs_an_image_at_new_sizes_with_its_checks_and_profile(image_of):
    image = image_of(EMBEDDING, {"ids": np.arange(5)})
    assert image.microkernels
    batches = [np.arange(3), np.arange(700) * 7 % 50]
    failure, *results = run_elsewhere(image, np.array([1, 50, 2]), *batches)
    assert failure.startswith("Gather 'lookup': an index is out of range")
    for ids, ((y,), events) in zip(batches, results, strict=True):
        powers = np.exp(WEIGHTS["table"][ids].astype(float) @ WEIGHTS["w"] + WEIGHTS["b"])
        assert_allclose(y, powers / powers.sum(axis=1, keepdims=True), rtol=1e-4)
        assert sum(event.flops for event in events) == 2 * len(ids) * 40 * 72


def test_another_process_runs_a_quantised_product(image_of):
    random = np.random.default_rng(0)
    w, x = (
        random.integers(-128, 128, (128, 40), np.int8),
        random.integers(0, 256, (23, 128), np.uint8),
    )
    model = text_model("(uint8[n, 128] x) => (y) { y = MatMulInteger(x, w) }", w=w)
    image = image_of(model, {"x": x[:5]})
    assert image.microkernels
    (((y,), _),) = run_elsewhere(image, x)
    assert_array_equal(y, x.astype(np.int32) @ w)


def test_a_later_stage_neither_compiles_nor_links_micro_kernels_again(image_of, monkeypatch):
    first = image_of(EMBEDDING, {"ids": np.arange(5)})
    compiled, linked, link = [], [], jit.link
    monkeypatch.setattr(jit, "compiled", compiled.append)
    monkeypatch.setattr(jit, "link", lambda code: linked.append(code) or link(code))
    second = image_of(EMBEDDING, {"ids": np.arange(5)})
    assert second.microkernels == first.microkernels
    assert compiled == []
    assert linked == [kernel.object_code for kernel in second.kernels]
