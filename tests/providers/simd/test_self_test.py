"""Where Simd cannot work, models still run."""

import pytest

from tests.harness.storing import python

RUN = """
    import numpy as np, mortise
    from tests.harness.storing import EMBEDDING, IDS, embedded
    for _ in range(2):
        session = mortise.InferenceSession(
            EMBEDDING.SerializeToString(), providers=["SimdExecutionProvider"]
        )
        assert np.allclose(session.run(None, IDS)[0], embedded(IDS["ids"]), rtol=1e-4)
        print(list(session.get_placement().node_counts()))
    print(mortise.providers.registry.unavailable_reason("SimdExecutionProvider"))
"""


@pytest.mark.parametrize(
    ("breakage", "reason"),
    [
        ("import sys; sys.modules['llvmlite.binding'] = None", "compiler's self-test failed"),
        ("from mortise.system import host; host.c_function = None", "its self-test failed"),
    ],
)
def test_the_fallback_runs_the_model_and_the_reason_is_given(breakage, reason, request):
    pytest.importorskip("onnxruntime", reason="the fallback cannot run on an emulated CPU")
    finished = python(f"    {breakage}{RUN}", cwd=request.config.rootpath)
    *placements, found = finished.stdout.splitlines()
    assert placements == ["['CPUExecutionProvider']"] * 2, finished.stderr
    assert reason in found
