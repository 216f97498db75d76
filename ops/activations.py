"""Activation functions."""

import math

from mortise.compiler.dtypes import F64, FLOATS
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Expr
from mortise.compiler.ir.tensor import Tensor, elementwise
from mortise.ops.table import op


def sigmoid_of(x: Expr) -> Expr:
    return 1 / (1 + (-x).call("exp"))


def softplus_of(x: Expr) -> Expr:
    return x.maximum(0) + (-abs(x)).call("exp").call("log1p")


def hard_sigmoid_of(x: Expr, alpha: float, beta: float) -> Expr:
    return (x * alpha + beta).maximum(0).minimum(1)


@op("Relu")
def relu(x: Tensor) -> Tensor:
    return x.maximum(0)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return elementwise(lambda v: where(v < 0, v * alpha, v), x)


@op("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return elementwise(lambda v, s: where(v < 0, v * s, v), x, slope)


@op("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return elementwise(lambda v: where(v > alpha, v, 0), x)


@op("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = x if x.dtype in FLOATS else x.cast(F64)
    y = elementwise(lambda v: where(v < -lambd, v + bias, where(v > lambd, v - bias, 0)), real)
    return y.cast(x.dtype)


@op("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return elementwise(lambda v: where(v < 0, v.call("expm1") * alpha, v), x)


@op("Selu")
def selu(
    x: Tensor, *, alpha: float = 1.67326319217681884, gamma: float = 1.0507010221481323
) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@op("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return elementwise(lambda v: v.maximum(0) + ((v / alpha).call("expm1") * alpha).minimum(0), x)


@op("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return elementwise(sigmoid_of, x)


@op("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return elementwise(lambda v: v * sigmoid_of(v * alpha), x)


@op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return elementwise(lambda v: hard_sigmoid_of(v, alpha, beta), x)


@op("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return elementwise(lambda v: v * hard_sigmoid_of(v, 1 / 6, 0.5), x)


@op("Softplus")
def softplus(x: Tensor) -> Tensor:
    return elementwise(softplus_of, x)


@op("Softsign")
def softsign(x: Tensor) -> Tensor:
    return elementwise(lambda v: v / (1 + abs(v)), x)


@op("Mish")
def mish(x: Tensor) -> Tensor:
    return elementwise(lambda v: v * softplus_of(v).call("tanh"), x)


@op("Gelu", choices={"approximate": ("none", "tanh")})
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    def element(v: Expr) -> Expr:
        if approximate == "tanh":
            curve = ((v + v * v * v * 0.044715) * math.sqrt(2 / math.pi)).call("tanh")
        else:
            curve = (v * math.sqrt(0.5)).call("erf")
        return v * 0.5 * (1 + curve)

    return elementwise(element, x)
