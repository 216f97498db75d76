import copy
import importlib
import pickle
import pkgutil
import subprocess
import sys

import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnxruntime import InferenceSession, IOBinding

import mortise
from tests.adapters.observing import CPU, providers_used, serialised
from tests.harness import SIMD, seeded, text_model

MODEL = text_model("(float[n] x) => (y) { y = Neg(x) }").SerializeToString()
X = seeded(3)


class Labelled(InferenceSession):
    """Its base was imported before `install`, and its private names are its own."""

    def __init__(self, label):
        InferenceSession.__init__(self, MODEL, providers=[CPU])
        self._open, self._runtime = label, None

    def run(self, x):
        return super().run(None, {self._inputs_meta[0].name: x})[0]


def used_by(session):
    return providers_used(InferenceSession.run, session, None, {"x": X})


def test_each_session_stays_what_it_was_made_as():
    classes = InferenceSession, IOBinding, onnxruntime.SessionOptions
    before = [(kind.__mro__, dict(vars(kind))) for kind in classes]
    ours, stock = [], [InferenceSession(MODEL), Labelled("early")]
    for _ in range(2):
        mortise.install([SIMD])
        mortise.install([SIMD])
        try:
            assert issubclass(onnxruntime.InferenceSession, mortise.InferenceSession)
            ours += [InferenceSession(MODEL), Labelled("late")]
            assert list(map(type, ours[-2:])) == [InferenceSession, Labelled]
            assert list(map(used_by, ours)) == [{SIMD}] * len(ours)
            stock[0].set_providers([CPU])
            assert not any(map(used_by, stock))
            assert not hasattr(stock[0], "get_placement")
        finally:
            mortise.uninstall()
        stock.append(InferenceSession(MODEL))
        assert not any(map(used_by, stock))
        assert all(isinstance(session, onnxruntime.InferenceSession) for session in ours + stock)
        assert all(providers_used(session.run, X) == {SIMD} for session in ours[1::2])
        assert all(providers_used(session.run, None, {"x": X}) == {SIMD} for session in ours[::2])
    assert [(kind.__mro__, dict(vars(kind))) for kind in classes] == before


@pytest.mark.usefixtures("installed")
def test_a_binding_class_that_was_imported_earlier_reaches_our_kernels():
    class Counted(IOBinding):
        runs = 0

    for kind in (IOBinding, Counted):
        binding = kind(session := InferenceSession(MODEL))
        binding.bind_cpu_input("x", X)
        binding.bind_output("y")
        assert providers_used(session.run_with_iobinding, binding) == {SIMD}
        assert isinstance(binding, kind)
        assert_allclose(binding.get_outputs()[0].numpy(), -X)


def test_a_wrapper_round_the_constructor_still_runs(monkeypatch):
    seen, construct = [], InferenceSession.__init__

    def wrapper(session, model):
        seen.append(model)
        construct(session, model, providers=[CPU])

    monkeypatch.setattr(InferenceSession, "__init__", wrapper)
    mortise.install([SIMD])
    try:
        assert (used_by(InferenceSession(MODEL)), seen) == ({SIMD}, [MODEL])
    finally:
        mortise.uninstall()


@pytest.mark.parametrize("change", [None, "length", "initializer", "external"])
def test_options_from_before_install_keep_their_effect(change, request, tmp_path):
    options, value = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(2 * X)
    options.intra_op_num_threads = 1
    if change == "length":
        options.add_free_dimension_override_by_name("n", 3)
    elif change == "initializer":
        options.add_initializer("w", value)
    elif change == "external":
        options.add_external_initializers(["w"], [value])
    model = text_model("(float[n] x) => (y) { y = Add(x, w) }", w=X)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    stock = InferenceSession(tmp_path / "m.onnx", options)
    request.getfixturevalue("installed")
    session = InferenceSession(tmp_path / "m.onnx", options)
    assert_allclose(session.run(None, {"x": X}), stock.run(None, {"x": X}))
    assert session.get_inputs()[0].shape == stock.get_inputs()[0].shape
    assert used_by(session) == (set() if change else {SIMD})


def test_a_session_is_unpickled_where_nothing_is_installed():
    mortise.install([SIMD])
    try:
        session = Labelled("cat")
        data = pickle.dumps([session, session.get_outputs(), session.get_modelmeta()])
        assert providers_used(copy.deepcopy(session).run, X) == {SIMD}
    finally:
        mortise.uninstall()
    received, (output,), metadata = pickle.loads(data)
    received = pickle.loads(pickle.dumps(received))
    assert (received._open, output.shape, metadata.graph_name) == ("cat", ["n"], "case")
    assert isinstance(received, Labelled)
    assert providers_used(received.run, X) == {SIMD}


@pytest.mark.usefixtures("installed")
@pytest.mark.filterwarnings("error")
def test_our_providers_go_ahead_of_a_librarys_own():
    for listed in (None, [CPU], [(CPU, {})], onnxruntime.get_available_providers()):
        session = onnxruntime.InferenceSession(MODEL, providers=listed)
        assert session.get_placement().node_counts() == {SIMD: 1}
    session.set_providers([CPU])
    assert session.get_providers()[:2] == [SIMD, CPU]


@pytest.mark.usefixtures("installed")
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
    y.update_inplace(mortise.OrtValue(x._ortvalue))
    assert_allclose(y.numpy(), X)
    run_options.terminate = True
    with pytest.raises(mortise.Fail, match="terminate"):
        session.run(None, {"x": x}, run_options)


@pytest.mark.usefixtures("installed")
def test_the_fallback_is_still_the_real_onnxruntime():
    model = text_model("(string[n] x) => (y) { y = StringConcat(x, x) }").SerializeToString()
    session = onnxruntime.InferenceSession(model)
    assert session.get_placement().node_counts() == {CPU: 1}
    assert session.run(None, {"x": ["a"]})[0].tolist() == ["aa"]


@pytest.mark.usefixtures("installed")
def test_a_fallback_partition_takes_large_weights():
    mortise.install([CPU])
    w, x = seeded(64, 64), seeded(64)
    session = InferenceSession(serialised("(float[64] x) => (y) { y = MatMul(x, w) }", w=w))
    assert providers_used(session.run, None, {"x": x}) == {CPU}
    assert_allclose(session.run(None, {"x": x})[0], x @ w, atol=1e-5)


@pytest.mark.opencl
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
    assert not hasattr(mortise, "Misspelt")


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_every_public_name_of_onnxruntime_resolves():
    assert public(dir(onnxruntime)) - set(dir(mortise)) == set()
    assert [name for name in public(dir(onnxruntime)) if not hasattr(mortise, name)] == []
    for name in public(dir(onnxruntime)):
        if isinstance(theirs := getattr(onnxruntime, name), type):
            ours = getattr(mortise, name)
            fields = {*dir(ours), *getattr(ours, "__annotations__", ())}
            assert public(dir(theirs)) - fields <= {"name", "value"}, name


def test_onnxruntimes_submodules_are_imported_through_mortise():
    packages = [module.name for module in pkgutil.iter_modules(onnxruntime.__path__)]
    modules = ["_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
    for name in [*(f"capi.{module}" for module in modules), *packages]:
        theirs = importlib.import_module(f"onnxruntime.{name}")
        assert importlib.import_module(f"mortise.{name}") is theirs
        assert theirs.__spec__.name == f"onnxruntime.{name}"
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("mortise.capi.misspelt")


def test_the_fallback_works_with_onnxruntimes_global_thread_pool():
    script = f"""if True:
        import mortise, onnxruntime
        onnxruntime.set_global_thread_pool_sizes(1, 1)
        options = mortise.SessionOptions()
        options.use_per_session_threads = False
        session = mortise.InferenceSession({MODEL!r}, options, [{CPU!r}])
        print(*session.get_placement().node_counts(), session.run(None, dict(x=[2.0]))[0])"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{CPU} [-2.]\n"
