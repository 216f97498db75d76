"""A few seeds of every operator. Under the marker `sweep` there are more."""

import subprocess
import sys

import pytest

from tests.harness import OPENCL, SIMD
from tests.sweep.registry import operators_named

_PARTS = 4


def assert_no_faults(provider, operators, first, count):
    options = "--provider", provider, "--first", str(first), "--count", str(count)
    command = sys.executable, "-m", "tests.sweep", *operators, *options
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith(f"{len(operators) * count} tried")
    assert " agreed" in done.stdout


def test_one_case_of_each_operator_agrees_with_onnxruntime():
    assert_no_faults(SIMD, operators_named([]), first=0, count=1)


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(_PARTS))
def test_more_cases_agree_on_simd(part):
    assert_no_faults(SIMD, operators_named([])[part::_PARTS], first=1, count=10)


@pytest.mark.sweep
def test_a_slice_agrees_on_opencl():
    assert_no_faults(OPENCL, operators_named([])[::3], first=1, count=1)
