"""Views, padding, joining and reduction along axes: what most operators are made of."""

from collections.abc import Sequence

from mortise.compiler.dtypes import Number
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir import tensor
from mortise.compiler.ir.scalar import Expr, in_bounds, when
from mortise.compiler.ir.tensor import Concat, Tensor
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape, dense_strides, flatten, unflatten
from mortise.compiler.sizes.symbolic import Size, product, total


def replaced(values: Sequence[Size], axis: int, *new: Size) -> Shape:
    """A shape or position with one axis replaced by any number of others."""
    return (*values[:axis], *new, *values[axis + 1 :])


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if sorted(order) != list(range(x.rank)):
        raise InvalidArgument(f"{list(order)} is no order for the axes of a rank-{x.rank} tensor")
    sources = [list(order).index(axis) for axis in range(x.rank)]
    return tensor.tabulate(
        [x.shape[axis] for axis in order], lambda at: x[[at[n] for n in sources]]
    )


def swap_last_axes(x: Tensor) -> Tensor:
    return transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    """`shape` must come from `broadcast_shapes`."""
    if x.shape == shape:
        return x
    return tensor.tabulate(shape, lambda at: x[tensor.broadcast_position(at, shape, x.shape)])


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    new = tensor.settled(shape)
    if new == x.shape:
        return x
    if not guards.is_equal(product(new), x.size):
        raise guards.invalid("cannot reshape {} to {}", x.shape, new)
    if 0 in new:
        return tensor.full(new, 0, x.dtype)

    def element(at: Shape) -> Expr:
        position: list[Size] = []
        for old_axes, new_axes in _matching_runs(x.shape, new):
            offset = flatten(at[new_axes], dense_strides(new[new_axes]))
            position += unflatten(offset, x.shape[old_axes])
        return x[position]

    return tensor.tabulate(new, element)


def _matching_runs(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Cut two shapes wherever they have covered equally many elements."""
    cuts = {product(new[:end]): end for end in range(len(new))}
    runs, old_start, new_start = [], 0, 0
    for old_end in range(1, len(old)):
        new_end = cuts.get(product(old[:old_end]), -1)
        if new_end >= new_start:
            runs.append((slice(old_start, old_end), slice(new_start, new_end)))
            old_start, new_start = old_end, new_end
    return [*runs, (slice(old_start, None), slice(new_start, None))]


def narrow(x: Tensor, axis: int, start: Size, length: Size, step: Size = 1) -> Tensor:
    shape = replaced(x.shape, axis, length)
    return tensor.tabulate(shape, lambda at: x[replaced(at, axis, start + at[axis] * step)])


def load_or(x: Tensor, position: Sequence[Size], outside: Expr | Number) -> Expr:
    """The element at a position that may lie outside the tensor."""
    return when(in_bounds(position, x.shape), x[position], outside)


def concatenate(pieces: Sequence[Tensor], axis: int) -> Tensor:
    filled = [piece for piece in pieces if piece.shape[axis : axis + 1] != (0,)] or pieces[:1]
    shape = list(filled[0].shape)
    for piece in filled[1:]:
        if piece.rank != len(shape):
            raise InvalidArgument(f"cannot join tensors of ranks {len(shape)} and {piece.rank}")
        for other, length in enumerate(piece.shape):
            if other != axis:
                what = f"the lengths along axis {other}"
                shape[other] = guards.require_equal(shape[other], length, what)
    if len(filled) == 1:
        return filled[0]
    shape[axis] = total(piece.shape[axis] for piece in filled)
    if 0 in shape:
        return tensor.full(shape, 0, filled[0].dtype)
    return Tensor(shape, filled[0].dtype, Concat(tuple(filled), axis))


def reduce(combine: str, x: Tensor, axes: Sequence[int], *, keep: bool = True) -> Tensor:
    """Combine elements along `axes`, which stay with length 1 if `keep` is set."""
    axes = sorted(axes)

    def element(at: Shape, inner: Shape) -> Expr:
        moving = dict(zip(axes, inner, strict=True))
        return x[[moving.get(axis, index) for axis, index in enumerate(at)]]

    shape = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    result = tensor.fold(combine, shape, [x.shape[axis] for axis in axes], element)
    if keep:
        return result
    return reshape(result, [length for axis, length in enumerate(shape) if axis not in axes])


def softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    powers = (x - reduce("maximum", x, axes)).call("exp")
    return powers * (1 / reduce("add", powers, axes))
