"""The geometry that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mortise.compiler.errors import InvalidArgument, TooLarge
from mortise.compiler.ir.anchors import Window
from mortise.compiler.ir.movement import narrow
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, ceil_div, maximum, nonnegative
from mortise.ops.checks import require_rank, require_shape

AUTO_PAD = {"auto_pad": ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}

_LONGEST_STEP = 1 << 23
"""Times a pitch of the largest tensor, a stride or a dilation still fits 64 bits."""


@dataclass(frozen=True, kw_only=True)
class WindowAttributes:
    auto_pad: str = "NOTSET"
    dilations: Sequence[int] | None = None
    kernel_shape: Sequence[int] = ()
    pads: Sequence[int] | None = None
    strides: Sequence[int] | None = None


@dataclass(frozen=True, kw_only=True)
class PoolAttributes(WindowAttributes):
    kernel_shape: Sequence[int] = field()
    ceil_mode: int = 0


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
        raise TooLarge(f"it has {what}={list(steps)}; the limit is {_LONGEST_STEP:,}")
    return steps


def require_one_padding(given: WindowAttributes) -> None:
    if given.pads and given.auto_pad not in ("", "NOTSET"):
        raise InvalidArgument(f"it has both pads and auto_pad={given.auto_pad}; remove one of them")


def window_of(x: Tensor, weights: Tensor, kernel_shape: Sequence[int] | None) -> Shape:
    """The spatial lengths of a convolution's filters, once it is sure that they suit `x`."""
    require_rank(x, "the input", 3)
    require_rank(weights, "the filters", x.rank, x.rank)
    if kernel_shape:
        require_shape(weights, (*weights.shape[:2], *kernel_shape), "the filters")
    if 0 in weights.shape[2:]:
        raise guards.invalid("filters of shape {} have no taps", weights.shape)
    return weights.shape[2:]


def slide(
    source: Shape,
    kernel: Sequence[Size],
    given: WindowAttributes,
    *,
    same_is_undilated: bool = False,
) -> Sliding:
    """How windows of the `kernel`'s lengths pass over the spatial axes `source`.

    A pool gets one window even along an axis that is too short by less than a stride. With
    `same_is_undilated`, SAME padding is chosen as if there were no dilations.
    """
    rank, auto_pad, is_pool = len(source), given.auto_pad, isinstance(given, PoolAttributes)
    ceil_mode = isinstance(given, PoolAttributes) and given.ceil_mode
    if len(kernel) != rank or any(guards.is_less(length, 1) for length in kernel):
        raise guards.invalid("a window of {} does not suit {}", kernel, source)
    strides = steps_per_axis(given.strides, rank, "strides")
    dilations = steps_per_axis(given.dilations, rank, "dilations")
    pads = per_axis(given.pads, 2 * rank, "pads", 0)
    windows, lengths, afters = [], [], []
    for axis, (have, stride) in enumerate(zip(source, strides, strict=True)):
        reach = Window(kernel[axis], stride, dilations[axis]).reach
        before: Size
        after: Size
        before, after = (0, 0) if auto_pad == "VALID" else pads[axis::rank]
        if auto_pad.startswith("SAME"):
            covered = kernel[axis] if same_is_undilated else reach
            before, after = _same(have, covered, stride, auto_pad, is_pool)
        room = have + before + after - reach
        if not guards.is_less(room, 0):
            length = (ceil_div(room, stride) if ceil_mode else room // stride) + 1
        else:
            length = ceil_div(room, stride) + 1 if is_pool else -1
        if ceil_mode and not guards.is_less((length - 1) * stride, have + before):
            length -= 1  # No window starts in the padding behind.
        if guards.is_less(length, 0):
            raise guards.invalid("a window of {} does not fit into {}", kernel, source)
        windows.append(Window(kernel[axis], stride, dilations[axis], before))
        lengths.append(length)
        afters.append(after)
    return Sliding(tuple(windows), tuple(lengths), tuple(afters))


def _same(have: Size, reach: Size, stride: int, auto_pad: str, is_pool: bool) -> tuple[Size, Size]:
    """The padding in front and behind. It is negative where a long stride leaves elements over."""
    padding = (ceil_div(have, stride) - 1) * stride + reach - have
    odd = int(auto_pad == "SAME_LOWER")
    before = (maximum(padding, 0) + odd) // 2
    # onnxruntime skips about half of them in front, and rounds that down further for filters.
    rounding = odd + (not is_pool)
    if not nonnegative(reach + 1 + rounding - stride):
        before -= maximum(-padding - rounding, 0) // 2
    return before, padding - before


def slide_filters(
    x: Tensor, weights: Tensor, given: WindowAttributes
) -> tuple[Tensor, tuple[Window, ...], Shape]:
    """A convolution's input, windows and lengths. Negative padding is cut off the input."""
    kernel = window_of(x, weights, given.kernel_shape)
    require_one_padding(given)
    found, lengths, _ = slide(x.shape[2:], kernel, given)
    windows = []
    for axis, window in enumerate(found, 2):
        if not nonnegative(window.before):
            cut = maximum(-window.before, 0)
            x = narrow(x, axis, cut, x.shape[axis] - cut)
            window = replace(window, before=maximum(window.before, 0))
        windows.append(window)
    return x, tuple(windows), lengths
