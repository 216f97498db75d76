"""Every test here runs on onnxruntime, on Mortise, and on onnxruntime after `install`."""

import inspect
import json
import queue
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime.capi import onnxruntime_pybind11_state as errors

import mortise
from tests.adapters.observing import CPU, serialised
from tests.harness import SIMD, seeded, text_model
from tests.harness.running import native_log

X, W, B = seeded(2, 3), seeded(3, 3), seeded(3)
Y = X @ W + B


@pytest.fixture(params=["onnxruntime", "mortise", "installed"])
def ort(request):
    if request.param == "installed":
        request.getfixturevalue("installed")
    return mortise if request.param == "mortise" else onnxruntime


@pytest.fixture
def ahead_of_any_list(request, ort):
    """How many providers `install` has put there."""
    return int(request.node.callspec.params["ort"] == "installed")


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


def test_providers_are_listed_set_and_given_options(ort, path, ahead_of_any_list):
    available = ort.get_available_providers()
    assert CPU in available
    assert set(available) <= set(ort.get_all_providers())
    session = ort.InferenceSession(path, providers=available)
    assert session.get_providers() == session._providers
    assert ahead_of_any_list or session.get_providers() == available
    session.set_providers([(CPU, {"arena_extend_strategy": "kSameAsRequested"})])
    assert session.get_providers()[ahead_of_any_list] == CPU
    session.set_providers([CPU], [{}])
    assert session.get_provider_options()[CPU] == {}
    assert_allclose(session.run(["y"], {"x": X})[0], Y, rtol=1e-5)


def test_a_list_that_names_cuda_warns_and_goes_on(ort, path, ahead_of_any_list):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(
            path, None, [("CUDAExecutionProvider", {"device_id": 0}), CPU]
        )
    assert session.get_providers()[ahead_of_any_list] == CPU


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
        shared = {key for key in dir(theirs) if not key.startswith("_")}
        # Ours can do without a callback.
        for key in shared - {"run_async"}:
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
    assert "talkative" in native_log(capfd.readouterr().err)
    ort.set_default_logger_verbosity(0)
    ort.set_default_logger_severity(3)
    ort.disable_telemetry_events()
    ort.InferenceSession(path)
    ort.set_default_logger_severity(2)
    assert capfd.readouterr().err == ""
    assert ort.get_device() in ("CPU", "GPU")


@pytest.mark.parametrize(
    ("graph", "shape"),
    [
        ("(float[n, 3] x) => (y) { y = MatMul(x, wide) }", ["n", 200]),
        ("(float[n, 3] x) => (float[a, b] y) { y = MatMul(x, wide) }", ["a", 200]),
        ("(float[n, 3] x) => (float[?, ?] y) { y = com.microsoft.Gelu(x) }", ["n", 3]),
        ("(float[n, 3] x) => (y) { y = NonZero(x) }", [2, None]),
        ("(float[2, 3] x) => (y) { s = Shape(x)  y = Expand(x, s) }", [2, 3]),
        ("(float[2, 3] x) => (y) { y = Reshape(x, flat) }", [6]),
        ("(float[2, 3] x) => (y) { y = SequenceConstruct(x) }", []),
    ],
)
def test_the_shapes_of_outputs_are_inferred(ort, graph, shape):
    session = ort.InferenceSession(serialised(graph, wide=seeded(3, 200), flat=[-1]))
    assert session.get_outputs()[0].shape == shape


@pytest.mark.parametrize("way", ["folder", "values", "files"])
def test_a_model_as_bytes_is_given_its_external_data(ort, way, tmp_path):
    model = text_model("(float[n, 3] x) => (y) { y = MatMul(x, w) }", w=W)
    external = {"save_as_external_data": True, "location": "data", "size_threshold": 0}
    onnx.save(model, tmp_path / "m.onnx", **external)
    options, supplied = ort.SessionOptions(), W.copy()
    if way == "folder":
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(tmp_path))
    elif way == "values":
        options.add_external_initializers(["w"], [ort.OrtValue.ortvalue_from_numpy(supplied)])
    else:
        options.add_external_initializers_from_files_in_memory(["data"], [supplied], [W.nbytes])
    session = ort.InferenceSession((tmp_path / "m.onnx").read_bytes(), options)
    supplied[:] = 0
    assert_allclose(session.run(None, {"x": X})[0], X @ W, rtol=1e-5)
    assert is_kept_if_ours(session)


def is_kept_if_ours(session):
    """False if a session of Mortise's has left the whole model to onnxruntime."""
    return not isinstance(session, mortise.InferenceSession) or SIMD in session.get_providers()


def test_set_seed_repeats_random_numbers(ort, monkeypatch):
    monkeypatch.setattr("mortise.adapters.seeds.was_set", False)
    graph = "(float[8] x) => (y, z) { y = RandomNormalLike(x)  z = RandomNormalLike(x) }"

    def drawn(seed):
        ort.set_seed(seed)
        session = ort.InferenceSession(serialised(graph))
        return [y.tolist() for _ in range(2) for y in session.run(None, {"x": seeded(8)})]

    first = drawn(5)
    assert len(set(map(tuple, first))) == 4
    assert drawn(6) != first == drawn(5)


def test_the_cpu_provider_takes_any_option(ort, path):
    options = {"enable_cpu_mem_arena": False, "arena_extend_strategy": 1, "device_id": 0}
    session = ort.InferenceSession(path, providers=[CPU], provider_options=[options])
    assert_allclose(session.run(["y"], {"x": X})[0], Y, rtol=1e-5)


def test_text_may_be_utf_8_bytes_or_any_objects(ort):
    session = ort.InferenceSession(serialised("(string[n] x) => (y) { y = StringConcat(x, x) }"))
    for x, y in [
        (np.array(["é".encode(), b"b"], "S4"), ["éé", "bb"]),
        (np.array([1, None], object), ["11", "NoneNone"]),
    ]:
        assert session.run(None, {"x": x})[0].tolist() == y


def test_none_for_a_name_that_the_model_lacks_is_skipped(session):
    assert_allclose(session.run({"y"}, {"x": X, "token_type_ids": None})[0], Y, rtol=1e-5)


def test_dlpack_takes_capsules_and_bfloat16(ort):
    x = X.copy()
    value = ort.OrtValue.from_dlpack(x.__dlpack__())
    value.update_inplace(2 * X)
    assert_array_equal(x, 2 * X)
    bits = X.astype(ml_dtypes.bfloat16).view(np.uint16)
    for maker in (onnxruntime, mortise):
        half = maker.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
        for source in (half, half.__dlpack__()):
            value = ort.OrtValue.from_dlpack(source)
            assert (value.data_type(), value.data_ptr()) == ("tensor(bfloat16)", bits.ctypes.data)
    session = ort.InferenceSession(serialised("(bfloat16[m, n] x) => (y) { y = Cast<to = 1>(x) }"))
    assert_allclose(session.run(None, {"x": value})[0], X, rtol=2**-8)


@pytest.mark.parametrize("maker", [onnxruntime, mortise], ids=lambda module: module.__name__)
def test_either_packages_options_and_values_are_taken(ort, maker, path):
    options, run_options = maker.SessionOptions(), maker.RunOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_initializer("w", doubled := ort.OrtValue.ortvalue_from_numpy(2 * W))
    session, expected = ort.InferenceSession(path, options), X @ doubled.numpy() + B
    x, y = (maker.OrtValue.ortvalue_from_numpy(values) for values in (X, 0 * Y))
    assert_allclose(session.run(["y"], {"x": x}, run_options)[0], expected, rtol=1e-5)
    assert_allclose(session.run_with_ort_values(["y"], {"x": x})[0].numpy(), expected, rtol=1e-5)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    session.run_with_iobinding(binding, run_options)
    assert_allclose(y.numpy(), expected, rtol=1e-5)
    run_options.terminate = True
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, {"x": x}, run_options)


@pytest.mark.parametrize("maker", [onnxruntime, mortise], ids=lambda module: module.__name__)
def test_sequences_and_strings_pass_between_the_packages_as_values(ort, maker):
    first = maker.InferenceSession(
        serialised("(float[3] x) => (s, t) { s = SequenceConstruct(x, x)  t = Cast<to = 8>(x) }")
    )
    second = ort.InferenceSession(
        serialised("""(seq(float[3]) s, string[3] t) => (y) {
            a = ConcatFromSequence<axis = 0>(s)  b = Cast<to = 1>(t)
            y = Concat<axis = 0>(a, b) }""")
    )
    s, t = first.run_with_ort_values(None, {"x": maker.OrtValue.ortvalue_from_numpy(B)})
    (y,) = second.run_with_ort_values(None, {"s": s, "t": t})
    assert_allclose(y.numpy(), np.tile(B, 3), rtol=1e-5)


def test_an_optimised_model_is_saved_in_either_format_and_opened(ort, path, tmp_path):
    for name in ("optimised.onnx", "optimised.ort"):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(tmp_path / name)
        assert_allclose(ort.InferenceSession(path, options).run(["y"], {"x": X})[0], Y, rtol=1e-5)
        for source in (tmp_path / name, (tmp_path / name).read_bytes()):
            session = ort.InferenceSession(source)
            assert_allclose(session.run(["y"], {"x": X})[0], Y, rtol=1e-5)
            assert described(session.get_inputs()) == [("x", "tensor(float)", ["batch", 3])]
            assert isinstance(session.get_modelmeta(), ort.ModelMetadata)
            assert session.get_modelmeta().custom_metadata_map == {"character": "abc"}


def test_a_lora_adapter_applies_to_the_runs_that_activate_it(ort, session, tmp_path):
    parameters, adapter = ort.AdapterFormat(), ort.LoraAdapter()
    parameters.set_parameters({"b": (value := ort.OrtValue.ortvalue_from_numpy(5 * B))})
    parameters.export_adapter(str(tmp_path / "b.onnx_adapter"))
    adapter.Load(str(tmp_path / "b.onnx_adapter"))
    options, adapted = ort.RunOptions(), X @ W + value.numpy()
    assert_allclose(session.run(["y"], {"x": X}, options)[0], Y, rtol=1e-5)
    options.add_active_adapter(adapter)
    assert_allclose(session.run(["y"], {"x": X}, options)[0], adapted, rtol=1e-5)
    assert_allclose(session.run(["y"], {"x": X})[0], Y, rtol=1e-5)
    assert is_kept_if_ours(session)


def test_sparse_values_are_fed(ort):
    model = text_model("(a, float[3, 3] w) => (y) { y = com.microsoft.SparseToDenseMatMul(a, w) }")
    model.graph.input[0].type.CopyFrom(onnx.helper.make_sparse_tensor_type_proto(1, [2, 3]))
    shape, numbers, places = np.int64([2, 3]), np.float32([2, 3]), np.int64([[0, 1], [1, 2]])
    sparse = ort.SparseTensor.sparse_coo_from_numpy(
        shape, numbers, places, ort.OrtDevice.make("cpu", 0)
    )
    feeds = {"a": ort.OrtValue.ort_value_from_sparse_tensor(sparse)}
    feeds["w"] = ort.OrtValue.ortvalue_from_numpy(W)
    (y,) = ort.InferenceSession(model.SerializeToString()).run_with_ort_values(None, feeds)
    assert_allclose(y.numpy(), [2 * W[1], 3 * W[2]], rtol=1e-5)


def test_providers_are_chosen_by_device_or_by_policy(ort, path):
    by_device, by_policy = ort.SessionOptions(), ort.SessionOptions()
    by_device.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == CPU], {})
    by_policy.set_provider_selection_policy(ort.OrtExecutionProviderDevicePolicy.PREFER_GPU)
    for options in (by_device, by_policy):
        assert options.has_providers()
        session = ort.InferenceSession(path, options)
        assert session.get_providers() == [CPU]
        binding = ort.IOBinding(session)
        binding.bind_cpu_input("x", X)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        assert_allclose(binding.copy_outputs_to_cpu()[0], Y, rtol=1e-5)


def test_a_model_is_compiled_with_the_packages_options(ort, path):
    compiled = ort.ModelCompiler(ort.SessionOptions(), path).compile_to_bytes()
    assert_allclose(ort.InferenceSession(compiled).run(["y"], {"x": X})[0], Y, rtol=1e-5)


def test_the_rarer_methods_answer(ort, path):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = ort.InferenceSession(path, options)
    assert [len(session.get_input_memory_infos()), len(session.get_output_memory_infos())] == [1, 2]
    assert [device.ep_name for device in session.get_input_epdevices()] == [CPU]
    assert {part.ep_name for part in session.get_provider_graph_assignment_info()} == {CPU}
    session.set_tuning_results(session.get_tuning_results())
    session.set_ep_dynamic_options({"ep.dynamic.workload_type": "Efficient"})
    x = session.create_ortvalue_from_shape_and_type([2, 3], np.float32, "cpu")
    x.update_inplace(X)
    feeds, fetches = errors.OrtValueVector(), errors.OrtValueVector()
    feeds.push_back(x._ortvalue)
    host = ort.OrtDevice.make("cpu", 0)._get_c_device()
    session.run_with_ortvaluevector(ort.RunOptions(), ["x"], feeds, ["y"], fetches, [host])
    assert_allclose(fetches[0].numpy(), Y, rtol=1e-5)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    for vector in (binding.get_outputs_as_ortvaluevector(), binding._iobinding.get_outputs()):
        assert_allclose(vector[0].numpy(), Y, rtol=1e-5)
    assert isinstance(binding, ort.IOBinding)
    assert isinstance(binding.get_outputs()[0], ort.OrtValue)
    assert isinstance(session.get_session_options(), ort.SessionOptions)
    assert is_kept_if_ours(session)


def test_inputs_and_outputs_can_be_keys(session):
    names = {argument: argument.name for argument in session.get_inputs() + session.get_outputs()}
    assert names[session.get_outputs()[1]] == "size"


def test_a_sequence_has_the_element_type_of_its_tensors(ort):
    session = ort.InferenceSession(serialised("(float[3] x) => (y) { y = SequenceConstruct(x) }"))
    (y,) = session.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(B)})
    assert y.element_type() == onnx.TensorProto.FLOAT
