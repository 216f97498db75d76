"""The quick mode, and proof that the fuzzer notices what it is there to notice."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest

from tests.fuzz import judging
from tests.fuzz.seeds import seed_cases
from tests.harness import SIMD, node_case, trials


@pytest.mark.sweep
def test_mutants_give_the_right_answer_or_a_clear_error(provider):
    count = 2 * len(seed_cases()) if provider == SIMD else 16
    step = judging.RELATIVES * len(seed_cases()) // count
    options = ["--count", str(count), "--step", str(step), "--provider", provider]
    done = subprocess.run(
        [sys.executable, "-m", "tests.fuzz", *options], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith(f"{count} tried")
    assert " right" in done.stdout


def test_a_wrong_answer_is_a_fault(monkeypatch):
    x, open_session = np.float32([-1, 2]), judging.open_session
    assert judging.trial(SIMD, node_case("Abs", x), print, at_end=True)[0] == "right"
    monkeypatch.setattr(
        judging, "open_session", lambda *_, **__: open_session(SIMD, node_case("Relu", x).model)
    )
    assert judging.trial(SIMD, node_case("Abs", x), print, at_end=True)[0] == trials.FAULT


def test_a_crash_a_hang_or_a_foreign_error_costs_one_trial():
    def trial(number, if_killed):
        if number == 0:
            ctypes.string_at(0)
        while number == 1:
            pass
        return "right", 1 / (number - 2)

    verdicts = [verdict for _, verdict, _ in trials.outcomes(trial, range(4), seconds=1)]
    assert verdicts == [trials.FAULT] * 3 + ["right"]
