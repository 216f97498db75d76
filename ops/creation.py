"""Operators that make a tensor from nothing but its description."""

from mortise.compiler.dtypes import F32, F64, FLOATS, I64, Array
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.scalar import size_value
from mortise.compiler.ir.tensor import Tensor, full, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.formula import ceil_div
from mortise.ops.arguments import scalar_of, size_of, sizes_of, widened
from mortise.ops.table import op


@op("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    if value is None:
        return full(sizes_of(shape), 0, F32)
    if value.size != 1:
        raise InvalidArgument(f"its value has {value.size} elements, not one")
    return full(sizes_of(shape), value.item(), value.dtype)


@op("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    dtype = start.dtype
    if dtype in FLOATS:
        first, last, step = (widened(scalar_of(x)) for x in (start, limit, delta))
        steps = ((last.cast(F64) - first.cast(F64)) / step.cast(F64)).call("ceil")
        return tabulate(
            [size_of(steps.maximum(0).cast(I64))],
            lambda at: (first[()] + size_value(at[0]).cast(first.dtype) * step[()]).cast(dtype),
        )
    begin, end, stride = map(size_of, (start, limit, delta))
    if guards.is_equal(stride, 0):
        raise InvalidArgument("its delta cannot be 0")
    direction = 1 if guards.is_less(0, stride) else -1
    distance = (end - begin) * direction
    count = ceil_div(distance, stride * direction) if guards.is_less(0, distance) else 0
    return tabulate([count], lambda at: size_value(begin + at[0] * stride).cast(dtype))
