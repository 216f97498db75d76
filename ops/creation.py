"""Operators whose elements follow from their positions: fills, ranges, diagonals, one-hots."""

import math

from mortise.compiler.dtypes import F32, F64, FLOATS, I32, I64, Array
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import replaced
from mortise.compiler.ir.scalar import Expr, at_least, size_value
from mortise.compiler.ir.tensor import Tensor, elementwise, full, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import ceil_div
from mortise.ops import arguments
from mortise.ops.checks import require_rank, require_shape
from mortise.ops.table import op

_SPARE_BITS = 53 - 24
"""What float64 has beyond float32."""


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
        counted = _double_steps if dtype == F64 else _single_steps
        steps = elementwise(counted, first, last, step)
        length = arguments.size_of(where(step.equals(0), -1, steps))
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


def _double_steps(first: Expr, last: Expr, step: Expr) -> Expr:
    """How many steps begin before the limit; negative if they cannot be counted."""
    return ((last - first) / step).call("ceil").maximum(0).cast(I64)


def _single_steps(first: Expr, last: Expr, step: Expr) -> Expr:
    """The same for float32, as float64 would give it. It uses integers, which all devices have."""
    (a, a_place), (b, b_place), (stride, place) = map(_digits_and_place, (first, last, step))
    unit = a_place.maximum(b_place) - _SPARE_BITS

    def in_units(digits: Expr, own: Expr) -> Expr:
        return ((digits << _SPARE_BITS + 1 >> (unit + _SPARE_BITS - own).minimum(63)) + 1) >> 1

    distance = in_units(b, b_place) - in_units(a, a_place)
    distance = where(stride < 0, -distance, distance).maximum(0)
    # Rounding up twice, here and in the division, is the same as rounding up once.
    up, down = (unit - place).maximum(0).minimum(62), (place - unit).maximum(0).minimum(63)
    steps = (-(-distance >> down) << up) + abs(stride) - 1
    steps = steps / abs(stride).maximum(1)
    rough = (last - first) / step
    is_finite = (abs(first) < math.inf) & (abs(last) < math.inf) & (abs(step) < math.inf)
    steps = where((distance >> (62 - up)).equals(0), steps, rough.minimum(2.0**62).cast(I64))
    return where(is_finite, steps, rough.maximum(0).cast(I64))


def _digits_and_place(x: Expr) -> tuple[Expr, Expr]:
    """Two integers, such that the float32 is digits * 2^(place - 150)."""
    bits = x.bitcast(I32).cast(I64)
    exponent = bits >> 23 & 0xFF
    digits = bits & 0x7FFFFF | exponent.minimum(1) << 23
    return where(bits < 0, -digits, digits), exponent.maximum(1)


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
