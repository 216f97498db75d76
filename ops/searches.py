"""Operators that sort or select elements by their values."""

from mortise.compiler.dtypes import BOOL, I64
from mortise.compiler.ir.movement import load_or, narrow, reduce, replaced, reshape
from mortise.compiler.ir.procedures import (
    arange,
    scan,
    scatter,
    sort_key,
    sort_order,
    take,
    take_along,
    true_positions,
)
from mortise.compiler.ir.scalar import Expr, at_least, size_value
from mortise.compiler.ir.shape_tensors import kept
from mortise.compiler.ir.tensor import Tensor, elementwise, from_sizes, full, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape, dense_strides, flatten, unflatten
from mortise.compiler.sizes.symbolic import maximum, product
from mortise.ops.arguments import axis_of, size_of
from mortise.ops.checks import require_rank
from mortise.ops.table import op


def _rows(x: Tensor, axis: int) -> Tensor:
    """As `[the other axes, that axis]`."""
    others = replaced(x.shape, axis)

    def element(at: Shape) -> Expr:
        rest = unflatten(at[0], [length or 1 for length in others])
        return x[*rest[:axis], at[1], *rest[axis:]]

    return tabulate((product(others), x.shape[axis]), element)


@op("TopK", outputs=2)
def top_k(
    x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    if isinstance(k, Tensor):
        require_rank(k, "K", 1, 1)
    axis, count = axis_of(axis, x.rank), size_of(k)
    length, strides = x.shape[axis], dense_strides(replaced(x.shape, axis))
    if guards.is_less(count, 0) or guards.is_less(length, count):
        raise guards.invalid("cannot take {} of {} elements", count, length)
    keys = elementwise(lambda v: ~sort_key(v) if largest else sort_key(v), _rows(x, axis))
    order = sort_order(reshape(keys, (*keys.shape, 1)), count)
    shape = replaced(x.shape, axis, count)
    indices = tabulate(shape, lambda at: order[flatten(replaced(at, axis), strides), at[axis]])
    return [take_along(x, indices, axis), indices]


@op("NonZero")
def non_zero(x: Tensor) -> Tensor:
    x = x if x.rank else reshape(x, [1])  # As in onnxruntime, a scalar's position has one index.
    found = true_positions(reshape(x, [x.size]).cast(BOOL))
    if 0 in found.shape:
        return full((x.rank, found.size), 0, I64)
    strides, lengths = from_sizes(dense_strides(x.shape)), from_sizes(x.shape)
    shape = x.rank, found.size
    return tabulate(shape, lambda at: found[at[1:]] / strides[at[:1]] % lengths[at[:1]])


@op("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    require_rank(x, "the input", 1)
    data = reshape(x, [x.size]) if axis is None else x
    along = axis_of(axis or 0, data.rank)
    # onnxruntime reads a condition of any shape, and ignores the part that is beyond the data.
    length = guards.clamp(condition.size, 0, data.shape[along])
    found = true_positions(narrow(reshape(condition, [condition.size]), 0, 0, length))
    return take(data, found, along)


def _order(keys: Tensor) -> Tensor:
    """For keys `[count, digits]`."""
    return reshape(sort_order(reshape(keys, (1, *keys.shape)), keys.shape[0]), keys.shape[:1])


def _unsorted(values: Tensor, order: Tensor) -> Tensor:
    """Undoes `take(_, order)` for a permutation."""
    return scatter(full(order.shape, 0, I64), order, values, 0, distinct=True)


@op("Unique", outputs=4)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    data = reshape(x, [x.size]) if axis is None else x
    along = axis_of(axis or 0, data.rank)
    length, columns = data.shape[along], _rows(data, along)
    keys = tabulate(columns.shape[::-1], lambda at: sort_key(columns[at[::-1]]))
    order = kept(_order(keys))
    ranked = take(keys, order)
    previous = tabulate(keys.shape, lambda at: ranked[maximum(at[0] - 1, 0), at[1]])
    differs = reduce("or", ranked.differs(previous), [1], keep=False)
    is_new = tabulate([length], lambda at: differs[at] | at_least(0, at[0]))
    starts = true_positions(is_new)
    ends = tabulate(starts.shape, lambda at: load_or(starts, [at[0] + 1], size_value(length)))
    firsts, counts = take(order, starts), ends - starts
    labels = scan("add", is_new.cast(I64), 0) - 1
    if not sorted:
        arrival = _order(reshape(firsts, (starts.size, 1)))
        firsts, counts = take(firsts, arrival), take(counts, arrival)
        labels = take(_unsorted(arange(starts.size), arrival), labels)
    return [take(data, firsts, along), firsts, _unsorted(labels, order), counts]
