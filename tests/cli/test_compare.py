import json
import math

import numpy as np
import onnx
import pytest

from mortise.cli.shared.values import relative_distance
from tests.cli.numpy_provider import NumpyProvider
from tests.harness import text_model


class WrongProvider(NumpyProvider):
    name = "WrongExecutionProvider"

    def kernels(self, graph):
        return super().kernels(graph) | {"Exp": lambda x: np.exp(x) * np.float32(1.01)}


class WrongWhenFusedProvider(WrongProvider):
    name = "FusingExecutionProvider"

    def kernels(self, graph):
        """Exp is wrong whenever its operand is not an output too."""
        return (
            NumpyProvider.kernels(self, graph) if "b" in graph.outputs else super().kernels(graph)
        )


@pytest.fixture(autouse=True)
def _model(command, add_provider):
    graph = """(float[4, 5] x) => (y) {
        [first] a = Abs(x)  [second] b = Neg(a)  [third] c = Exp(b)
        [fourth] d = Abs(c)  [fifth] y = Add(d, a)
    }"""
    onnx.save(text_model(graph), "m.onnx")
    add_provider(WrongProvider)
    add_provider(WrongWhenFusedProvider)


@pytest.mark.parametrize("sides", ["", "-p simd", "-p simd -p cpu"])
def test_right_providers_agree(command, sides):
    status, out, _ = command(f"compare m.onnx {sides}")
    assert (status, "agree within" in out) == (0, True)


@pytest.mark.parametrize(("name", "fused"), [("wrong", False), ("fusing", True)])
def test_the_first_wrong_node_is_found(command, name, fused):
    status, out, _ = command(f"compare m.onnx -p {name} --json")
    parting = json.loads(out)["first_parting"]
    assert status == 1
    assert (parting["node"], parting["number"], parting["only_when_fused"]) == ("third", 2, fused)
    assert parting["outputs"][0]["distance"] == pytest.approx(0.01, rel=1e-3)
    assert "first differ at Exp 'third'" in command(f"compare m.onnx -p {name}").out


def test_the_tolerance_decides(command):
    assert command("compare m.onnx -p wrong --tolerance 0.02").status == 0


def test_a_model_with_external_data_is_searched_and_left_as_it_was(command, tmp_path):
    graph = "(float[3, 600] x) => (y) { a = Mul(x, w)  [culprit] b = Exp(a)  y = Abs(b) }"
    model = text_model(graph, w=np.full(600, 0.5, np.float32))
    onnx.save(model, "big.onnx", save_as_external_data=True, location="big.data")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "first differ at Exp 'culprit'" in command("compare big.onnx -p wrong").out
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_three_sides_are_refused(command):
    assert "at most twice, not 3 times" in command("compare m.onnx -p cpu -p simd -p wrong").err


@pytest.mark.parametrize(
    ("found", "expected", "distance"),
    [
        ([3.0, 5.0], [3.0, 4.0], 0.2),
        ([3e200, 5e200], [3e200, 4e200], 0.2),
        ([np.nan, -np.inf, 2.0], [np.nan, -np.inf, 1.0], 1),
        ([np.nan], [1.0], math.inf),
        ([np.inf], [-np.inf], math.inf),
        ([1.0], [0.0], math.inf),
        ([1.0], [[1.0]], math.inf),
        ([1], [1.0], math.inf),
        ([], [], 0),
        (["a"], ["b"], math.inf),
    ],
)
def test_distance(found, expected, distance):
    assert relative_distance(np.array(found), np.array(expected)) == pytest.approx(distance)
