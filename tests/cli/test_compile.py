import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import mortise
from mortise.providers.simd.native.target import host_targets
from tests.harness import SIMD
from tests.harness.storing import EMBEDDING, embedded, options_with


@pytest.fixture(autouse=True)
def _files(command):
    onnx.save(EMBEDDING, "model.onnx")
    np.savez("none.npz", ids=np.arange(0))


@pytest.mark.parametrize(
    "examples", ["-e n=4 -e none.npz", "-e ids=0 -d n=4", "-i none.npz -e n=4"]
)
def test_the_file_serves_each_example_on_each_target(command, examples):
    isa = list(host_targets())[-1]
    status, out, _ = command(f"compile model.onnx -p simd {examples} --target native,{isa}")
    assert (status, out.split()[:2]) == (0, ["Wrote", "model.mortise"])
    options = options_with(compiled_model="model.mortise", require_compiled_model=1)
    for provider in (SIMD, (SIMD, {"isa": isa})):
        session = mortise.InferenceSession("model.onnx", options, [provider])
        for ids in (np.arange(0), np.arange(7)):
            assert_allclose(session.run(None, {"ids": ids})[0], embedded(ids), rtol=1e-4)
        assert session.get_compile_counts()["compilations"] == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-o model.onnx", "so it is kept"),
        ("-e n=many", "a non-negative integer"),
        ("-e batch=2", "free dimensions are ['n']"),
        ("--target z80", "neon-dotprod"),
    ],
)
def test_a_mistake_is_explained(command, line, message):
    status, _, err = command(f"compile model.onnx {line}")
    assert (status, message in " ".join(err.split())) == (1, True)
