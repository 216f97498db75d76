import pytest

import mortise
from mortise.compiler.errors import InvalidArgument, Unsupported
from mortise.providers import Provider, registry
from tests.harness import SIMD, open_session, text_model

FALLBACKS = ["CPUExecutionProvider", "ReferenceExecutionProvider"]
MODEL = text_model("(float[2] x) => (y) { y = Relu(x) }")


def providers_for(listed):
    return mortise.InferenceSession(MODEL.SerializeToString(), providers=listed).get_providers()


def test_the_fallbacks_follow_any_list_once():
    assert providers_for([SIMD, SIMD]) == [SIMD, *FALLBACKS]
    assert providers_for([FALLBACKS[0], SIMD]) == [FALLBACKS[0], SIMD, FALLBACKS[1]]
    assert open_session(SIMD, MODEL).get_providers() == [SIMD]


def test_without_a_list_the_environment_or_else_the_machine_decides(monkeypatch):
    monkeypatch.delenv("MORTISE_PROVIDERS", raising=False)
    assert providers_for(None)[-3:] == [SIMD, *FALLBACKS]
    monkeypatch.setenv("MORTISE_PROVIDERS", f"{FALLBACKS[1]}, {SIMD}")
    assert providers_for(None) == [FALLBACKS[1], SIMD, FALLBACKS[0]]


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(InvalidArgument, match=f"no provider 'Smid'; known: .*{SIMD}"):
        providers_for(["Smid"])


def test_one_of_onnxruntimes_own_is_a_warning_at_the_callers_line():
    with pytest.warns(UserWarning, match="CUDAExecutionProvider cannot run here") as caught:
        assert providers_for(["CUDAExecutionProvider", SIMD]) == [SIMD, *FALLBACKS]
    assert caught[0].filename == __file__


def test_a_provider_that_cannot_run_here_says_why():
    class Absent(Provider):
        name = "Absent"
        unavailable_reason = classmethod(lambda cls: "its card is not plugged in")

    registry.add(Absent)
    try:
        with pytest.warns(UserWarning, match="its card is not plugged in"):
            assert providers_for(["Absent"]) == FALLBACKS
        with (
            pytest.warns(UserWarning, match="Absent"),
            pytest.raises(Unsupported, match="its card"),
        ):
            open_session("Absent", MODEL)
    finally:
        registry.remove("Absent")
