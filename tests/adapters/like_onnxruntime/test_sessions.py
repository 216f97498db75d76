"""Opening a session, what it says of its model, and its classes and providers."""

import inspect

import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from tests.adapters.like_onnxruntime.common import X, Y, described
from tests.adapters.observing import CPU, serialised
from tests.harness import seeded, text_model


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


def test_the_cpu_provider_takes_any_option(ort, path):
    options = {"enable_cpu_mem_arena": False, "arena_extend_strategy": 1, "device_id": 0}
    session = ort.InferenceSession(path, providers=[CPU], provider_options=[options])
    assert_allclose(session.run(["y"], {"x": X})[0], Y, rtol=1e-5)


def test_inputs_and_outputs_can_be_keys(session):
    names = {argument: argument.name for argument in session.get_inputs() + session.get_outputs()}
    assert names[session.get_outputs()[1]] == "size"
