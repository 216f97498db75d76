"""Reductions along axes."""

import math
from collections.abc import Callable, Sequence

from mortise.compiler.dtypes import BOOL, F32, F64, FLOATS, I32, I64, DType, highest, lowest
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import reduce, replaced, reshape
from mortise.compiler.ir.scalar import Expr, size_value
from mortise.compiler.ir.tensor import Tensor, elementwise, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import product
from mortise.ops.arguments import Integers, axis_of, axis_set, widened
from mortise.ops.table import op

Reducer = Callable[[Tensor, Sequence[int]], Tensor]
"""Keeps the reduced axes, with length 1."""


def average(x: Tensor, axes: Sequence[int]) -> Tensor:
    """In float32 it is rounded only once, so that `x - average(x)` is 0 for constant data."""
    if x.dtype == F32 and all(x.shape[axis] != 0 for axis in axes):
        return reduce("mean", x, axes)
    return _sum_over_count(x, axes)


def mean_square(x: Tensor, axes: Sequence[int]) -> Tensor:
    return _sum_over_count(x * x, axes)


def _sum_over_count(x: Tensor, axes: Sequence[int]) -> Tensor:
    count = size_value(product(x.shape[axis] for axis in axes)).cast(x.dtype)
    return elementwise(lambda total: total / count, reduce("add", x, axes))


def p_norm(x: Tensor, p: float, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    if p <= 0:
        raise InvalidArgument(f"p has to be positive, not {p}")
    if p == 1:
        return add_up(abs(x))
    if p == 2:
        return add_up(x * x).call("sqrt")
    return add_up(abs(x).call("pow", p)).call("pow", 1 / p)


def _mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """In onnxruntime, the mean of no elements is 0."""
    return reduce("add", x, axes) if 0 in x.shape else average(x, axes)


def _real(x: Tensor) -> Tensor:
    return x if x.dtype in FLOATS else x.cast(F64)


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    x = _real(x)
    # An infinite shift would turn an infinite result into NaN.
    shift = elementwise(lambda m: where(abs(m) < math.inf, m, 0), reduce("maximum", x, axes))
    return reduce("add", (x - shift).call("exp"), axes).call("log") + shift


_REDUCERS: dict[str, Reducer] = {
    "ReduceSum": lambda x, axes: reduce("add", x, axes),
    "ReduceProd": lambda x, axes: reduce("multiply", x, axes),
    "ReduceMax": lambda x, axes: reduce("or" if x.dtype == BOOL else "maximum", x, axes),
    "ReduceMin": lambda x, axes: reduce("and" if x.dtype == BOOL else "minimum", x, axes),
    "ReduceMean": _mean,
    "ReduceL1": lambda x, axes: reduce("add", abs(x), axes),
    "ReduceL2": lambda x, axes: reduce("add", _real(x) * _real(x), axes).call("sqrt"),
    "ReduceSumSquare": lambda x, axes: reduce("add", x * x, axes),
    "ReduceLogSum": lambda x, axes: _real(reduce("add", x, axes)).call("log"),
    "ReduceLogSumExp": _log_sum_exp,
}


def _saturated(x: Tensor, dtype: DType) -> Tensor:
    """onnxruntime holds a reduction of integers to the range of their type."""
    if dtype not in (I32, I64) or x.dtype == dtype:
        return x.cast(dtype)
    low, high = lowest(dtype), highest(dtype)
    return elementwise(lambda v: where(v >= high, high, where(v < low, low, v.cast(dtype))), x)


def _lowering(reducer: Reducer) -> Callable[..., Tensor]:
    def lower(
        x: Tensor, axes: Integers = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        named = axis_set(axes, x.rank) if x.rank else []  # onnxruntime ignores a scalar's axes.
        chosen = named or ([] if noop_with_empty_axes else range(x.rank))
        result = _saturated(reducer(x.cast(I64) if x.dtype == I32 else widened(x), chosen), x.dtype)
        if keepdims:
            return result
        return reshape(result, [n for axis, n in enumerate(x.shape) if axis not in chosen])

    return lower


for _name, _reducer in _REDUCERS.items():
    op(_name)(_lowering(_reducer))


def position_of(extreme: str, x: Tensor, axis: int, *, last: bool = False) -> Tensor:
    """Where the first or last maximum or minimum lies along an axis, which stays. NaN wins."""
    length = x.shape[axis]
    if length == 0 and 0 not in replaced(x.shape, axis):
        raise InvalidArgument(f"axis {axis} is empty, so it has no {extreme}")
    x = widened(x)
    best = reduce(extreme, x, [axis])
    narrow = I32 if guards.is_less(length, int(highest(I32))) else I64  # Twice the lanes.

    def candidate(at: Shape) -> Expr:
        wins = x[at].equals(best[replaced(at, axis, 0)]) | x[at].is_nan()
        otherwise = size_value(0 if last else length - 1).cast(narrow)
        return where(wins, size_value(at[axis]).cast(narrow), otherwise)

    return reduce("maximum" if last else "minimum", tabulate(x.shape, candidate), [axis]).cast(I64)


def _locator(extreme: str) -> Callable[..., Tensor]:
    def lower(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        axis = axis_of(axis, x.rank)
        found = position_of(extreme, x, axis, last=bool(select_last_index))
        return found if keepdims else reshape(found, replaced(x.shape, axis))

    return lower


op("ArgMax")(_locator("maximum"))
op("ArgMin")(_locator("minimum"))
