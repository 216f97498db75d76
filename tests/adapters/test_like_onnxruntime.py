"""Every test here runs, unchanged, on onnxruntime and on Mortise."""

import inspect
import json
import queue
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime.capi import onnxruntime_pybind11_state as errors

import mortise
from tests.harness import seeded, text_model

CPU = "CPUExecutionProvider"
X, W, B = seeded(2, 3), seeded(3, 3), seeded(3)
Y = X @ W + B


@pytest.fixture(params=[onnxruntime, mortise], ids=lambda module: module.__name__)
def ort(request):
    return request.param


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    graph = """(float[batch, 3] x, float[3] b) => (float[batch, 3] y, int64[2] size) {
        a = MatMul(x, w)  y = Add(a, b)  size = Shape(x) }"""
    model = text_model(graph, w=W, b=B)
    model.producer_name, model.model_version, model.doc_string = "maker", 7, "about"
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    onnx.helper.set_model_props(model, {"character": "abc"})
    path = tmp_path_factory.mktemp("model") / "model.onnx"
    onnx.save(model, path)
    return path


@pytest.fixture
def session(ort, path):
    return ort.InferenceSession(path)


def described(arguments):
    return [(argument.name, argument.type, argument.shape) for argument in arguments]


def test_a_model_comes_as_a_path_a_string_or_bytes(ort, path):
    for source, kept in [(path, str(path)), (str(path), str(path)), (path.read_bytes(), None)]:
        session = ort.InferenceSession(source, sess_options=None, providers=None)
        assert session._model_path == kept
        assert_allclose(session.run(["y"], {"x": X})[0], Y, rtol=1e-5)
    with pytest.raises(TypeError):
        ort.InferenceSession(3)


def test_the_model_describes_itself(ort, session):
    assert described(session.get_inputs()) == [("x", "tensor(float)", ["batch", 3])]
    assert described(session.get_outputs()) == [
        ("y", "tensor(float)", ["batch", 3]),
        ("size", "tensor(int64)", [2]),
    ]
    assert described(session.get_overridable_initializers()) == [("b", "tensor(float)", [3])]
    meta = session.get_modelmeta()
    assert isinstance(meta, ort.ModelMetadata)
    assert isinstance(session.get_inputs()[0], ort.NodeArg)
    assert (meta.producer_name, meta.version, meta.description) == ("maker", 7, "about")
    assert (meta.graph_name, meta.custom_metadata_map) == ("case", {"character": "abc"})


def test_outputs_come_in_the_order_asked_for(session):
    assert [y.shape for y in session.run([], {"x": X})] == [(2, 3), (2,)]
    outputs = session.run(output_names=["size", "y"], input_feed={"x": X}, run_options=None)
    assert isinstance(outputs, list)
    assert outputs[0].tolist() == [2, 3]


def test_feeds_may_be_lists_strided_read_only_or_values(ort, session):
    value = ort.OrtValue.ortvalue_from_numpy(X)
    for x in (X.tolist(), np.asfortranarray(X), np.broadcast_to(X, X.shape), value):
        assert_allclose(session.run(["y"], {"x": x})[0], Y, rtol=1e-5)


def test_an_initializer_is_overridden_for_one_run(session):
    assert_allclose(session.run(["y"], {"x": X, "b": 0 * B})[0], X @ W, rtol=1e-5)
    assert_allclose(session.run(["y"], {"x": X})[0], Y, rtol=1e-5)


def test_strings_and_sequences(ort):
    graph = "(string[n] x, seq(float[m]) s) => (y, t) { y = Identity(x)  t = SequenceErase(s) }"
    session = ort.InferenceSession(text_model(graph).SerializeToString())
    y, t = session.run(None, {"x": np.array(["é", "b"]), "s": [B, 2 * B]})
    assert (y.dtype, y.tolist()) == (object, ["é", "b"])
    assert_array_equal(t, [B])


def test_onnxruntimes_exception_classes_catch_the_errors(ort, session, tmp_path):
    broken = text_model("(float x) => (y) { y = Relu(nowhere) }").SerializeToString()
    no_kernel = text_model("(bool x) => (y) { y = Relu(x) }").SerializeToString()
    for attempt, kind in [
        (lambda: ort.InferenceSession(tmp_path / "none.onnx"), errors.NoSuchFile),
        (lambda: ort.InferenceSession(b"no model"), errors.InvalidProtobuf),
        (lambda: ort.InferenceSession(broken), (errors.InvalidGraph, errors.InvalidArgument)),
        (lambda: ort.InferenceSession(no_kernel), errors.InvalidGraph),
        (lambda: session.run(None, {}), ValueError),
        (lambda: session.run(None, {"x": X, "q": X}), errors.InvalidArgument),
        (lambda: session.run(["q"], {"x": X}), errors.InvalidArgument),
        (lambda: session.run(None, {"x": X.T}), errors.InvalidArgument),
        (lambda: session.run(None, {"x": X.astype(float)}), errors.InvalidArgument),
        (lambda: session.io_binding().bind_cpu_input("q", X), RuntimeError),
        (lambda: ort.SessionOptions().get_session_config_entry("q"), RuntimeError),
    ]:
        with pytest.raises(kind):
            attempt()
    assert ort.capi.onnxruntime_pybind11_state is errors


def test_providers_are_listed_set_and_given_options(ort, path):
    available = ort.get_available_providers()
    assert CPU in available
    assert set(available) <= set(ort.get_all_providers())
    session = ort.InferenceSession(path, providers=available)
    assert session.get_providers() == session._providers == available
    session.set_providers([(CPU, {"arena_extend_strategy": "kSameAsRequested"})])
    assert session.get_providers()[0] == CPU
    session.set_providers([CPU], [{}])
    assert session.get_provider_options()[CPU] == {}
    assert_allclose(session.run(["y"], {"x": X})[0], Y, rtol=1e-5)


def test_a_list_that_names_cuda_warns_and_goes_on(ort, path):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(
            path, None, [("CUDAExecutionProvider", {"device_id": 0}), CPU]
        )
    assert session.get_providers()[0] == CPU


def test_a_session_can_be_subclassed(ort, path):
    class First(ort.InferenceSession):
        def __init__(self, path):
            super().__init__(path, disabled_optimizers=[])
            self.name = self.get_inputs()[0].name

        def run(self, x):
            return super().run(None, {self.name: x})[0]

    assert_allclose(First(path).run(X), Y, rtol=1e-5)


def test_options_have_onnxruntimes_defaults(ort):
    for name in ("SessionOptions", "RunOptions"):
        theirs, options = getattr(onnxruntime, name)(), getattr(ort, name)()
        for key in dir(theirs):
            if not key.startswith("_") and not callable(expected := getattr(theirs, key)):
                found = getattr(options, key)
                assert getattr(found, "value", found) == getattr(expected, "value", expected)
        with pytest.raises(AttributeError):
            options.misspelt = 1
    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        for key, member in getattr(onnxruntime, name).__members__.items():
            assert getattr(getattr(ort, name), key).value == member.value


def test_parameters_have_onnxruntimes_names_and_defaults(ort):
    def described(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    for name in ("InferenceSession", "IOBinding", "OrtValue"):
        kind, theirs = getattr(ort, name), getattr(onnxruntime, name)
        shared = {key for key in dir(theirs) if not key.startswith("_")} & set(dir(kind))
        # Ours can do without a callback, and has no use for a `memory_info`.
        for key in shared - {"run_async", "ortvalue_from_shape_and_type"}:
            assert described(getattr(kind, key)) == described(getattr(theirs, key)), key
    assert described(ort.InferenceSession) == described(onnxruntime.InferenceSession)


def test_options_are_copied_into_the_session(ort, path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_initializer("w", doubled := ort.OrtValue.ortvalue_from_numpy(2 * W))
    session = ort.InferenceSession(path, options)
    options.intra_op_num_threads = 5
    kept = session.get_session_options()
    assert kept.intra_op_num_threads == 1
    assert kept.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert_allclose(session.run(["y"], {"x": X})[0], X @ doubled.numpy() + B, rtol=1e-5)


@pytest.mark.parametrize(("way", "key"), [("name", "batch"), ("denotation", "DATA_BATCH")])
def test_a_free_dimension_is_overridden(ort, path, way, key):
    options = ort.SessionOptions()
    getattr(options, f"add_free_dimension_override_by_{way}")(key, 2)
    session = ort.InferenceSession(path, options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [2, 3]
    assert_allclose(session.run(["y"], {"x": X})[0], Y, rtol=1e-5)
    with pytest.raises(errors.InvalidArgument):
        session.run(None, {"x": X[:1]})


def test_terminate_ends_runs_until_it_is_cleared(ort, session):
    options = ort.RunOptions()
    options.add_run_config_entry("key", "value")
    assert options.get_run_config_entry("key") == "value"
    options.terminate = True
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, {"x": X}, options)
    options.terminate = False
    assert_allclose(session.run(["y"], {"x": X}, options)[0], Y, rtol=1e-5)


def test_a_value_shares_its_arrays_memory(ort, session):
    x = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(x, "cpu", 0)
    assert (value.data_ptr(), value.tensor_size_in_bytes()) == (x.ctypes.data, 24)
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(float)", 1)
    assert (value.device_name(), value.is_tensor(), value.has_value()) == ("cpu", True, True)
    assert (value.is_sparse_tensor(), value.is_tensor_sequence()) == (False, False)
    value.update_inplace(2 * X)
    assert_array_equal(x, 2 * X)
    assert ort.OrtValue.from_dlpack(x).data_ptr() == x.ctypes.data
    (y,) = session.run_with_ort_values(["y"], {"x": value})
    assert_allclose(y.numpy(), 2 * X @ W + B, rtol=1e-5)
    bits = np.zeros(2, np.uint16)
    half = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    assert half.data_type() == "tensor(bfloat16)"


def test_binding_by_array_value_and_address(ort, session):
    binding, x, y = session.io_binding(), X.copy(), np.zeros_like(Y)
    binding.bind_cpu_input("x", x)
    binding.bind_output("size")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    assert_allclose(y, Y, rtol=1e-5)
    assert [output.shape() for output in binding.get_outputs()] == [[2], [2, 3]]
    binding.clear_binding_inputs()
    binding.clear_binding_outputs()
    value = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32)
    binding.bind_input("x", "cpu", 0, onnx.TensorProto.FLOAT, x.shape, x.ctypes.data)
    binding.bind_ortvalue_output("y", value)
    x *= 2
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    assert_allclose(value.numpy(), 2 * X @ W + B, rtol=1e-5)
    assert_array_equal(binding.copy_outputs_to_cpu()[0], value.numpy())


def test_run_async_calls_back_with_outputs_or_an_error(ort, path):
    options, calls = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(path, options)
    session.run_async(["y"], {"x": X}, lambda *call: calls.put(call), "mine")
    (y,), user_data, error = calls.get(timeout=60)
    assert (user_data, error) == ("mine", "")
    assert_allclose(y, Y, rtol=1e-5)
    session.run_async(["y"], {"x": W[:, :2].copy()}, lambda *call: calls.put(call), None)
    outputs, _, error = calls.get(timeout=60)
    assert outputs == []
    assert "x" in error


def test_a_profile_is_a_chrome_trace(ort, path, session, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    profiled = ort.InferenceSession(path, options)
    for _ in range(2):
        profiled.run(None, {"x": X})
    assert profiled.get_profiling_start_time_ns() > 0
    written = Path(profiled.end_profiling())
    assert [written] == list(tmp_path.glob("trace_*.json"))
    events = json.loads(written.read_text())
    assert all({"cat", "pid", "tid", "dur", "ts", "ph", "name", "args"} <= set(e) for e in events)
    runs = [event for event in events if event["name"] == "model_run"]
    kernels = [event for event in events if event["name"].endswith("_kernel_time")]
    assert len(runs) == 2 <= len(kernels)
    for kernel in kernels:
        assert kernel["args"]["provider"] in profiled.get_providers()
        assert any(0 <= kernel["ts"] - run["ts"] <= run["dur"] + 1 for run in runs)
    assert any("MatMul" in k["args"]["op_name"] or "Gemm" in k["args"]["op_name"] for k in kernels)
    assert session.end_profiling() == ""


def test_logging_follows_the_severity(ort, path, capfd):
    options = ort.SessionOptions()
    options.log_severity_level, options.logid = 0, "talkative"
    ort.InferenceSession(path, options)
    assert "talkative" in capfd.readouterr().err
    ort.set_default_logger_verbosity(0)
    ort.set_default_logger_severity(3)
    ort.disable_telemetry_events()
    ort.InferenceSession(path)
    ort.set_default_logger_severity(2)
    assert capfd.readouterr().err == ""
    assert ort.get_device() in ("CPU", "GPU")
