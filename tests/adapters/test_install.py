import subprocess
import sys

import onnxruntime
import pytest
from numpy.testing import assert_allclose

import mortise
from tests.harness import SIMD, seeded, text_model

CPU = "CPUExecutionProvider"
MODEL = text_model("(float[n] x) => (y) { y = Neg(x) }").SerializeToString()
X = seeded(3)


@pytest.fixture
def _installed():
    mortise.install([SIMD])
    yield
    mortise.uninstall()


def test_install_is_undone():
    before = onnxruntime.InferenceSession, onnxruntime.SessionOptions
    mortise.install()
    mortise.install()
    assert issubclass(onnxruntime.InferenceSession, mortise.InferenceSession)
    mortise.uninstall()
    assert (onnxruntime.InferenceSession, onnxruntime.SessionOptions) == before


@pytest.mark.usefixtures("_installed")
@pytest.mark.filterwarnings("error")
def test_our_providers_go_ahead_of_a_librarys_own():
    for listed in (None, [CPU], [(CPU, {})], onnxruntime.get_available_providers()):
        session = onnxruntime.InferenceSession(MODEL, providers=listed)
        assert session.get_placement().node_counts() == {SIMD: 1}
    session.set_providers([CPU])
    assert session.get_providers()[:2] == [SIMD, CPU]


@pytest.mark.usefixtures("_installed")
def test_onnxruntimes_own_options_and_values_are_understood():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_free_dimension_override_by_name("n", 3)
    session = onnxruntime.InferenceSession(MODEL, options)
    assert session.get_inputs()[0].shape == [3]
    assert session.get_session_options().intra_op_num_threads == 1
    x, y = (onnxruntime.OrtValue.ortvalue_from_numpy(values) for values in (X, 0 * X))
    binding, run_options = onnxruntime.IOBinding(session), onnxruntime.RunOptions()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    session.run_with_iobinding(binding, run_options)
    assert_allclose(y.numpy(), -X)
    run_options.terminate = True
    with pytest.raises(mortise.Fail, match="terminate"):
        session.run(None, {"x": x}, run_options)


@pytest.mark.usefixtures("_installed")
def test_the_fallback_is_still_the_real_onnxruntime():
    model = text_model("(string[n] x) => (y) { y = StringConcat(x, x) }").SerializeToString()
    session = onnxruntime.InferenceSession(model)
    assert session.get_placement().node_counts() == {CPU: 1}
    assert session.run(None, {"x": ["a"]})[0].tolist() == ["aa"]


def test_the_environment_goes_ahead_of_lists_that_name_none_of_ours(monkeypatch):
    opencl = "OpenCLExecutionProvider"
    assert mortise.InferenceSession(MODEL, providers=[CPU]).get_providers()[0] == CPU
    monkeypatch.setenv("MORTISE_PROVIDERS", f"{opencl}, {SIMD}")
    for listed in (None, [CPU]):
        assert mortise.InferenceSession(MODEL, None, listed).get_providers()[:2] == [opencl, SIMD]
    assert mortise.InferenceSession(MODEL, providers=[SIMD]).get_providers()[:2] == [SIMD, CPU]


def test_importing_the_package_imports_nothing_heavy():
    script = "import mortise, sys; print({'numpy', 'onnx', 'onnxruntime'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_every_public_name_resolves():
    assert [name for name in mortise.__all__ if not callable(getattr(mortise, name))] == []
    assert set(mortise.__all__) <= set(dir(mortise))
    assert not hasattr(mortise, "SparseTensor")
