"""Convolutions."""

from mortise.compiler.ir.anchors import convolve
from mortise.compiler.ir.tensor import Tensor
from mortise.ops.arguments import widened
from mortise.ops.checks import require_shape
from mortise.ops.normalisation import per_channel
from mortise.ops.table import op
from mortise.ops.windows import AUTO_PAD, WindowAttributes, slide_filters


@op("Conv", choices=AUTO_PAD)
def conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    window: WindowAttributes,
    group: int = 1,
) -> Tensor:
    x, windows, lengths = slide_filters(x, weights, window)
    if bias is not None:
        require_shape(bias, weights.shape[:1], "the bias")
    y = convolve(widened(x), widened(weights), windows, lengths, group)
    return (y if bias is None else y + per_channel(widened(bias), y)).cast(x.dtype)
