"""ONNX's own suite: on each of our providers alone, and with the fallbacks where that fails."""

from collections import defaultdict

import onnxruntime
import pytest

from mortise.adapters.backend import Backend, PreparedModel
from mortise.adapters.conformance import report
from mortise.adapters.conformance.cases import load_cases, operators_of, run_case
from mortise.cli.shared import markdown
from tests.conformance.known import (
    FILE,
    HELPED,
    PAGE,
    SETUPS,
    failures_by_provider,
    names_for,
    parse,
)

pytestmark = [pytest.mark.conformance, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

CASES = {case.name: case for case in load_cases()}
KNOWN = parse(FILE.read_text("utf-8"))


def sample():
    """Each operator's first case, every fifth of its others, and two whole models."""
    by_operator = defaultdict(list)
    for name, operator in operators_of(list(CASES.values())).items():
        by_operator[operator].append(name)
    names = {name for own in by_operator.values() for name in own[::5]}
    return names | {"test_resnet50", "test_squeezenet", *(name for _, name in KNOWN)}


SAMPLE = sample()
"""OpenCL runs only these here, because a driver takes long to build a program for each case."""


@pytest.mark.parametrize(
    ("setup", "name"),
    [
        (setup, name)
        for setup in SETUPS
        for name in names_for(setup, CASES, KNOWN)
        if setup != "OpenCL" or name in SAMPLE
    ],
)
def test_case(request, setup, name):
    if reason := KNOWN.get((setup, name)):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    run_case(CASES[name], SETUPS[setup])


class StockOnnxruntime(Backend):
    @classmethod
    def prepare(cls, model, device="CPU", **kwargs):
        return PreparedModel(onnxruntime.InferenceSession(model.SerializeToString()))


def onnxruntime_passes(name):
    try:
        run_case(CASES[name], SETUPS["Simd"], StockOnnxruntime)
    except Exception:
        return False
    return True


def test_whatever_onnxruntime_passes_is_passed_with_the_fallbacks():
    failed = sorted({name for setup, name in KNOWN if setup.endswith(HELPED)})
    control = "test_abs"
    assert list(filter(onnxruntime_passes, [control, *failed])) == [control]


def test_every_known_failure_is_a_case_of_the_suite():
    assert [key for key in KNOWN if key[0] not in SETUPS or key[1] not in CASES] == []


def test_the_docs_show_what_is_tested():
    totals = report.totals(list(CASES.values()), failures_by_provider(KNOWN))
    assert markdown.table(totals) in PAGE.read_text("utf-8")
