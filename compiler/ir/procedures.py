"""Scans, scatters, sorts and other procedures, and what is built from them."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from mortise.compiler.dtypes import BOOL, F32, FLOATS, I32, I64, Array, highest, working_type
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.interpreter import COMBINE
from mortise.compiler.ir.movement import reduce, replaced
from mortise.compiler.ir.scalar import Expr, size_value, trusted_position
from mortise.compiler.ir.shape_tensors import read_sizes
from mortise.compiler.ir.tensor import Procedure, Tensor, full, settled, tabulate
from mortise.compiler.sizes.symbolic import Size


@dataclass(eq=False)
class PrefixScan(Procedure):
    """Each element combined with all before it along an axis."""

    axis: int
    combine: str
    """As for a reduction, or `log_add`: the logarithm of the sum of two exponentials."""

    def compute(self, shape: tuple[int, ...], *operands: Array) -> Array:
        return COMBINE[self.combine].accumulate(operands[0], self.axis, operands[0].dtype)


@dataclass(eq=False)
class Scatter(Procedure):
    """`(base, places, updates)`: each update, in turn, goes to its place along an axis.

    Along the other axes it keeps its position. A place outside the base drops its update.
    """

    axis: int
    combine: str | None
    """How an update joins what is there; None replaces it."""
    distinct: bool
    """Whether no two updates share a place, so that their order is free."""
    in_place: bool = False
    """Whether the result's memory is the base's, so that only the updates have to be written."""
    buffer: Tensor | None = None
    """What may stand in for the base in place: it differs only in elements that are unused."""
    shifts: Tensor | None = None
    """If given, each matrix of the buffer first has to drop so many of its leading rows. In place,
    this is a fourth operand."""

    def compute(self, shape: tuple[int, ...], *operands: Array) -> Array:
        base, places, updates = operands
        kept = (places >= 0) & (places < shape[self.axis])
        at = [*np.nonzero(kept)]
        at[self.axis] = places[kept]
        result = base.copy()
        if self.combine is None:
            result[*at] = updates[kept]
        else:
            COMBINE[self.combine].at(result, tuple(at), updates[kept])
        return result


class TruePositions(Procedure):
    """Where a vector of bool is true. The result's length is the number of those places."""

    def compute(self, shape: tuple[int, ...], *operands: Array) -> Array:
        return np.flatnonzero(operands[0]).astype(I64)


class Sort(Procedure):
    """For integer keys `[lines, count, digits]`, the numbers of each line's smallest, in order.

    The first digit that differs decides, and equal keys keep their order.
    """

    def compute(self, shape: tuple[int, ...], *operands: Array) -> Array:
        return np.asarray(np.lexsort(np.moveaxis(operands[0], -1, 0)[::-1]))[:, : shape[1]]


class Determinant(Procedure):
    """Of each of `[count, order, order]`."""

    def compute(self, shape: tuple[int, ...], *operands: Array) -> Array:
        return np.asarray(np.linalg.det(operands[0]))


class Suppression(Procedure):
    """`[images, classes, room]`: the numbers of the boxes that are chosen, in turn, and then -1.

    A candidate is chosen, highest int32 rank first, unless its intersection over union with one
    chosen before is above a threshold. The operands are the edges `[images, 4, boxes]` (two lower,
    two upper), the ranks and whether each is a candidate `[images, classes, boxes]`, and the
    threshold.
    """

    is_interpreted = False


@dataclass(eq=False)
class TreeEnsemble(Procedure):
    """`[rows, targets]`: the values of the leaves that each row reaches, in the trees' order.

    The operands are the rows `[rows, columns]`; each tree's root, first target and the end of its
    branches `[groups, members, 3]`; each node's column and two children `[nodes, 3]`; its
    threshold; and the leaves' values for neighbouring targets `[leaves, width]`. A branch comes
    before its children. The leaves are the last nodes, and are their own children. A row goes to
    the first child if its value is at most the threshold.
    """

    combine: str
    """How the values are joined, as for a reduction."""
    branches: int
    """How many lie between a tree's root and its end, summed over the trees."""

    is_interpreted = False


class PairwiseCoupling(Procedure):
    """`[classes, rows]`: each row's p that adds up to 1 and makes `p @ Q @ p` nearly least.

    The operand is the symmetric Q `[classes, classes, rows]`. As in libsvm, the elements of an
    even p are improved in turn, until all of `Q @ p` is within `0.005 / classes` of `p @ Q @ p`.
    """

    is_interpreted = False


def scan(combine: str, x: Tensor, axis: int) -> Tensor:
    if 0 in x.shape or x.shape[axis] == 1:
        return x
    wide = x.cast(working_type(x.dtype))
    return Tensor(x.shape, wide.dtype, PrefixScan((wide,), axis, combine)).cast(x.dtype)


def scatter(
    base: Tensor,
    places: Tensor,
    updates: Tensor,
    axis: int,
    combine: str | None = None,
    *,
    distinct: bool = False,
    buffer: Tensor | None = None,
    shifts: Tensor | None = None,
) -> Tensor:
    """`places` and `updates` have one shape, which fits into the base's along the other axes."""
    if 0 in base.shape or 0 in updates.shape:
        return base
    operands = base, places.cast(I64), updates
    form = Scatter(operands, axis, combine, distinct, buffer=buffer, shifts=shifts)
    return Tensor(base.shape, base.dtype, form)


def sort_order(keys: Tensor, count: Size) -> Tensor:
    """The first `count` of the order that `Sort` describes."""
    shape = settled((keys.shape[0], count))
    if 0 in shape or 0 in keys.shape or keys.shape[1] == 1:
        return tabulate(shape, lambda at: size_value(at[1]))
    return Tensor(shape, I64, Sort((keys,)))


def sort_key(value: Expr) -> Expr:
    """An integer that sorts as the value does. Both zeros are equal, and NaN comes last."""
    if value.dtype not in FLOATS:
        return value.cast(I32) if value.dtype == BOOL else value
    value = value.cast(working_type(value.dtype))
    magnitude = abs(value).bitcast(I32 if value.dtype == F32 else I64)
    return where(value.is_nan(), highest(magnitude.dtype), where(value < 0, -magnitude, magnitude))


def arange(length: Size) -> Tensor:
    return tabulate([length], lambda at: size_value(at[0]))


def true_positions(flags: Tensor) -> Tensor:
    """Where a vector of bool is true. How many those are depends on data, which ends a stage."""
    shape = settled(read_sizes(reduce("add", flags.cast(I64), [0])))
    return full(shape, 0, I64) if 0 in shape else Tensor(shape, I64, TruePositions((flags,)))


def take(x: Tensor, positions: Tensor, axis: int = 0) -> Tensor:
    """The slices at a vector of positions, which are known to be in range."""
    shape = replaced(x.shape, axis, positions.size)
    return take_along(x, tabulate(shape, lambda at: positions[at[axis],]), axis)


def take_along(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    """As NumPy's `take_along_axis`, for positions that are known to be in range."""
    source = partial(trusted_position, extent=x.shape[axis])
    return tabulate(positions.shape, lambda at: x[replaced(at, axis, source(positions[at]))])
