"""The computations that providers schedule by hand. Anchors are float32; each has a plain form."""

from dataclasses import dataclass

import numpy as np

from mortise.compiler.compilation import current
from mortise.compiler.dtypes import F32, working_type
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.movement import broadcast_to, load_or, narrow, reshape
from mortise.compiler.ir.scalar import Expr
from mortise.compiler.ir.tensor import (
    Anchor,
    Input,
    Tensor,
    broadcast_shapes,
    fold,
    settled,
    tabulate,
)
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, maximum, minimum, nonnegative

WORTH_A_GUARD = 1 << 14
"""Elements of a matrix. A smaller one takes a microsecond or two with any code."""


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis."""

    length: Size
    stride: int = 1
    dilation: int = 1
    before: Size = 0
    """The padding in front; that behind follows from the result's shape."""

    @property
    def reach(self) -> Size:
        return (self.length - 1) * self.dilation + 1

    def source(self, output: Size, tap: Size) -> Size:
        return output * self.stride + tap * self.dilation - self.before

    def useful_taps(self, have: Size, outputs: Size) -> tuple[int, Size]:
        """The first and the number of the taps that can meet the input, and not only padding."""
        first = maximum(-(self.source(outputs - 1, 0) // self.dilation), 0)
        end = minimum((have - 1 + self.before) // self.dilation + 1, self.length)
        if not isinstance(first, int) or not isinstance(end, int) or first >= end:
            return 0, self.length
        if not nonnegative(self.before - first * self.dilation):  # Padding cannot be negative.
            return 0, end
        return first, end - first


def window_sources(windows: tuple[Window, ...], outputs: Shape, taps: Shape) -> Shape:
    return tuple(w.source(at, tap) for w, at, tap in zip(windows, outputs, taps, strict=True))


class MatMul(Anchor):
    """`[..., rows, depth] @ [..., depth, columns]`, both with the result's leading axes."""

    numpy_function = np.matmul

    def expand(self, shape: Shape) -> Tensor:
        a, b = self.operands
        depth = a.shape[-1:]
        return fold("add", shape, depth, lambda at, k: a[*at[:-1], *k] * b[*at[:-2], *k, at[-1]])


@dataclass(eq=False)
class Conv(Anchor):
    """`[batch, channels, ...]` correlated with `[filters, channels / groups, ...]`."""

    windows: tuple[Window, ...]
    groups: int

    def expand(self, shape: Shape) -> Tensor:
        x, weights, *padding = self.operands  # Only `QuantisedConv` pads with other than 0.
        outside = padding[0][()] if padding else 0

        def term(at: Shape, inner: Shape) -> Expr:
            group = at[1] // (shape[1] // self.groups or 1)
            channel = group * weights.shape[1] + inner[0]
            sources = window_sources(self.windows, at[2:], inner[1:])
            return load_or(x, (at[0], channel, *sources), outside) * weights[at[1], *inner]

        return fold("add", shape, weights.shape[1:], term)


def anchored(form: Anchor, shape: Shape) -> Tensor:
    """The anchor itself if it is float32 and not empty, and otherwise its definition."""
    is_empty = 0 in shape or any(0 in x.shape for x in form.operands)
    has_kernel = not is_empty and form.operands[0].dtype == F32
    return Tensor(shape, F32, form) if has_kernel else form.expand(shape)


def _widened(*operands: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.cast(working_type(operands[0].dtype)) for x in operands)


def _pin_if_single(length: Size, work: Size) -> None:
    """A large product with one column or one term needs other code, which has to know that."""
    if not isinstance(length, int) and guards.is_less(maximum(length - 1, WORTH_A_GUARD - work), 1):
        guards.pin(length)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's matmul."""
    if a.rank == 0 or b.rank == 0:
        raise InvalidArgument("a matrix product needs operands of rank 1 or more")
    left = a if a.rank > 1 else reshape(a, (1, *a.shape))
    right = b if b.rank > 1 else reshape(b, (*b.shape, 1))
    if not guards.is_equal(left.shape[-1], right.shape[-2]):
        raise guards.invalid("cannot multiply {} by {}", a.shape, b.shape)
    rows, (depth, columns) = left.shape[-2], right.shape[-2:]
    _pin_if_single(columns, rows * depth)
    _pin_if_single(depth, rows * columns)
    if working_type(a.dtype) != F32:  # Plain loops take several rows at a time.
        _pin_if_single(rows, depth * columns)
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    operands = tuple(broadcast_to(x, (*batch, *x.shape[-2:])) for x in (left, right))
    shape = *batch, left.shape[-2], right.shape[-1]
    result = anchored(MatMul(_widened(*operands)), shape).cast(a.dtype)
    return reshape(result, (*batch, *a.shape[-2:-1], *b.shape[1:][-1:]))


def _useful_taps(window: Window, have: Size, outputs: Size, weights: Size) -> tuple[int, Size]:
    """If large filters meet this run's input with a single tap, guards keep it that way.

    There is no guard otherwise, since the general code serves such inputs too.
    """
    first, count = window.useful_taps(have, outputs)
    is_known = all(isinstance(n, int) for n in (window.length, window.before, weights))
    if count == 1 or not is_known or current().guards.relaxation.choices:
        return first, count
    tap, now = window.useful_taps(guards.hint(have), guards.hint(outputs))
    if now != 1 or guards.hint(weights) < WORTH_A_GUARD:
        return first, count
    current().guards.choices.append(tap)
    guards.is_less(window.source(outputs - 1, tap - 1), 0)
    guards.is_less(window.source(0, tap + 1), have)
    return tap, 1


def convolve(
    x: Tensor, weights: Tensor, windows: tuple[Window, ...], lengths: Shape, groups: int
) -> Tensor:
    """A convolution whose result has the spatial `lengths`."""
    if groups < 1 or not guards.is_equal(weights.shape[0] % groups, 0):
        raise guards.invalid("{} filters cannot form {} groups", weights.shape[0], groups)
    if isinstance(weights.form, Input):  # Their shape picks the kernel, and hardly ever changes.
        weights = tabulate(map(guards.pin, weights.shape), weights.__getitem__)
    channels = weights.shape[1] * groups
    guards.require_equal(x.shape[1], channels, "the channels of the input and of the filters")
    shape, size = settled((x.shape[0], weights.shape[0], *lengths)), weights.size
    for axis, window in enumerate(windows, 2):
        first, count = _useful_taps(window, x.shape[axis], shape[axis], size)
        if count != window.length:
            weights = narrow(weights, axis, first, count)
            before = window.before - first * window.dilation
            trimmed = Window(count, window.stride, window.dilation, before)
            windows = (*windows[: axis - 2], trimmed, *windows[axis - 1 :])
    return anchored(Conv(_widened(x, weights), windows, groups), shape).cast(x.dtype)
