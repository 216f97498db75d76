"""Where `onnx.reference` is wrong, its provider gives onnxruntime's result all the same."""

import numpy as np
import pytest

import mortise
from tests.harness import check, node_case, seeded

IMAGE = seeded(1, 2, 5, 5)
CELL = seeded(3, 2, 4), seeded(1, 3, 4), seeded(1, 3, 3)
REGION = np.float32([[0, 1, 3, 4]]), np.int64([0])

CASES = [
    *(node_case(op, IMAGE, opset=11) for op in ("Softmax", "LogSoftmax", "Hardmax")),
    node_case("GridSample", IMAGE, seeded(1, 6, 6, 2), mode="cubic", padding_mode="border"),
    node_case("RoiAlign", IMAGE, *REGION, opset=10),
    node_case("MaxPool", IMAGE, auto_pad="SAME_LOWER", kernel_shape=[2, 2], strides=[2, 2]),
    node_case("ConvTranspose", IMAGE, seeded(2, 2, 2, 2), seeded(4), group=2),
    node_case("AffineGrid", seeded(1, 2, 3), np.int64([1, 1, 3, 1]), align_corners=1),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.model.graph.node[0].op_type)
def test_the_result_is_onnxruntimes(case):
    check("ReferenceExecutionProvider", case)


@pytest.mark.parametrize(
    "case",
    [
        node_case("RNN", *CELL, hidden_size=3, clip=0.3),
        node_case("RNN", *CELL, None, np.int32([1, 3]), hidden_size=3),
    ],
    ids=["clip", "lengths"],
)
def test_what_cannot_be_corrected_is_refused(case):
    with pytest.raises(mortise.Unsupported, match="gives wrong values for RNN"):
        check("ReferenceExecutionProvider", case)
