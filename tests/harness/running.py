import numpy as np
import onnxruntime

import mortise

SIMD = "SimdExecutionProvider"
OUR_PROVIDERS = [SIMD]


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
    """The outputs from the provider's own kernels."""
    return open_session(provider, case.model, **settings).run(None, case.feeds)


def oracle(case):
    """onnxruntime's outputs, without its optimiser, which fuses some look-alikes."""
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
