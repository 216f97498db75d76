"""Features that Mortise leaves to a real onnxruntime session."""

import numpy as np
import onnx
from numpy.testing import assert_allclose
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from tests.adapters.like_onnxruntime.common import B, W, X, Y, described, is_kept_if_ours
from tests.adapters.observing import CPU
from tests.harness import text_model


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
