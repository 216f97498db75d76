"""What ONNX asks of the inputs of operators that it defines by function bodies.

A body would broadcast, or read only a part of, inputs whose shapes do not agree.
"""

from mortise.compiler.ir.movement import replaced
from mortise.compiler.ir.tensor import Tensor
from mortise.ops.checks import require_rank, require_shape
from mortise.ops.table import precondition


@precondition("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss(scores: Tensor, target: Tensor, weights: Tensor | None = None) -> None:
    require_rank(scores, "the input", 2)
    require_shape(target, replaced(scores.shape, 1), "the target")
    if weights is not None:
        require_shape(weights, scores.shape[1:2], "the list of weights")


@precondition("GeGLU", "SwiGLU")
def gated(gate: Tensor, value: Tensor) -> None:
    require_shape(value, gate.shape, "B")
