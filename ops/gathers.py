"""Reads at positions that come from data. Each position is checked."""

from collections.abc import Iterable

from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.movement import replaced
from mortise.compiler.ir.scalar import (
    Expr,
    checked,
    checked_index,
    checked_position,
    size_value,
    trusted_position,
)
from mortise.compiler.ir.tensor import Tensor, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Lookup, Size
from mortise.ops.arguments import axis_of
from mortise.ops.checks import check_message, require_rank, require_shape
from mortise.ops.table import op


def position_along(data: Tensor, axis: int, index: Expr) -> Size:
    message = check_message(f"an index is out of range for axis {axis}")
    return checked_position(index, data.shape[axis], message)


def after_checks(element: Expr, positions: Iterable[Size]) -> Expr:
    """The element, made to depend on the checks of positions.

    A position is dropped where its axis has length 1 or is broadcast, and its check would go too.
    """
    for position in positions:
        if isinstance(position, Lookup):
            element = where(position.operands[0] < 0, 0, element)
    return element


def _refuse_empty(data: Tensor, axes: range, indices: Tensor) -> None:
    if 0 not in indices.shape and any(data.shape[axis] == 0 for axis in axes):
        raise guards.invalid("no index is in range for the shape {}", data.shape)


@op("Gather")
def gather(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, data.rank)
    _refuse_empty(data, range(axis, axis + 1), indices)
    end = axis + indices.rank

    def element(at: Shape) -> Expr:
        found = position_along(data, axis, indices[at[axis:end]])
        return after_checks(data[*at[:axis], found, *at[end:]], [found])

    return tabulate(replaced(data.shape, axis, *indices.shape), element)


def rows_of(table: Tensor, ids: Tensor, what: str) -> Tensor:
    """A matrix's row for each id. Unlike in Gather, a negative one is an error."""
    require_rank(table, what, 2, 2)
    _refuse_empty(table, range(1), ids)
    message = check_message(f"an id is out of range for {what}")

    def element(at: Shape) -> Expr:
        row = checked_index(ids[at[:-1]], table.shape[0], message)
        return after_checks(table[row, at[-1]], [row])

    return tabulate((*ids.shape, table.shape[1]), element)


@op("GatherElements")
def gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, data.rank)
    require_inside(data, indices, axis)

    def element(at: Shape) -> Expr:
        found = position_along(data, axis, indices[at])
        return after_checks(data[replaced(at, axis, found)], [found])

    return tabulate(indices.shape, element)


def require_inside(data: Tensor, indices: Tensor, axis: int) -> None:
    """Along the other axes, an index's own position is that of its element."""
    require_rank(indices, "the indices", data.rank, data.rank)
    _refuse_empty(data, range(axis, axis + 1), indices)
    if any(guards.is_less(data.shape[n], indices.shape[n]) for n in range(data.rank) if n != axis):
        raise guards.invalid("indices of shape {} reach outside {}", indices.shape, data.shape)


@op("GatherND")
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if batch_dims < 0:
        raise InvalidArgument(f"batch_dims is {batch_dims}, but cannot be negative")
    require_rank(indices, "the indices", batch_dims + 1)
    axes = range(batch_dims, batch_dims + guards.pin(indices.shape[-1]))
    require_rank(data, "the data", axes.stop)
    _refuse_empty(data, axes, indices)
    for axis in range(batch_dims):
        guards.require_equal(data.shape[axis], indices.shape[axis], "the batch lengths")
    cut = indices.rank - 1

    def element(at: Shape) -> Expr:
        found = [position_along(data, axis, indices[*at[:cut], n]) for n, axis in enumerate(axes)]
        return after_checks(data[*at[:batch_dims], *found, *at[cut:]], found)

    return tabulate((*indices.shape[:-1], *data.shape[axes.stop :]), element)


@op("ReverseSequence", choices={"batch_axis": (0, 1), "time_axis": (0, 1)})
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    require_rank(x, "the input", 2)
    if batch_axis == time_axis:
        raise InvalidArgument("its batch_axis and time_axis have to differ")
    require_shape(lengths, [x.shape[batch_axis]], "sequence_lens")
    steps = x.shape[time_axis]
    message = check_message("a sequence's length is negative, or more than the input has")

    def element(at: Shape) -> Expr:
        length, step = checked(lengths[at[batch_axis],], steps + 1, message), at[time_axis]
        mirrored = length - size_value(step + 1)
        found = trusted_position(where(mirrored < 0, size_value(step), mirrored), steps)
        return after_checks(x[replaced(at, time_axis, found)], [found])

    return tabulate(x.shape, element)
