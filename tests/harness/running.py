import re
from importlib.util import find_spec
from unittest import mock

import numpy as np
from onnx.reference import ReferenceEvaluator

import mortise
from mortise.providers.compiled.workspace import Workspace
from tests.harness.guard_bytes import Guards, each_arena_slot_apart

SIMD = "SimdExecutionProvider"
OPENCL = "OpenCLExecutionProvider"
OUR_PROVIDERS = [SIMD, OPENCL]

_RANDOM = re.compile(rb"Random|Bernoulli|Multinomial|Dropout")


def open_session(providers, model, *, fallback=False, fusion=True, threads=2):
    """`providers` is one provider or a list; a provider is a name or a (name, options) pair."""
    options = mortise.SessionOptions()
    options.intra_op_num_threads = threads
    if not fallback:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    if not fusion:
        options.graph_optimization_level = mortise.GraphOptimizationLevel.ORT_DISABLE_ALL
    listed = providers if isinstance(providers, list) else [providers]
    return mortise.InferenceSession(model.SerializeToString(), options, listed)


def run(provider, case, **settings):
    """The outputs from the provider's own kernels, which have to stay within their tensors."""
    return run_each(provider, case.model, case.feeds, **settings)[0]


@mock.patch.object(Workspace, "arrange", each_arena_slot_apart)
def run_each(provider, model, *runs, **settings):
    """The same for several sets of feeds, in one session."""
    name, options = provider if isinstance(provider, tuple) else (provider, {})
    if name not in OUR_PROVIDERS:
        session = open_session(provider, model, **settings)
        return [session.run(None, feeds) for feeds in runs]
    device = options.get("device", "cpu" if name == SIMD else "opencl")
    guards, results = Guards(device), []
    session = open_session((name, {"allocator": guards, **options}), model, **settings)
    repeats_itself = not _RANDOM.search(b"".join(n.SerializeToString() for n in model.graph.node))
    for feeds in runs:
        results.append(session.run(None, feeds))
        if all(map(_is_numbers, (*feeds.values(), *results[-1]))):
            again = _run_guarded(session, guards, feeds, results[-1])
            for first, second in zip(results[-1], again, strict=True):
                same = first.tobytes() == second.tobytes()
                assert same or not repeats_itself, "the result depends on where the tensors lie"
        guards.check()
    return results


def _is_numbers(value):
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OUS" and value.dtype.isnative


def _run_guarded(session, guards, feeds, like):
    binding, inputs = session.io_binding(), {name: guards.tensor(x) for name, x in feeds.items()}
    outputs = list(map(guards.empty, like))
    for name, tensor in inputs.items():
        binding.bind_ortvalue_input(name, tensor)
    for declared, tensor in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(declared.name, tensor)
    session.run_with_iobinding(binding)
    for name, tensor in inputs.items():
        assert tensor.numpy(copy=True).tobytes() == feeds[name].tobytes(), f"{name} was changed"
    return [tensor.numpy(copy=True) for tensor in outputs]


def oracle(case):
    """onnxruntime's outputs, without its optimiser, which fuses some look-alikes."""
    if not find_spec("onnxruntime"):  # It cannot be loaded on an emulated Arm CPU.
        return ReferenceEvaluator(case.model).run(None, case.feeds)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
    return session.run(None, case.feeds)


def check(provider, case, *expected, rtol=1e-4, atol=1e-5, **settings):
    """Compare with the expected outputs, or else with the oracle's. Integers have to be equal."""
    for found, wanted in zip(
        run(provider, case, **settings), expected or oracle(case), strict=True
    ):
        wanted = np.asarray(wanted)
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        if "float" in wanted.dtype.name:
            np.testing.assert_allclose(found.astype(float), wanted.astype(float), rtol, atol)
        else:
            np.testing.assert_array_equal(found, wanted)


def native_log(text):
    """On Windows onnxruntime logs in wide characters, and under Wine it misses DirectX."""
    return re.sub(r"Failed to create DXGI factory.\s*|\0|\r", "", text)
