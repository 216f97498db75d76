"""The Gelu family."""

from mortise.compiler.ir.movement import narrow
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.sizes import guards
from mortise.ops.activations import gelu, swish
from mortise.ops.arguments import widened
from mortise.ops.checks import require_rank, require_shape
from mortise.ops.foreign import foreign_op


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    """In the working type, with a vector added along the last axis."""
    if bias is None:
        return widened(x)
    require_rank(x, "the input", 1)
    require_shape(bias, x.shape[-1:], "the bias")
    return widened(x) + widened(bias)


@foreign_op("Gelu")
@foreign_op("BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(biased(x, bias)).cast(x.dtype)


@foreign_op("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(biased(x, bias), approximate="tanh").cast(x.dtype)


@foreign_op("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


@foreign_op("BiasSplitGelu")
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    require_rank(x, "the input", 3, 3)
    y = biased(x, bias)
    if not guards.is_equal(y.shape[-1] % 2, 0):
        raise guards.invalid("the last axis of {} cannot be halved", x.shape)
    half = y.shape[-1] // 2
    values, gates = (narrow(y, y.rank - 1, start, half) for start in (0, half))
    return (values * gelu(gates)).cast(x.dtype)
