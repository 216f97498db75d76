"""A model that was compiled on x86 runs on Arm. `make test-arm` runs this file on each in turn."""

import platform
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mortise
from tests.harness import SIMD, seeded
from tests.harness.storing import TWO_STAGES, options_with

FOLDER = Path(__file__).parents[3] / "build" / "shipped"
FEEDS = {"x": seeded(2, 3, 12, 12)}


def compile_for_arm():
    FOLDER.mkdir(parents=True, exist_ok=True)
    (model := FOLDER / "model.onnx").write_bytes(TWO_STAGES.SerializeToString())
    targets = ["native", "neon", "neon-dotprod", "neon-i8mm"]
    mortise.compile_model(model, FOLDER / "model.mortise", FEEDS, targets=targets, providers=[SIMD])
    np.save(FOLDER / "y.npy", mortise.InferenceSession(model).run(None, FEEDS)[0])


@pytest.mark.skipif(
    platform.machine() != "aarch64" or not FOLDER.exists(), reason="it needs `make test-arm`"
)
def test_a_file_from_x86_gives_the_bits_of_a_fresh_compilation():
    strict = {"disable_cpu_ep_fallback": 1}
    named = options_with(
        compiled_model=FOLDER / "model.mortise", require_compiled_model=1, **strict
    )
    shipped, fresh = (
        mortise.InferenceSession(FOLDER / "model.onnx", options, [SIMD])
        for options in (named, options_with(**strict))
    )
    (y,) = shipped.run(None, FEEDS)
    assert shipped.get_compile_counts() == {"compilations": 0, "cache_hits": 2}
    assert_allclose(y, np.load(FOLDER / "y.npy"), atol=1e-4)
    assert_array_equal(y, fresh.run(None, FEEDS)[0])


if __name__ == "__main__":
    compile_for_arm()
