"""Libraries that hard-code CPUExecutionProvider give the same answers on our kernels."""

import logging
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import mortise
from models.catalog import fetch
from tests.harness import SIMD, text_model
from tests.packages import programs

pytestmark = pytest.mark.packages

WITH_THE_FALLBACK = SIMD, "CPUExecutionProvider"


def observed(install, program, *arguments):
    if install:
        mortise.install([SIMD])
    reasons = BufferingHandler(capacity=1000)
    logging.getLogger("mortise").addHandler(reasons)
    with mortise.record(kernels=True) as recording:
        result = program(*arguments)
    return result, {e.provider for e in recording.events}, [r.getMessage() for r in reasons.buffer]


def without_and_with(program, *arguments, used=(SIMD,), left_because=None):
    """Each in a new process. onnxruntime may get whole models only for the one reason."""
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        (theirs, none, _), (ours, found, reasons) = (
            pool.submit(observed, install, program, *arguments).result()
            for install in (False, True)
        )
    assert none == set()
    assert SIMD in found
    assert found <= set(used)
    assert [reason for reason in reasons if not left_because or left_because not in reason] == []
    return theirs, ours


def in_a_new_folder(program, parent):
    return program(Path(tempfile.mkdtemp(dir=parent)))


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


def test_optimum_generates_and_optimises(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(sys.prefix, "optimum"))  # See optimum.txt.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (theirs, operators), (ours, our_operators) = without_and_with(
        *(in_a_new_folder, programs.generate_and_optimise, tmp_path),
        left_because="optimized_model_filepath",
    )
    assert our_operators == operators
    assert "FastGelu" in operators
    for (tokens, logits), found in zip(theirs, ours, strict=True):
        assert found[0] == tokens
        assert_allclose(found[1], logits, atol=1e-4)


def test_onnxruntimes_quantiser_on_an_lstm(tmp_path):
    theirs, ours = without_and_with(
        *(in_a_new_folder, programs.quantise_an_lstm, tmp_path),
        used=WITH_THE_FALLBACK,
        left_because="optimized_model_filepath",
    )
    assert "DynamicQuantizeLSTM" in theirs[0][0]
    for (operators, y), found in zip(theirs, ours, strict=True):
        assert found[0] == operators
        assert_allclose(found[1], y, atol=1e-5)


def test_a_skl2onnx_pipeline(tmp_path):
    theirs, ours = without_and_with(
        programs.classify_with_a_pipeline, tmp_path, used=WITH_THE_FALLBACK
    )
    for (labels, scores), found in zip(theirs, ours, strict=True):
        assert found[0].tolist() == labels.tolist()
        assert set(labels) == {"sound", "split"}
        assert found[1] == [pytest.approx(row, abs=1e-5) for row in scores]


@pytest.mark.parametrize("installed", [False, True])
def test_a_custom_operator_library_runs_on_the_cpu_provider(installed, request):
    from onnxruntime_extensions import get_library_path

    model = text_model(
        "(float[n] x) => (y) { a = Add(x, x)  low, high = ai.onnx.contrib.NegPos(a)  y = Neg(low) }"
    )
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    if installed:
        mortise.install([SIMD])
        request.addfinalizer(mortise.uninstall)
    ort = onnxruntime if installed else mortise
    options = ort.SessionOptions()
    options.register_custom_ops_library(get_library_path())
    session = ort.InferenceSession(model.SerializeToString(), options, [SIMD])
    assert session.run(None, {"x": [-1, 2]})[0].tolist() == [2, 0]
    assert session.get_placement().node_counts() == {SIMD: 2, "CPUExecutionProvider": 1}
