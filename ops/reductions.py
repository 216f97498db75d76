"""Reductions along axes."""

import math
from collections.abc import Callable, Sequence

from mortise.compiler.dtypes import BOOL, F64, FLOATS
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import reduce, reshape
from mortise.compiler.ir.scalar import size_value
from mortise.compiler.ir.tensor import Tensor, elementwise
from mortise.compiler.sizes.formula import product
from mortise.ops.arguments import Integers, axes_of, widened
from mortise.ops.table import op

Reducer = Callable[[Tensor, Sequence[int]], Tensor]
"""Keeps the reduced axes, with length 1."""


def average(x: Tensor, axes: Sequence[int]) -> Tensor:
    count = size_value(product(x.shape[axis] for axis in axes)).cast(x.dtype)
    return elementwise(lambda total: total / count, reduce("add", x, axes))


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
    "ReduceMean": average,
    "ReduceL1": lambda x, axes: reduce("add", abs(x), axes),
    "ReduceL2": lambda x, axes: reduce("add", _real(x) * _real(x), axes).call("sqrt"),
    "ReduceSumSquare": lambda x, axes: reduce("add", x * x, axes),
    "ReduceLogSum": lambda x, axes: _real(reduce("add", x, axes)).call("log"),
    "ReduceLogSumExp": _log_sum_exp,
}


def _lowering(reducer: Reducer) -> Callable[..., Tensor]:
    def lower(
        x: Tensor, axes: Integers = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = axes_of(axes, x.rank) or ([] if noop_with_empty_axes else range(x.rank))
        result = reducer(widened(x), chosen).cast(x.dtype)
        if keepdims:
            return result
        return reshape(result, [n for axis, n in enumerate(x.shape) if axis not in chosen])

    return lower


for _name, _reducer in _REDUCERS.items():
    op(_name)(_lowering(_reducer))
