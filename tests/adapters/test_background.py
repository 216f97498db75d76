"""onnxruntime answers while Mortise compiles."""

import threading

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import mortise
from mortise.providers.simd.provider import SimdProvider
from tests.harness import SIMD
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
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, f"{CPU} (5, 72)\n", "")
