"""The options of sessions and runs, profiles and logging."""

import json
from pathlib import Path

import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnxruntime.capi import onnxruntime_pybind11_state as errors

import mortise
from tests.adapters.like_onnxruntime.common import B, W, X, Y, is_kept_if_ours
from tests.harness import text_model
from tests.harness.running import native_log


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
