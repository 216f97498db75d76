"""Operators whose elements follow from their positions: fills, ranges, diagonals, one-hots."""

from mortise.compiler.dtypes import F32, F64, FLOATS, I64, Array
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import replaced
from mortise.compiler.ir.scalar import Expr, at_least, size_value
from mortise.compiler.ir.tensor import Tensor, full, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import ceil_div
from mortise.ops import arguments
from mortise.ops.checks import require_rank, require_shape
from mortise.ops.table import op


@op("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    if value is None:
        return full(arguments.sizes_of(shape), 0, F32)
    if value.size != 1:
        raise InvalidArgument(f"its value has {value.size} elements, not one")
    return full(arguments.sizes_of(shape), value.item(), value.dtype)


@op("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    dtype = start.dtype
    for x in (start, limit, delta):
        require_rank(x, "an input", 0, 1)
    if dtype in FLOATS:
        first, last, step = (
            arguments.widened(arguments.scalar_of(x)) for x in (start, limit, delta)
        )
        steps = ((last.cast(F64) - first.cast(F64)) / step.cast(F64)).call("ceil")
        length = arguments.size_of(where(step.equals(0), -1, steps.maximum(0).cast(I64)))
        if guards.is_less(length, 0):
            raise InvalidArgument(
                "its delta cannot be 0, and its start and limit have to be finite"
            )
        origin, each = first[()], step[()]
        values = tabulate([length], lambda at: origin + size_value(at[0]).cast(each.dtype) * each)
        return values.cast(dtype)
    begin, end, stride = map(arguments.size_of, (start, limit, delta))
    if guards.is_equal(stride, 0):
        raise InvalidArgument("its delta cannot be 0")
    direction = 1 if guards.is_less(0, stride) else -1
    distance = (end - begin) * direction
    count = 0 if guards.is_less(distance, 0) else ceil_div(distance, stride * direction)
    return tabulate([count], lambda at: size_value(begin + at[0] * stride).cast(dtype))


@op("EyeLike")
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    require_rank(x, "the input", 2, 2)
    ones = tabulate(x.shape, lambda at: at_least(at[1] - at[0], k) & at_least(k, at[1] - at[0]))
    return ones.cast(arguments.dtype_of(dtype, x.dtype))


@op("Trilu")
def triangle(x: Tensor, k: Tensor | int = 0, *, upper: int = 1) -> Tensor:
    require_rank(x, "the input", 2)
    edge = arguments.as_scalar(k, I64)[()]

    def element(at: Shape) -> Expr:
        diagonal = size_value(at[-1] - at[-2])
        return where(diagonal >= edge if upper else diagonal <= edge, x[at], 0)

    return tabulate(x.shape, element)


@op("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    require_rank(indices, "the indices", 1)
    axis = arguments.axis_of(axis, indices.rank + 1)
    require_shape(values, [2], "the values")
    count = arguments.size_of(depth.cast(I64))
    if guards.is_less(count, 1):
        raise guards.invalid("its depth has to be positive, not {}", count)

    def element(at: Shape) -> Expr:
        index = indices[replaced(at, axis)].cast(I64)
        hot = index.equals(size_value(at[axis])) | index.equals(size_value(at[axis] - count))
        return where(hot, values[1,], values[0,])

    return tabulate((*indices.shape[:axis], count, *indices.shape[axis:]), element)
