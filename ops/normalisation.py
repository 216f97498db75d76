"""Softmaxes and norms. Fusion makes one kernel of each, as it does when a model spells one out."""

from collections.abc import Callable, Sequence

from mortise.compiler.ir import movement
from mortise.compiler.ir.interpreter import precomputed
from mortise.compiler.ir.movement import reduce, reshape
from mortise.compiler.ir.tensor import Tensor
from mortise.ops.arguments import axis_of, dtype_of, require_rank, widened
from mortise.ops.reductions import average
from mortise.ops.table import op


def _log_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    shifted = x - reduce("maximum", x, axes)
    return shifted - reduce("add", shifted.call("exp"), axes).call("log")


def _register(name: str, function: Callable[[Tensor, Sequence[int]], Tensor]) -> None:
    @op(name, since=13)
    def along_one_axis(x: Tensor, *, axis: int = -1) -> Tensor:
        return function(widened(x), [axis_of(axis, x.rank)]).cast(x.dtype)

    @op(name)
    def along_trailing_axes(x: Tensor, *, axis: int = 1) -> Tensor:
        return function(widened(x), range(axis_of(axis, x.rank), x.rank)).cast(x.dtype)


_register("Softmax", movement.softmax)
_register("LogSoftmax", _log_softmax)


def standardised(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1 along the axes; its mean; and 1 over its deviation."""
    mean = average(x, axes)
    centred = x - mean
    scale = 1 / (average(centred * centred, axes) + epsilon).call("sqrt")
    return centred * scale, mean, scale


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """A vector, shaped to broadcast along the second axis of `x`."""
    return reshape(values, (x.shape[1] if x.rank > 1 else 1, *[1] * (x.rank - 2)))


@op("LayerNormalization", outputs=3)
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    y, *statistics = standardised(widened(x), range(axis_of(axis, x.rank), x.rank), epsilon)
    y = y * scale.cast(y.dtype)
    if bias is not None:
        y = y + bias.cast(y.dtype)
    return [y.cast(x.dtype), *(value.cast(dtype_of(stash_type)) for value in statistics)]


@op("RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    wide = widened(x)
    mean_square = average(wide * wide, range(axis_of(axis, x.rank), x.rank))
    y = wide * (1 / (mean_square + epsilon).call("sqrt"))
    return (y * scale.cast(y.dtype)).cast(scale.dtype)


@op("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    require_rank(x, "the input", 2)
    y, _, _ = standardised(widened(x), range(2, x.rank), epsilon)
    return (y * per_channel(widened(scale), x) + per_channel(widened(bias), x)).cast(x.dtype)


@op("BatchNormalization", choices={"training_mode": (0,), "spatial": (1,)})
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Tensor:
    y = widened(x)
    scale, bias, mean, variance = (v.cast(y.dtype) for v in (scale, bias, mean, variance))
    factor = precomputed(scale / (variance + epsilon).call("sqrt"))
    offset = precomputed(bias - mean * factor)
    return (y * per_channel(factor, x) + per_channel(offset, x)).cast(x.dtype)
