"""The computations that providers schedule by hand. Anchors are float32; each has a plain form."""

from dataclasses import dataclass

import numpy as np

from mortise.compiler.dtypes import F32, working_type
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import broadcast_to, load_or, reshape, softmax
from mortise.compiler.ir.scalar import Expr, Result, Rewriter
from mortise.compiler.ir.tensor import Anchor, Map, Tensor, broadcast_shapes, fold, settled
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size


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


def window_sources(windows: tuple[Window, ...], outputs: Shape, taps: Shape) -> Shape:
    return tuple(w.source(at, tap) for w, at, tap in zip(windows, outputs, taps, strict=True))


class MatMul(Anchor):
    """`[..., rows, depth] @ [..., depth, columns]`, both with the result's leading axes."""

    numpy_function = np.matmul

    def expand(self, shape: Shape) -> Tensor:
        a, b = self.operands
        return fold(
            "add", shape, a.shape[-1:], lambda at, k: a[*at[:-1], *k] * b[*at[:-2], *k, at[-1]]
        )


@dataclass(eq=False)
class Conv(Anchor):
    """`[batch, channels, ...]` correlated with `[filters, channels / groups, ...]`."""

    windows: tuple[Window, ...]
    groups: int

    def expand(self, shape: Shape) -> Tensor:
        x, weights = self.operands

        def term(at: Shape, inner: Shape) -> Expr:
            group = at[1] // (shape[1] // self.groups or 1)
            channel = group * weights.shape[1] + inner[0]
            sources = window_sources(self.windows, at[2:], inner[1:])
            return load_or(x, (at[0], channel, *sources), 0) * weights[at[1], *inner]

        return fold("add", shape, weights.shape[1:], term)


class GuardedValues(Map):
    """An attention's values as `select(keep, x, 0)`, which drops only elements that have a weight
    of 0 or are not finite. So a finite result that was computed from `x` itself is right."""


@dataclass(eq=False)
class Attention(Anchor):
    """`softmax(scores) @ values`, over the operands `(queries, keys, values, scores)`.

    `scores` is a map in which `result(0)` stands for the element of `queries @ keys`.
    """

    nan_is_zero: bool
    """Whether a row whose softmax is NaN, as when it is wholly masked, has weights of 0."""
    guards_values: bool = False
    """Whether the values are `GuardedValues`."""

    def expand(self, shape: Shape) -> Tensor:
        queries, keys, values, scores = self.operands
        products = matmul(queries, keys)
        assert isinstance(scores.form, Map)
        fill = Rewriter(visit=lambda e: products[e.sizes] if isinstance(e, Result) else e)
        weights = softmax(Tensor(scores.shape, F32, Map(fill(scores.form.body))), [scores.rank - 1])
        return matmul(where(weights.is_nan(), 0, weights) if self.nan_is_zero else weights, values)


def _anchored(form: Anchor, shape: Shape) -> Tensor:
    dtype = form.operands[0].dtype
    form.operands = tuple(x.cast(working_type(dtype)) for x in form.operands)
    empty = 0 in shape or any(0 in x.shape for x in form.operands)
    if empty or working_type(dtype) != F32:
        return form.expand(shape).cast(dtype)
    return Tensor(shape, F32, form).cast(dtype)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's matmul."""
    if a.rank == 0 or b.rank == 0:
        raise InvalidArgument("a matrix product needs operands of rank 1 or more")
    left = a if a.rank > 1 else reshape(a, (1, *a.shape))
    right = b if b.rank > 1 else reshape(b, (*b.shape, 1))
    if not guards.is_equal(left.shape[-1], right.shape[-2]):
        raise InvalidArgument(
            f"cannot multiply {guards.describe(a.shape)} by {guards.describe(b.shape)}"
        )
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    operands = tuple(broadcast_to(x, (*batch, *x.shape[-2:])) for x in (left, right))
    result = _anchored(MatMul(operands), (*batch, left.shape[-2], right.shape[-1]))
    return reshape(result, (*batch, *a.shape[-2:-1], *b.shape[1:][-1:]))


def convolve(
    x: Tensor, weights: Tensor, windows: tuple[Window, ...], lengths: Shape, groups: int
) -> Tensor:
    """A convolution whose result has the spatial `lengths`."""
    if groups < 1 or not guards.is_equal(weights.shape[0] % groups, 0):
        filters = guards.hint(weights.shape[0])
        raise InvalidArgument(f"{filters} filters cannot form {groups} groups")
    guards.require_equal(
        x.shape[1], weights.shape[1] * groups, "the channels of the input and of the filters"
    )
    shape = settled((x.shape[0], weights.shape[0], *lengths))
    return _anchored(Conv((x, weights), windows, groups), shape)
