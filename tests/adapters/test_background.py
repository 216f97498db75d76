"""onnxruntime answers while Mortise compiles."""

import os
import threading
import time

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import mortise
from mortise.providers.simd.provider import SimdProvider
from tests.harness import SIMD, text_model
from tests.harness.running import native_log
from tests.harness.storing import EMBEDDING, IDS, embedded, join, options_with, python

CPU = "CPUExecutionProvider"


def opened(source=None, **entries):
    options = options_with(compile_in_background=1, **entries)
    return mortise.InferenceSession(source or EMBEDDING.SerializeToString(), options, [SIMD])


@pytest.fixture
def gate(monkeypatch):
    """Compilations wait until it is set."""
    event, build = threading.Event(), SimdProvider.build
    monkeypatch.setattr(SimdProvider, "build", lambda *given: event.wait() and build(*given))
    yield event
    event.set()


def test_runs_are_answered_before_and_after_the_switch(gate, caplog):
    session, ids = opened(), np.arange(5)
    for _ in range(2):
        assert_allclose(session.run(None, {"ids": ids})[0], embedded(np.arange(5)), rtol=1e-4)
    ids[:] = 99  # The compiler has its own copy.
    assert session.get_placement().node_counts() == {CPU: 1}
    gate.set()
    join("mortise-compiler")
    assert (session.get_placement().node_counts(), session.get_providers()[0]) == ({SIMD: 4}, SIMD)
    assert_allclose(session.run(None, IDS)[0], embedded(IDS["ids"]), rtol=1e-4)
    assert (session.get_compile_counts(), caplog.text) == ({"compilations": 1, "cache_hits": 1}, "")


def test_a_binding_waits_for_mortise():
    session = opened()
    binding = session.io_binding()
    binding.bind_cpu_input("ids", IDS["ids"])
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_allclose(binding.copy_outputs_to_cpu()[0], embedded(IDS["ids"]), rtol=1e-4)
    assert session.get_placement().node_counts() == {SIMD: 4}


def test_without_the_fallback_nothing_runs_on_it():
    assert opened(disable_cpu_ep_fallback=1).get_placement().node_counts() == {SIMD: 4}


def test_onnxruntime_stays_if_the_model_has_gone(tmp_path, caplog):
    onnx.save(EMBEDDING, path := tmp_path / "model.onnx")
    session = opened(path)
    path.unlink()
    for _ in range(2):
        assert_allclose(session.run(None, IDS)[0], embedded(IDS["ids"]), rtol=1e-4)
        join("mortise-compiler")
    assert "has changed or gone" in caplog.text


def test_a_program_may_end_while_it_compiles(tmp_path, monkeypatch):
    onnx.save(EMBEDDING, path := tmp_path / "model.onnx")
    monkeypatch.setenv("MORTISE_COMPILE_IN_BACKGROUND", "1")
    program = """
        import sys, mortise, numpy as np
        session = mortise.InferenceSession(sys.argv[1])
        print(session.get_providers()[-1], session.run(None, {"ids": np.arange(5)})[0].shape)
    """
    finished = python(program, path)
    assert (finished.returncode, native_log(finished.stderr)) == (0, "")
    assert finished.stdout == f"{CPU} (5, 72)\n"


def negating(folder, factor, **keywords):
    folder.mkdir(exist_ok=True)
    model = text_model("(float[n] x) => (y) { y = Mul(x, k) }", k=np.float32([factor]))
    onnx.save(model, folder / "model.onnx", size_threshold=0, location="data", **keywords)


def results_around_the_switch(session):
    before = session.run(None, {"x": np.ones(1, np.float32)})[0].item()
    join("mortise-compiler")
    return before, session.run(None, {"x": np.ones(1, np.float32)})[0].item()


def test_a_change_of_folder_does_not_change_the_model(tmp_path, monkeypatch):
    negating(tmp_path / "a", -1), negating(tmp_path / "b", -2)
    monkeypatch.chdir(tmp_path / "a")
    session = opened("model.onnx")
    monkeypatch.chdir(tmp_path / "b")
    assert results_around_the_switch(session) == (-1, -1)
    assert session.get_providers()[0] == SIMD


@pytest.mark.skipif(os.name == "nt", reason="onnxruntime has the file mapped")
def test_new_external_data_does_not_reach_an_open_session(tmp_path):
    for name, factor in (("a", -1), ("b", -2)):
        negating(tmp_path / name, factor, save_as_external_data=True)
    time.sleep(0.05)
    session = opened(tmp_path / "a" / "model.onnx")
    (tmp_path / "b" / "data").replace(tmp_path / "a" / "data")
    assert results_around_the_switch(session) == (-1, -1)
