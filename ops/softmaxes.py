"""Softmax, LogSoftmax and Hardmax. Before opset 13, each takes its trailing axes as one."""

from collections.abc import Callable, Sequence

from mortise.compiler.dtypes import I32
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import reduce, replaced, reshape, softmax
from mortise.compiler.ir.scalar import size_value
from mortise.compiler.ir.tensor import Tensor, elementwise, tabulate
from mortise.compiler.sizes.symbolic import product
from mortise.ops.arguments import axis_of, widened
from mortise.ops.reductions import position_of
from mortise.ops.table import op


def _log_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    shifted = x - reduce("maximum", x, axes)
    # A maximum's term is 1, beside which the others would be rounded away: count those apart.
    powers = elementwise(lambda v: where(v.equals(0), 0, v.call("exp")), shifted)
    maxima = reduce("add", elementwise(lambda v: v.equals(0).cast(I32), shifted), axes)
    return shifted - (reduce("add", powers, axes) + (maxima - 1).cast(x.dtype)).call("log1p")


def _hardmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    if 0 in x.shape:
        return x
    axis, end = axes[0], axes[-1] + 1
    rows = reshape(x, (*x.shape[:axis], product(x.shape[axis:end]), *x.shape[end:]))
    first = position_of("maximum", rows, axis)
    hot = tabulate(rows.shape, lambda at: first[replaced(at, axis, 0)].equals(size_value(at[axis])))
    return reshape(hot.cast(x.dtype), x.shape)


def _register(name: str, function: Callable[[Tensor, Sequence[int]], Tensor]) -> None:
    @op(name, since=13)
    def along_one_axis(x: Tensor, *, axis: int = -1) -> Tensor:
        return function(widened(x), [axis_of(axis, x.rank)]).cast(x.dtype)

    @op(name)
    def along_trailing_axes(x: Tensor, *, axis: int = 1) -> Tensor:
        return function(widened(x), range(axis_of(axis, x.rank), x.rank)).cast(x.dtype)


_register("Softmax", softmax)
_register("LogSoftmax", _log_softmax)
_register("Hardmax", _hardmax)
