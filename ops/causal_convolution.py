"""The depthwise convolution over time that state-space models carry from call to call."""

from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.anchors import Window, convolve
from mortise.compiler.ir.movement import concatenate, narrow, reshape
from mortise.compiler.ir.tensor import Tensor, full
from mortise.compiler.sizes import guards
from mortise.ops.arguments import widened
from mortise.ops.checks import require_rank, require_shape
from mortise.ops.table import op

ACTIVATIONS = ("none", "silu", "swish")


@op("CausalConvWithState", outputs=2, choices={"activation": ACTIVATIONS})
def causal_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Tensor]:
    require_rank(x, "the input", 3, 3)
    require_rank(weights, "the weight", 3, 3)
    (batch, channels, length), taps = x.shape, weights.shape[2]
    require_shape(weights, (channels, 1, taps), "the weight")
    if dilation < 1 or taps == 0:
        raise InvalidArgument("the dilation and the kernel's length have to be 1 or more")
    window = Window(taps, dilation=dilation)
    state = batch, channels, window.reach - 1
    if past is not None:
        require_shape(past, state, "the past state")
    samples = concatenate([full(state, 0, x.dtype) if past is None else past, x], 2)
    groups = guards.pin(channels) or 1  # The weights' own length, so a constant in any real model.
    y = widened(x)
    if 0 not in x.shape:
        y = convolve(widened(samples), widened(weights), (window,), (length,), groups)
    if bias is not None:
        require_shape(bias, (channels,), "the bias")
        y = y + reshape(widened(bias), (channels, 1))
    if activation != "none":
        y = y / (1 + (-y).call("exp"))
    return [y.cast(x.dtype), narrow(samples, 2, length, state[2])]
