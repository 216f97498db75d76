"""Writes at positions that come from data. Each is checked, and repeated ones apply in order."""

from collections.abc import Sequence

from mortise.compiler.dtypes import BOOL, FLOATS, I64, U64
from mortise.compiler.errors import FROM_ZERO, InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import replaced, reshape
from mortise.compiler.ir.procedures import scatter, take_along
from mortise.compiler.ir.scalar import Expr, checked, size_value
from mortise.compiler.ir.tensor import Tensor, full, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape, dense_strides, flatten, unflatten
from mortise.compiler.sizes.symbolic import Size, product
from mortise.ops.arguments import axis_of, sizes_of, widened
from mortise.ops.checks import check_message, require_rank, require_shape
from mortise.ops.gathers import position_along, require_inside
from mortise.ops.table import op
from mortise.ops.windows import per_axis, steps_per_axis

_COMBINE = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_COMBINE_BOOL = {"none": None, "add": "or", "mul": "and", "max": "or", "min": "and"}
_REDUCTIONS = {"reduction": (*_COMBINE, "mean")}


def _no_room(shape: Sequence[Size]) -> InvalidArgument:
    return InvalidArgument(f"no index is in range for the shape {guards.describe(shape)}")


def _unless_outside(place: Size, indices: Sequence[Expr], lengths: Sequence[Size]) -> Expr:
    """A failed check gives 0, where a tensor that is updated in place has data that its caller
    still needs. The place -1 drops the update."""
    result = size_value(place)
    for index, length in zip((x.cast(I64) for x in indices), map(size_value, lengths), strict=True):
        result = where((index >= -length) & (index < length), result, -1)
    return result


def _apply(data: Tensor, places: Tensor, updates: Tensor, axis: int, reduction: str) -> Tensor:
    if reduction == "mean":
        return _mean(data, places, updates, axis)
    combine = (_COMBINE_BOOL if data.dtype == BOOL else _COMBINE)[reduction]
    return scatter(data, places, updates, axis, combine)


def _mean(data: Tensor, places: Tensor, updates: Tensor, axis: int) -> Tensor:
    def total(base: Tensor, terms: Tensor) -> Tensor:
        return scatter(base, places, terms, axis, "add")

    if data.dtype == BOOL:
        raise InvalidArgument("bool has no mean")
    counts = total(full(data.shape, 1, I64), full(updates.shape, 1, I64))
    if data.dtype in FLOATS:
        sums = total(widened(data), widened(updates))
        return (sums / counts.cast(sums.dtype)).cast(data.dtype)
    # Quotients and remainders are summed apart, because the plain sum could overflow.
    wide = U64 if data.dtype == U64 else I64
    base, terms, counts = data.cast(wide), updates.cast(wide), counts.cast(wide)
    shares = take_along(counts, places, axis)
    whole, rest = total(base / counts, terms / shares), total(base % counts, terms % shares)
    return (whole + rest / counts - (rest % counts < 0).cast(wide)).cast(data.dtype)


@op("Scatter")
@op("ScatterElements", choices=_REDUCTIONS)
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    axis = axis_of(axis, data.rank)
    require_rank(indices, "the indices", data.rank, data.rank)
    require_shape(updates, indices.shape, "the updates")
    if 0 in indices.shape:
        return data
    require_inside(data, indices, axis)

    def place(at: Shape) -> Expr:
        index = indices[at]
        return _unless_outside(position_along(data, axis, index), [index], [data.shape[axis]])

    return _apply(data, tabulate(updates.shape, place), updates, axis, reduction)


@op("ScatterND", choices=_REDUCTIONS)
def scatter_nd(
    data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    require_rank(indices, "the indices", 1)
    depth = guards.pin(indices.shape[-1])
    require_rank(data, "the data", depth)
    listed, indexed, slices = indices.shape[:-1], data.shape[:depth], data.shape[depth:]
    require_shape(updates, (*listed, *slices), "the updates")
    if 0 not in listed and 0 in indexed:
        raise _no_room(data.shape)
    if 0 in updates.shape:
        return data

    def place(at: Shape) -> Expr:
        row = unflatten(at[0], listed)
        given = [indices[*row, axis] for axis in range(depth)]
        found = [position_along(data, axis, index) for axis, index in enumerate(given)]
        return _unless_outside(flatten(found, dense_strides(indexed)), given, indexed)

    rows = reshape(updates, (product(listed), product(slices)))
    table = reshape(data, (product(indexed), product(slices)))
    return reshape(_apply(table, tabulate(rows.shape, place), rows, 0, reduction), data.shape)


@op("TensorScatter", choices={"mode": ("linear", "circular")})
def tensor_scatter(
    past: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis = axis_of(axis, past.rank)
    if axis == 0:
        raise InvalidArgument("its axis cannot be that of the batch")
    require_rank(update, "the update", past.rank, past.rank)
    room, count = past.shape[axis], update.shape[axis]
    require_shape(update, replaced(past.shape, axis, count), "the update")
    starts = full(past.shape[:1], 0, I64) if write_indices is None else write_indices
    require_shape(starts, past.shape[:1], "write_indices")
    if guards.is_less(room, count):
        raise guards.invalid("{} updates do not fit into {}", count, room)
    if 0 in update.shape:
        return past

    def place(at: Shape) -> Expr:
        if mode == "linear":
            message = check_message("a write index leaves no room for the update")
            start = checked(given := starts[at[:1]], room - count + 1, message + FROM_ZERO)
            # As in `_unless_outside`, a failed check drops the update.
            return where(start.equals(given), start + size_value(at[axis]), -1)
        length = size_value(room)
        return (starts[at[:1]] % length + size_value(at[axis] + room)) % length

    # As a scatter, it runs in place when the cache is bound as both input and output.
    return scatter(past, tabulate(update.shape, place), update, axis, distinct=True)


@op("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    rank = len(kernel_shape)
    require_rank(x, "the input", rank + 2, rank + 2)
    require_shape(indices, x.shape, "the indices")
    kernel = per_axis(kernel_shape, rank, "kernel_shape", 1)
    steps, pads = steps_per_axis(strides, rank, "strides"), per_axis(pads, 2 * rank, "pads", 0)
    if output_shape is None:
        reaches = [kernel[n] - pads[n] - pads[rank + n] for n in range(rank)]
        shape = [*x.shape[:2], *((x.shape[2 + n] - 1) * steps[n] + reaches[n] for n in range(rank))]
    else:
        require_shape(output_shape, [x.rank], "output_shape")
        shape = sizes_of(output_shape)
    zeros = full(shape, 0, x.dtype)
    if 0 in x.shape:
        return zeros
    if 0 in zeros.shape:
        raise _no_room(shape)
    flat, message = reshape(indices, [x.size]), check_message("an index lies outside the output")
    places = tabulate(flat.shape, lambda at: checked(flat[at], zeros.size, message))
    return reshape(scatter(reshape(zeros, [zeros.size]), places, reshape(x, [x.size]), 0), shape)
