"""A few seeds of every operator, under the marker `sweep`, and tests of the sweep itself."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.harness import OPENCL, SIMD
from tests.harness.trials import FAULT
from tests.sweep import THEY_REFUSE, VALUES, WE_REFUSE, coverage, judging, oracles, schemas
from tests.sweep.cases import NodeCase
from tests.sweep.registry import declarations, operators_named

X = np.float32([-1, 2])
_PARTS = 4


def assert_no_faults(provider, operators, first, count):
    options = "--provider", provider, "--first", str(first), "--count", str(count)
    command = sys.executable, "-m", "tests.sweep", *operators, *options
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith(f"{len(operators) * count} tried")
    assert " agreed" in done.stdout


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(_PARTS))
def test_each_operator_agrees_with_onnxruntime_on_simd(part):
    assert_no_faults(SIMD, operators_named([])[part::_PARTS], first=0, count=11)


@pytest.mark.sweep
def test_a_slice_agrees_on_opencl():
    assert_no_faults(OPENCL, operators_named([])[::3], first=1, count=1)


def test_every_claimed_operator_has_a_recipe():
    assert sorted(coverage.claimed_operators()) == operators_named([])


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(_PARTS))
def test_every_attribute_and_optional_input_and_output_is_compared(part):
    found = {name: coverage.uncompared(name) for name in operators_named([])[part::_PARTS]}
    assert found == {name: coverage.WITHOUT_ORACLE.get(name, []) for name in found}


def test_every_known_difference_is_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/differences.md").read_text("utf-8")
    assert [x.name for x in declarations().differences if x.name not in page] == []


def case_of(op_type, *inputs):
    schema, opsets = schemas.versions(op_type)[-1]
    named = {formal.name: x for formal, x in zip(schema.inputs, inputs, strict=False)}
    return NodeCase(schema, opsets[0], named, outputs=[schema.outputs[0].name])


@pytest.mark.parametrize(
    ("ours", "theirs", "kind"),
    [
        (case_of("Relu", X), case_of("Abs", X), VALUES),
        (case_of("Sqrt", X), case_of("Relu", X), VALUES),
        (case_of("Flatten", X), case_of("Identity", X), VALUES),
        (case_of("Det", X), case_of("Abs", X), WE_REFUSE),
        (case_of("Abs", X), case_of("Det", X), THEY_REFUSE),
    ],
)
def test_a_difference_is_a_fault(monkeypatch, ours, theirs, kind):
    answer = oracles.opinion(theirs)
    monkeypatch.setattr(oracles, "opinion", lambda _: answer)
    verdict, detail = judging.judge(SIMD, ours)
    assert (verdict, detail.partition(":")[0]) == (FAULT, kind)
