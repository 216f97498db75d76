"""Libraries that hard-code CPUExecutionProvider give the same answers on our kernels."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mortise
from models.catalog import fetch
from tests.harness import SIMD, text_model
from tests.packages import programs

pytestmark = pytest.mark.packages


def observed(install, program, *arguments):
    if install:
        mortise.install([SIMD])
    with mortise.record(kernels=True) as recording:
        return program(*arguments), {event.provider for event in recording.events}


def without_and_with(program, *arguments):
    """Each in a new process, since a library may keep the names that it has imported."""
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        (theirs, none), (ours, used) = (
            pool.submit(observed, install, program, *arguments).result()
            for install in (False, True)
        )
    assert (none, used) == (set(), {SIMD})
    return theirs, ours


def test_magika():
    (labels, scores), ours = without_and_with(programs.identify_files)
    assert ours[0] == labels == ["python", "txt", "makefile", "toml"]
    assert_allclose(ours[1], scores, atol=1e-4)


def test_rapidocr():
    (lines, scores, boxes), ours = without_and_with(programs.read_a_page)
    assert ours[0] == lines == programs.LINES
    assert_allclose(ours[1], scores, atol=1e-4)
    assert_allclose(ours[2], boxes)


def test_piper(tmp_path):
    theirs, ours = without_and_with(programs.speak, fetch("piper"), tmp_path)
    assert len(theirs) == 2
    for expected, found in zip(theirs, ours, strict=True):
        assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


def test_a_custom_operator_library_runs_on_the_cpu_provider():
    from onnxruntime_extensions import get_library_path

    model = text_model(
        "(float[n] x) => (y) { a = Add(x, x)  low, high = ai.onnx.contrib.NegPos(a)  y = Neg(low) }"
    )
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    options = mortise.SessionOptions()
    options.register_custom_ops_library(get_library_path())
    session = mortise.InferenceSession(model.SerializeToString(), options, [SIMD])
    assert session.run(None, {"x": [-1, 2]})[0].tolist() == [2, 0]
    assert session.get_placement().node_counts() == {SIMD: 2, "CPUExecutionProvider": 1}
