"""The fused convolution and norm that optimised image models contain."""

from collections.abc import Callable, Sequence

from mortise.compiler.dtypes import FLOATS
from mortise.compiler.ir.movement import reshape, transpose
from mortise.compiler.ir.tensor import Tensor
from mortise.ops import activations
from mortise.ops.arguments import widened
from mortise.ops.checks import require_count, require_rank, require_shape
from mortise.ops.convolutions import conv
from mortise.ops.foreign import foreign_op
from mortise.ops.normalisation import affine, per_channel, standardised_groups
from mortise.ops.windows import AUTO_PAD, WindowAttributes

_ACTIVATIONS: dict[str, tuple[int, Callable[..., Tensor]]] = {
    "": (0, lambda x: x),
    "Relu": (0, activations.relu),
    "Tanh": (0, lambda x: x.call("tanh")),
    "Sigmoid": (0, activations.sigmoid),
    "LeakyRelu": (1, lambda x, alpha: activations.leaky_relu(x, alpha=alpha)),
    "HardSigmoid": (2, lambda x, alpha, beta: activations.hard_sigmoid(x, alpha=alpha, beta=beta)),
    "Clip": (2, lambda x, low, high: x.maximum(low).minimum(high)),
}
"""With the number of their parameters."""


@foreign_op("FusedConv", dtypes=FLOATS, choices={**AUTO_PAD, "activation": _ACTIVATIONS})
def fused_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    window: WindowAttributes,
    group: int = 1,
    activation: str = "",
    activation_params: Sequence[float] = (),
) -> Tensor:
    y = conv(widened(x), weights, bias, window=window, group=group)
    if addend is not None:
        require_shape(addend, y.shape, "the addend")
        y += widened(addend)
    count, activate = _ACTIVATIONS[activation]
    require_count(len(activation_params[:count]), count, "parameters of the activation")
    return activate(y, *activation_params[:count]).cast(x.dtype)


@foreign_op("GroupNorm", dtypes=FLOATS, choices={"activation": (0, 1), "channels_last": (0, 1)})
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    """An `activation` of 1 is SiLU."""
    require_rank(x, "the input", 4, 4)
    image = transpose(x, (0, 3, 1, 2)) if channels_last else x
    y = reshape(standardised_groups(image, groups, epsilon), image.shape)
    y = affine(y, per_channel(scale, y), per_channel(bias, y))
    y = (activations.swish(y) if activation else y).cast(x.dtype)
    return transpose(y, (0, 2, 3, 1)) if channels_last else y
