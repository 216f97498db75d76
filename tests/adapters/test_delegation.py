"""What Mortise cannot do goes to a real onnxruntime session, with the reason logged."""

import pickle
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnxruntime.capi import onnxruntime_pybind11_state as native

import mortise
from mortise.providers import stock
from mortise.providers.fallback.cpu import CpuProvider
from mortise.runtime.session import Session
from tests.adapters.observing import CPU, providers_used, serialised
from tests.harness import SIMD, seeded, text_model

CUDA, REFERENCE = "CUDAExecutionProvider", "ReferenceExecutionProvider"
MODEL = serialised("(float[n] x) => (y) { y = Neg(x) }")
X = seeded(3)


@pytest.fixture(params=["mortise", "installed"])
def ort(request):
    if request.param == "mortise":
        return mortise
    request.getfixturevalue("installed")
    return onnxruntime


@pytest.fixture
def opened(monkeypatch):
    """The providers and their options, for each real session that is initialised."""
    calls, initialise = [], native.InferenceSession.initialize_session

    def on_the_cpu(session, providers, options, *rest):
        calls.append(dict(zip(providers, options, strict=True)))
        initialise(session, [CPU], [{}], *rest)

    monkeypatch.setattr(native.InferenceSession, "initialize_session", on_the_cpu)
    return calls


@pytest.fixture
def gpu_build(monkeypatch, opened):
    for module in (onnxruntime, onnxruntime.capi._pybind_state):
        monkeypatch.setattr(module, "get_available_providers", lambda: [CUDA, CPU])
    return opened


@pytest.fixture
def failing(monkeypatch):
    """Our runtime fails in every run."""

    def fail(*_):
        raise mortise.Fail("a fault of ours")

    monkeypatch.setattr(Session, "run", fail)
    monkeypatch.setattr(Session, "run_bound", fail)


@pytest.mark.filterwarnings("error")
def test_a_model_stays_on_an_available_gpu(ort, gpu_build, caplog):
    assert ort.get_available_providers()[0] == CUDA
    session = ort.InferenceSession(MODEL, None, [(CUDA, {"device_id": 1}), CPU])
    assert gpu_build == [{CUDA: {"device_id": "1"}, CPU: {}}]
    assert providers_used(session.run, None, {"x": X}) == set()
    assert_allclose(session.run(None, {"x": mortise.Tensor.from_numpy(X)})[0], -X)
    assert caplog.text.count(f"onnxruntime runs a model in memory: {CUDA} is available") == 1
    assert CUDA in str(session.get_placement())
    pickle.loads(pickle.dumps(session))
    assert len(gpu_build) == 2


def test_a_session_moves_to_the_gpu_and_back(ort, gpu_build):
    session = ort.InferenceSession(MODEL)
    assert (providers_used(session.run, None, {"x": X}), gpu_build) == ({SIMD}, [])
    session.set_providers([CUDA], [{"device_id": 0}])
    assert (providers_used(session.run, None, {"x": X}), list(gpu_build[0])) == (set(), [CUDA])
    session.set_providers([SIMD, CPU])
    assert providers_used(session.run, None, {"x": X}) == {SIMD}


def test_the_reason_is_no_warning_if_the_options_ask_for_errors_only(ort, gpu_build, caplog):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    ort.InferenceSession(MODEL, options, [CUDA])
    assert (len(gpu_build), caplog.text) == (1, "")


def test_protected_content_never_reaches_onnxruntime(gpu_build):
    options = mortise.SessionOptions()
    options.add_session_config_entry("session.protected_content", "1")
    with pytest.raises(mortise.Unsupported, match="protected"):
        mortise.InferenceSession(MODEL, options, [CUDA])
    assert gpu_build == []


def test_an_ort_file_needs_fallback_and_is_pickled_whole(ort, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(path := tmp_path / "m.ort")
    ort.InferenceSession(MODEL, options)
    data = pickle.dumps(ort.InferenceSession(path))
    strict = ort.SessionOptions()
    strict.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(mortise.Unsupported, match=r"\.ort format"):
        ort.InferenceSession(path, strict)
    path.unlink()
    assert_allclose(pickle.loads(data).run(None, {"x": X})[0], -X)


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("name", ["ROCMExecutionProvider", "Misspelt"])
def test_a_provider_that_onnxruntime_lacks_is_skipped_as_there(name):
    with pytest.warns(UserWarning, match=name) as caught:
        session = onnxruntime.InferenceSession(MODEL, providers=[name, CPU])
    assert (session.get_providers()[0], caught[0].filename) == (SIMD, __file__)


@pytest.mark.usefixtures("installed")
def test_a_model_that_only_we_refuse_is_opened_by_onnxruntime(monkeypatch, caplog):
    monkeypatch.setattr("mortise.runtime.loading.graphs.MOST_NODES", 0)
    assert_allclose(onnxruntime.InferenceSession(MODEL).run(None, {"x": X})[0], -X)
    assert "the limit is 0" in caplog.text
    with pytest.raises(mortise.Unsupported, match="the limit is 0"):
        mortise.InferenceSession(MODEL)


@pytest.mark.usefixtures("installed")
def test_an_error_of_both_is_caught_as_either(capsys):
    model = text_model("(float[n] x, int64[1] s) => (y) { y = Reshape(x, s) }")
    feeds = {"x": X, "s": np.int64([2])}
    with pytest.raises((native.Fail, native.RuntimeException)) as theirs:
        stock.open_on_cpu(model).run(None, feeds)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    with pytest.raises(theirs.type) as ours:
        session.run(None, feeds)
    assert isinstance(pickle.loads(pickle.dumps(ours.value)), mortise.InvalidArgument)
    assert session.get_providers()[0] == SIMD
    with pytest.raises(mortise.NoSuchFile):
        onnxruntime.InferenceSession("absent.onnx")
    assert capsys.readouterr().out == ""


@pytest.mark.usefixtures("installed")
def test_a_plainly_wrong_feed_opens_no_second_session(opened):
    session = onnxruntime.InferenceSession(MODEL)
    for feeds in ({}, {"x": X, "q": X}, {"x": X[None]}, {"x": X.astype(float)}):
        with pytest.raises(mortise.InvalidArgument):
            session.run(None, feeds)
    assert opened == []


@pytest.mark.usefixtures("installed", "failing")
@pytest.mark.parametrize("bound", [False, True])
def test_after_a_failed_run_onnxruntime_keeps_the_model(bound, caplog):
    session, y = onnxruntime.InferenceSession(MODEL), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cpu", 0, np.float32, [3], y.ctypes.data)
    for _ in range(2):
        if bound:
            session.run_with_iobinding(binding)
        assert_allclose(y if bound else session.run(None, {"x": X})[0], -X)
        y[:] = 0
    assert (session.get_providers(), caplog.text.count("a fault of ours")) == ([CPU], 1)


@pytest.mark.usefixtures("installed", "failing")
def test_a_failed_run_is_not_repeated_if_it_updates_in_place_or_may_not_fall_back():
    session, state = onnxruntime.InferenceSession(MODEL), mortise.OrtValue(X.copy())
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    with pytest.raises(mortise.Fail, match=r"a fault of ours$"):
        session.run_with_iobinding(binding)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(mortise.Fail, match=r"a fault of ours$"):
        onnxruntime.InferenceSession(MODEL, options).run(None, {"x": X})


@pytest.mark.usefixtures("installed")
def test_packed_values_are_bound_by_address():
    session = onnxruntime.InferenceSession(
        serialised("(uint4[4] x, float s) => (y) { y = DequantizeLinear(x, s) }")
    )
    binding, packed = session.io_binding(), np.uint8([0x21, 0x43])
    binding.bind_cpu_input("s", np.array(2, np.float32))
    binding.bind_output("y")
    binding.bind_input("x", "cpu", 0, onnx.TensorProto.UINT4, [4], packed.ctypes.data)
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].tolist() == [2, 4, 6, 8]


def test_values_for_onnxruntimes_devices_are_its_own(monkeypatch):
    monkeypatch.setattr(onnxruntime.OrtValue, "ortvalue_from_numpy", lambda *given: given[1:3])
    assert mortise.OrtValue.ortvalue_from_numpy(X, "cuda", 1) == ("cuda", 1)


def test_a_stock_binding_works_on_our_session():
    session = mortise.InferenceSession(MODEL)
    binding = onnxruntime.IOBinding(session)
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_allclose(binding.copy_outputs_to_cpu()[0], -X)


@pytest.mark.usefixtures("installed")
def test_an_input_that_no_output_needs_may_stay_unbound():
    session = onnxruntime.InferenceSession(
        serialised("(float[n] x, float[n] spare) => (y) { y = Neg(x) }")
    )
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_allclose(binding.get_outputs()[0].numpy(), -X)


@pytest.mark.usefixtures("installed")
def test_the_slow_reference_provider_gets_only_models_that_onnxruntime_refuses(monkeypatch, caplog):
    graph = "(string[n] x) => (y) { y = StringConcat(x, x) }"
    monkeypatch.setattr(CpuProvider, "query", lambda *_: "its probe is mistaken")
    assert onnxruntime.InferenceSession(serialised(graph)).get_providers() == [CPU]
    assert REFERENCE in caplog.text
    too_new = text_model(graph)
    too_new.ir_version = 99
    session = onnxruntime.InferenceSession(too_new.SerializeToString())
    assert session.get_placement().node_counts() == {REFERENCE: 1}


def test_terminate_reaches_a_run_that_onnxruntime_has_begun():
    endless = """(float[3] x) => (y) { y = Loop<body = b (int64 i, bool go, float[3] a) =>
        (bool again, float[3] b) { again = Identity(go)  b = Neg(a) }>(most, yes, x) }"""
    session = onnxruntime.InferenceSession(serialised(endless, most=10**8, yes=True))
    options = mortise.RunOptions()
    threading.Timer(0.1, setattr, [options, "terminate", True]).start()
    with pytest.raises(native.Fail, match="terminate"):
        session.run(None, {"x": X}, options)
    assert pickle.loads(pickle.dumps(options)).terminate


def test_a_provider_of_ours_that_is_named_keeps_a_model_that_onnxruntime_saves(ort, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(path := tmp_path / "optimised.onnx")
    session = ort.InferenceSession(MODEL, options, [SIMD])
    assert providers_used(session.run, None, {"x": X}) == {SIMD}
    assert onnx.load(path).graph.node[0].op_type == "Neg"
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.warns(mortise.ProviderWarning, match="ignored: optimized_model_filepath"):
        assert ort.InferenceSession(MODEL, options).get_providers()[0] == SIMD
