"""Norms. Fusion makes one kernel of each, as it does when a model spells one out."""

import math
from collections.abc import Sequence

from mortise.compiler.dtypes import F32, F64
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.interpreter import precomputed
from mortise.compiler.ir.movement import load_or, reduce, replaced, reshape
from mortise.compiler.ir.scalar import Expr
from mortise.compiler.ir.tensor import Tensor, elementwise, fold
from mortise.compiler.sizes.indexing import Shape
from mortise.ops.arguments import axis_of, axis_set, dtype_of, widened
from mortise.ops.checks import broadcast_one_way, divided, require_rank, require_shape
from mortise.ops.foreign import foreign_op
from mortise.ops.reductions import average, mean_square, p_norm
from mortise.ops.table import op


def _centre(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The mean, which for equal values is exactly that value: a norm would magnify any error."""
    mean = average(x, axes)
    if x.dtype != F64:
        return mean
    # No wider type can hold the sum, so a second pass finds what the first rounded away.
    error = average(x - mean, axes)
    return mean + where(abs(error) < math.inf, error, 0)


def standardised(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1 along the axes; its mean; and 1 over its deviation."""
    mean = _centre(x, axes)
    centred = x - mean
    scale = 1 / (mean_square(centred, axes) + epsilon).call("sqrt")
    return centred * scale, mean, scale


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """A vector, shaped to broadcast along the second axis of `x`."""
    require_rank(values, "an input with a value for each channel", 1, 1)
    return reshape(values, (x.shape[1] if x.rank > 1 else 1, *[1] * (x.rank - 2)))


def root_mean_scaled(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor]:
    """`x` with a mean square of 1 along the axes, and the factor that made it so."""
    scale = 1 / (mean_square(x, axes) + epsilon).call("sqrt")
    return x * scale, scale


def affine(x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    y = x * broadcast_one_way(scale, x.shape, "the scale").cast(x.dtype)
    return y if bias is None else y + broadcast_one_way(bias, x.shape, "the bias").cast(x.dtype)


def axes_from(axis: int, x: Tensor) -> range:
    return range(axis_of(axis, x.rank), x.rank)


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
    y, *statistics = standardised(widened(x), axes_from(axis, x), epsilon)
    stashed = [value.cast(dtype_of(stash_type)) for value in statistics]
    return [affine(y, scale, bias).cast(x.dtype), *stashed]


@foreign_op("SimplifiedLayerNormalization", (1, F32), domain="")  # onnxruntime's, despite that.
@op("RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    y, factor = root_mean_scaled(widened(x), axes_from(axis, x), epsilon)
    return [affine(y, scale).cast(scale.dtype), factor.cast(F32)]


@op("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    require_rank(x, "the input", 3)
    y, _, _ = standardised(widened(x), range(2, x.rank), epsilon)
    return affine(y, per_channel(scale, x), per_channel(bias, x)).cast(x.dtype)


def standardised_groups(x: Tensor, groups: int, epsilon: float) -> Tensor:
    """In the working type, with the channels' axis split into the groups and their members."""
    members = divided(x.shape[1], groups, "{} channels cannot form {} groups")
    grouped = reshape(widened(x), replaced(x.shape, 1, groups, members))
    return standardised(grouped, range(2, grouped.rank), epsilon)[0]


def _register_group_norm(since: int, scales_each_channel: bool) -> None:
    @op("GroupNormalization", since=since)
    def group_norm(
        x: Tensor,
        scale: Tensor,
        bias: Tensor,
        *,
        num_groups: int,
        epsilon: float = 1e-5,
        stash_type: int = 1,
    ) -> Tensor:
        require_rank(x, "the input", 2)
        y = standardised_groups(x, num_groups, epsilon)
        shape = num_groups, y.shape[2] if scales_each_channel else 1, *[1] * (x.rank - 2)
        y = affine(y, reshape(scale, shape), reshape(bias, shape))
        return reshape(y.cast(x.dtype), x.shape)


_register_group_norm(18, scales_each_channel=False)
_register_group_norm(21, scales_each_channel=True)


@op("BatchNormalization", since=14, outputs=3)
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
) -> list[Tensor]:
    y = widened(x)
    shape = per_channel(scale, x).shape if spatial else x.shape[1:]
    parameters = scale, bias, mean, variance
    for parameter in parameters:
        require_shape(parameter, shape[:1] if spatial else shape or (1,), "a parameter")
    gain, shift, centre, var = (reshape(v.cast(y.dtype), shape) for v in parameters)
    if not training_mode:
        factor = precomputed(gain / (var + epsilon).call("sqrt"))
        y = affine(y, factor, precomputed(shift - centre * factor))
        return [y.cast(x.dtype), mean, variance]
    axes = [0, *range(2, x.rank)] if spatial else [0]
    own_centre = reshape(_centre(y, axes), shape)
    centred = y - own_centre
    own_var = reshape(mean_square(centred, axes), shape)
    deviation = (own_var + epsilon).call("sqrt")
    statistics = (
        centre * momentum + own_centre * (1 - momentum),
        var * momentum + own_var * (1 - momentum),
        own_centre,
        1 / deviation,  # What onnxruntime gives as `saved_var`.
    )
    y = affine(centred, gain / deviation, shift)
    return [y.cast(x.dtype), *(reshape(v, mean.shape).cast(mean.dtype) for v in statistics)]


@op("BatchNormalization")
def batch_norm_that_trains_if_asked_for_statistics(
    *inputs: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    output_count: int,
) -> list[Tensor]:
    return batch_norm(
        *inputs, epsilon=epsilon, momentum=momentum, training_mode=output_count > 1, spatial=spatial
    )


@op("MeanVarianceNormalization", since=29)
def mean_variance_norm(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    chosen = axis_set(axes, x.rank) or range(x.rank)
    wide = widened(x)
    centred = wide - _centre(wide, chosen)
    return (centred / (mean_square(centred, chosen).call("sqrt") + epsilon)).cast(x.dtype)


@op("MeanVarianceNormalization")
def mean_variance_norm_without_epsilon(x: Tensor, *, axes: Sequence[int] = (0, 2, 3)) -> Tensor:
    """onnxruntime adds nothing to the deviation. This adds only enough to keep 0 / 0 from NaN."""
    return mean_variance_norm(x, axes=axes, epsilon=1e-37)


@op("LpNormalization", choices={"p": (1, 2)})
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    axes, wide = [axis_of(axis, x.rank)], widened(x)
    # In units of the largest element, no square overflows or vanishes.
    largest = reduce("maximum", abs(wide), axes)
    scaled = wide / elementwise(lambda m: where((m > 0) & (m < math.inf), m, 1), largest)
    norm = p_norm(scaled, p, lambda powers: reduce("add", powers, axes))
    return (scaled / elementwise(lambda n: where(n.equals(0), 1, n), norm)).cast(x.dtype)


@op("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    require_rank(x, "the input", 2)
    if size < 1:
        raise InvalidArgument(f"its size has to be positive, not {size}")
    wide = widened(x)

    def square(at: Shape, tap: Shape) -> Expr:
        value = load_or(wide, replaced(at, 1, at[1] + tap[0] - (size - 1) // 2), 0)
        return value * value

    base = fold("add", x.shape, [size], square) * (alpha / size) + bias
    if beta == 0.75:  # Nearly every model's, and two roots cost far less than a power.
        root = base.call("sqrt")
        return (wide / (root * root.call("sqrt"))).cast(x.dtype)
    return (wide / base.call("pow", beta)).cast(x.dtype)
