"""ONNX's own suite: on each of our providers alone, and once with the fallbacks."""

import pytest

from mortise.adapters.conformance.cases import load_cases, run_case
from tests.conformance.known import FILE, SETUPS, parse

pytestmark = pytest.mark.conformance

CASES = {case.name: case for case in load_cases()}
KNOWN = parse(FILE.read_text("utf-8"))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("setup", SETUPS)
def test_case(request, setup, name):
    if reason := KNOWN.get((setup, name)):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    run_case(CASES[name], SETUPS[setup])


def test_every_known_failure_is_a_case_of_the_suite():
    assert [
        (setup, name) for setup, name in KNOWN if setup not in SETUPS or name not in CASES
    ] == []
