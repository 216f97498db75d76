"""ONNX's whole suite again, through onnxruntime's own class after `install`."""

import onnxruntime
import pytest

import mortise
from mortise.adapters.backend import Backend, PreparedModel
from mortise.adapters.conformance.cases import load_cases, run_case
from tests.conformance.known import FILE, HELPED, SETUPS, parse
from tests.harness import SIMD

pytestmark = [pytest.mark.takeover, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

CASES = {case.name: case for case in load_cases()}
KNOWN = parse(FILE.read_text("utf-8"))


class UnchangedProgram(Backend):
    @classmethod
    def prepare(cls, model, device="CPU", **kwargs):
        source, providers = model.SerializeToString(), ["CPUExecutionProvider"]
        session = onnxruntime.InferenceSession(source, onnxruntime.SessionOptions(), providers)
        assert isinstance(session, mortise.InferenceSession)
        return PreparedModel(session)


@pytest.fixture(autouse=True, scope="module")
def _installed():
    mortise.install([SIMD])
    yield
    mortise.uninstall()


@pytest.mark.parametrize("name", CASES)
def test_case(request, name, caplog):
    if reason := KNOWN.get((f"Simd{HELPED}", name)):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    run_case(CASES[name], SETUPS["Simd"], UnchangedProgram)
    # A real onnxruntime session must not hide a fault in a case that our kernels pass.
    assert ("Simd", name) in KNOWN or caplog.messages == []
