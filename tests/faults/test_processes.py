"""Threads, forks, interrupts, exits and long lives."""

import subprocess
import sys

import pytest

import mortise
from tests.faults import processes
from tests.faults.capped import Capped
from tests.harness import SIMD

MB = 1 << 20


@pytest.mark.parametrize("sessions", ["one", "many"])
def test_eight_threads_get_their_own_answers(capped, provider, sessions):
    assert capped(processes.wrong_answers_of_threads, provider, sessions) == 0


def test_the_same_inputs_give_the_same_bits(capped, provider):
    assert capped(processes.distinct_results, provider) == 1


@pytest.mark.parametrize("fallback", [False, True])
def test_a_forked_child_works_or_is_told_why_not(capped, provider, fallback):
    (outcome,), parent_is_right = capped(processes.outcomes_of_forks, provider, fallback)
    assert parent_is_right
    if provider == SIMD or fallback:
        assert outcome == "True"
    else:
        assert outcome.startswith("DeviceFault")
        assert "'spawn'" in outcome


@pytest.mark.parametrize(
    ("model", "way"),
    [("products", "terminate"), ("rows", "ctrl-c"), ("loop", "terminate"), ("loop", "ctrl-c")],
)
def test_a_long_run_can_be_ended(capped, provider, model, way):
    kind, processor_seconds, lives = capped(processes.interrupted, provider, model, way)
    assert kind is (mortise.Fail if way == "terminate" else KeyboardInterrupt)
    assert processor_seconds < processes.cores_at_work(provider)
    assert lives


EXIT = """
import sys, threading
from tests.faults.processes import LAYER
from tests.harness import open_session, seeded

session, feeds = open_session(sys.argv[1], LAYER), {"x": seeded(8, 200, 64)}
binding = session.io_binding()
binding.bind_cpu_input("x", feeds["x"])
binding.bind_output("y", "opencl" if "OpenCL" in sys.argv[1] else "cpu")
session.run_with_iobinding(binding)
mapping, started = binding.get_outputs()[0].tensor.map(), threading.Event()

def run_for_ever():
    while session.run(None, feeds):
        started.set()

threading.Thread(target=run_for_ever, daemon=True).start()
started.wait()
session.run_async(None, feeds, lambda outputs, _, error: print(len(outputs), error))
sys.exit(7)
"""


def test_a_process_exits_cleanly_with_sessions_at_work(provider):
    command = [sys.executable, "-c", EXIT, provider]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout.strip(), ended.stderr) == (7, "2", "")


def test_memory_is_flat_over_many_shapes(capped, provider):
    assert capped(processes.growth_over_shapes, provider, 2000) < 4 * MB


@pytest.mark.soak
def test_memory_is_flat_over_many_sessions(provider, tmp_path, monkeypatch):
    count, most = 1000, 4 * MB
    # With cached code, the warm-up would not page in LLVM's compiler, which is 40 MB.
    monkeypatch.setenv("MORTISE_CACHE_DIR", str(tmp_path))
    programs = 2 * count if provider == SIMD else 2  # A driver takes a second over each new one.
    capped = Capped(seconds=120 + count * 2)
    try:
        assert capped(processes.growth_over_sessions, provider, count, programs) < most
    finally:
        capped.close()
