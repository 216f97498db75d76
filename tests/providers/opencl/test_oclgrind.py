"""Runs kernels on Oclgrind's simulated device, which sees the races and overruns PoCL hides."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.oclgrind

TESTS = Path(__file__).parents[2]
SUITES = [
    "providers/opencl/test_kernels.py",
    "providers/opencl/test_quantised_kernels.py",
    "ops/test_scans.py",
    "ops/test_scatters.py",
    "ops/test_gathers.py",
]
SABOTAGE = """
import contextlib
from mortise.providers.opencl.kernels.group import WorkGroupBuilder
from tests.harness import OPENCL, node_case, open_session, seeded
{}
case = node_case("MatMul", seeded(5, 37), seeded(37, 40), static=True)
open_session(OPENCL, case.model).run(None, case.feeds)
"""


def complaints(tmp_path, *arguments):
    """What Oclgrind reports of a Python process, which has to succeed."""
    log = tmp_path / "oclgrind.log"
    checks = ["--data-races", "--check-api", "--num-threads", "1", "--max-errors", "5"]
    checks += ["--local-mem-size", str(48 << 10)]  # As on NVIDIA's GPUs, so that all tiles fit.
    finished = subprocess.run(
        ["oclgrind", *checks, "--log", log, sys.executable, *arguments],
        cwd=TESTS.parent,
        env=os.environ | {"MORTISE_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout[-4000:] + finished.stderr[-4000:]
    return log.read_text()


@pytest.mark.parametrize("suite", SUITES)
def test_kernels_have_no_races_and_stay_in_bounds(tmp_path, suite):
    assert (
        complaints(tmp_path, "-m", "pytest", "-xq", "-m", "", "-k", "opencl", TESTS / suite) == ""
    )


@pytest.mark.parametrize(
    ("damage", "report"),
    [
        ("WorkGroupBuilder.barrier = lambda *_: None", "data race"),
        ("WorkGroupBuilder.below = lambda *_, **__: contextlib.nullcontext()", "Invalid "),
    ],
)
def test_a_damaged_kernel_is_reported(tmp_path, damage, report):
    assert report in complaints(tmp_path, "-c", SABOTAGE.format(damage))
