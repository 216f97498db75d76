"""Every test in this folder runs on onnxruntime, on Mortise, and on onnxruntime after `install`."""

import onnx
import onnxruntime
import pytest

import mortise
from tests.adapters.like_onnxruntime.common import B, W
from tests.harness import text_model


@pytest.fixture(params=["onnxruntime", "mortise", "installed"])
def ort(request):
    if request.param == "installed":
        request.getfixturevalue("installed")
    return mortise if request.param == "mortise" else onnxruntime


@pytest.fixture
def ahead_of_any_list(request, ort):
    """How many providers `install` has put there."""
    return int(request.node.callspec.params["ort"] == "installed")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    graph = """(float[batch, 3] x, float[3] b) => (float[batch, 3] y, int64[2] size) {
        a = MatMul(x, w)  y = Add(a, b)  size = Shape(x) }"""
    model = text_model(graph, w=W, b=B)
    model.producer_name, model.model_version, model.doc_string = "maker", 7, "about"
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    onnx.helper.set_model_props(model, {"character": "abc"})
    path = tmp_path_factory.mktemp("model") / "model.onnx"
    onnx.save(model, path)
    return path


@pytest.fixture
def session(ort, path):
    return ort.InferenceSession(path)
