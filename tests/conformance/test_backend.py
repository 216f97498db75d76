import numpy as np
import pytest
from onnx import helper

import mortise
from mortise.adapters import backend
from tests.harness import seeded, text_model

A, B = seeded(2, 3), seeded(2, 3, seed=1)
SUBTRACT = text_model("(float[2, 3] a, float[2, 3] b) => (y) { y = Sub(a, b) }")


@pytest.mark.parametrize("inputs", [[A, B], {"b": B, "a": A}])
def test_inputs_and_outputs_go_by_order_or_by_name(inputs):
    outputs = backend.run_model(SUBTRACT, inputs)
    np.testing.assert_array_equal(outputs[0], A - B)
    assert outputs["y"] is outputs[0]


def test_keywords_reach_the_session():
    session = backend.prepare(SUBTRACT, providers=["CPUExecutionProvider"]).session
    assert session.get_placement().node_counts() == {"CPUExecutionProvider": 1}


@pytest.mark.parametrize(("keywords", "total"), [({}, 6), ({"opset_version": 11}, 2)])
def test_a_node_means_what_its_opset_says(keywords, total):
    """Before opset 13, Softmax flattens every axis but the first."""
    (y,) = backend.run_node(helper.make_node("Softmax", ["x"], ["y"]), seeded(2, 3, 4), **keywords)
    assert y.sum() == pytest.approx(total)


def test_a_node_may_leave_an_input_out():
    node = helper.make_node("Clip", ["x", "", "top"], ["y"])
    np.testing.assert_array_equal(backend.run_node(node, [A, np.float32(0)])[0], np.minimum(A, 0))


@pytest.mark.parametrize(
    ("inputs", "device", "cause"), [([A], "CPU", "1 inputs came"), ([A, B], "CUDA", "'CUDA'")]
)
def test_a_wrong_call_is_refused(inputs, device, cause):
    with pytest.raises(mortise.InvalidArgument, match=cause):
        backend.run_model(SUBTRACT, inputs, device)
