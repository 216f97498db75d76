"""Convolutions."""

from collections.abc import Sequence

from mortise.compiler.ir.anchors import convolve
from mortise.compiler.ir.tensor import Tensor
from mortise.ops.arguments import require_shape, widened
from mortise.ops.normalisation import per_channel
from mortise.ops.table import op
from mortise.ops.windows import AUTO_PAD, slide_filters, window_of


@op("Conv", choices=AUTO_PAD)
def conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    kernel = window_of(x, weights, kernel_shape)
    if bias is not None:
        require_shape(bias, weights.shape[:1], "the bias")
    x, windows, lengths = slide_filters(x, kernel, strides, dilations, pads, auto_pad)
    y = convolve(widened(x), widened(weights), windows, lengths, group)
    return (y if bias is None else y + per_channel(widened(bias), y)).cast(x.dtype)
