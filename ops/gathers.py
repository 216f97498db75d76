"""Reads at positions that come from data. Each position is checked."""

from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.movement import replaced
from mortise.compiler.ir.scalar import Expr, checked_position
from mortise.compiler.ir.tensor import Tensor, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.formula import Size
from mortise.compiler.sizes.indexing import Shape
from mortise.ops.arguments import axis_of, complaint, require_rank
from mortise.ops.table import op


def position_along(data: Tensor, axis: int, index: Expr) -> Size:
    length = data.shape[axis]
    known = f", whose length is {length}" if isinstance(length, int) else ""
    message = complaint(f"an index is out of range for axis {axis}{known}")
    return checked_position(index, length, message)


def _refuse_empty(data: Tensor, axes: range, indices: Tensor) -> None:
    if 0 not in indices.shape and any(data.shape[axis] == 0 for axis in axes):
        raise InvalidArgument(f"no index is in range for the shape {guards.describe(data.shape)}")


@op("Gather")
def gather(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, data.rank)
    _refuse_empty(data, range(axis, axis + 1), indices)
    end = axis + indices.rank
    return tabulate(
        replaced(data.shape, axis, *indices.shape),
        lambda at: data[*at[:axis], position_along(data, axis, indices[at[axis:end]]), *at[end:]],
    )


@op("GatherElements")
def gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, data.rank)
    require_rank(indices, "the indices", data.rank, data.rank)
    _refuse_empty(data, range(axis, axis + 1), indices)
    if any(guards.is_less(data.shape[n], indices.shape[n]) for n in range(data.rank) if n != axis):
        raise InvalidArgument(
            f"indices of shape {guards.describe(indices.shape)} reach outside "
            f"{guards.describe(data.shape)}"
        )
    return tabulate(
        indices.shape, lambda at: data[replaced(at, axis, position_along(data, axis, indices[at]))]
    )


@op("GatherND")
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    require_rank(indices, "the indices", batch_dims + 1)
    axes = range(batch_dims, batch_dims + guards.pin(indices.shape[-1]))
    require_rank(data, "the data", axes.stop)
    _refuse_empty(data, axes, indices)
    for axis in range(batch_dims):
        guards.require_equal(data.shape[axis], indices.shape[axis], "the batch lengths")
    cut = indices.rank - 1

    def element(at: Shape) -> Expr:
        found = [position_along(data, axis, indices[*at[:cut], n]) for n, axis in enumerate(axes)]
        return data[*at[:batch_dims], *found, *at[cut:]]

    return tabulate((*indices.shape[:-1], *data.shape[axes.stop :]), element)
