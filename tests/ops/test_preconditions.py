import numpy as np
import pytest

from tests.harness import node_case, seeded
from tests.ops.checking import refused


@pytest.mark.parametrize("name", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_a_loss_needs_a_target_for_each_row_and_a_weight_for_each_class(name):
    scores, target = seeded(4, 3), np.int64([2, 0, 0, 1])
    refused(node_case(name, scores, target[:3]), r"target has the shape \[3\], not \[4\]")
    refused(node_case(name, scores, target, seeded(4)), r"weights has the shape \[4\], not \[3\]")


@pytest.mark.parametrize("name", ["GeGLU", "SwiGLU"])
def test_a_gate_does_not_broadcast(name):
    refused(node_case(name, seeded(2, 3), seeded(3), opset=29), r"B has the shape \[3\]")
