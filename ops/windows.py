"""The geometry that convolutions and pools share."""

from collections.abc import Sequence
from typing import NamedTuple

from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.anchors import Window
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.formula import Size, ceil_div, maximum
from mortise.compiler.sizes.indexing import Shape
from mortise.ops.arguments import require_rank, require_shape

AUTO_PAD = {"auto_pad": ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}

_LONGEST_STEP = 1 << 23
"""Times a pitch of the largest tensor, a stride or a dilation still fits 64 bits."""


class Sliding(NamedTuple):
    windows: tuple[Window, ...]
    lengths: Shape
    """Of the result."""
    afters: Shape
    """The padding behind."""


def per_axis(values: Sequence[int] | None, count: int, what: str, least: int) -> Sequence[int]:
    """An attribute with `count` values of at least `least`, which is also their default."""
    if not values:
        return [least] * count
    if len(values) != count or min(values) < least:
        raise InvalidArgument(f"{what}={list(values)} should be {count} numbers of {least} or more")
    return values


def steps_per_axis(values: Sequence[int] | None, count: int, what: str) -> Sequence[int]:
    """Strides or dilations."""
    steps = per_axis(values, count, what, 1)
    if any(step > _LONGEST_STEP for step in steps):
        raise InvalidArgument(f"it has {what}={list(steps)}; the limit is {_LONGEST_STEP:,}")
    return steps


def window_of(x: Tensor, weights: Tensor, kernel_shape: Sequence[int] | None) -> Shape:
    """The spatial lengths of a convolution's filters, once it is sure that they suit `x`."""
    require_rank(x, "the input", 3)
    require_rank(weights, "the filters", x.rank, x.rank)
    if kernel_shape:
        require_shape(weights, (*weights.shape[:2], *kernel_shape), "the filters")
    if 0 in weights.shape[2:]:
        raise InvalidArgument(f"filters of shape {guards.describe(weights.shape)} have no taps")
    return weights.shape[2:]


def slide(
    source: Shape,
    kernel: Sequence[Size],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
    ceil_mode: int = 0,
) -> Sliding:
    """How windows of the `kernel`'s lengths pass over the spatial axes `source`."""
    rank = len(source)
    if len(kernel) != rank or any(guards.is_less(length, 1) for length in kernel):
        raise InvalidArgument(
            f"a window of {guards.describe(kernel)} does not suit {guards.describe(source)}"
        )
    strides = steps_per_axis(strides, rank, "strides")
    dilations = steps_per_axis(dilations, rank, "dilations")
    pads = per_axis(None if auto_pad == "VALID" else pads, 2 * rank, "pads", 0)
    windows, lengths, afters = [], [], []
    for axis, (have, stride) in enumerate(zip(source, strides, strict=True)):
        reach = Window(kernel[axis], stride, dilations[axis]).reach
        before: Size = pads[axis]
        after: Size = pads[rank + axis]
        if auto_pad.startswith("SAME"):
            length = ceil_div(have, stride)
            padding = maximum((length - 1) * stride + reach - have, 0)
            before = (padding + (auto_pad == "SAME_LOWER")) // 2
            after = padding - before
        else:
            room = have + before + after - reach
            length = (ceil_div(room, stride) if ceil_mode else room // stride) + 1
            if ceil_mode and not guards.is_less((length - 1) * stride, have + before):
                length -= 1  # No window starts in the padding behind.
        if guards.is_less(length, 0):
            raise InvalidArgument(
                f"a window of {guards.describe(kernel)} does not fit into {guards.describe(source)}"
            )
        windows.append(Window(kernel[axis], stride, dilations[axis], before))
        lengths.append(length)
        afters.append(after)
    return Sliding(tuple(windows), tuple(lengths), tuple(afters))
