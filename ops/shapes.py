"""Operators that report or rearrange a tensor's shape. Nearly all are views."""

from collections.abc import Sequence

from mortise.compiler.dtypes import I64
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir import movement
from mortise.compiler.ir.scalar import size_value
from mortise.compiler.ir.tensor import Tensor, broadcast_shapes, from_sizes, settled, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.symbolic import Size, ceil_div, product, total
from mortise.ops.arguments import Integers, axes_of, axis_of, axis_set, numbers_of, sizes_of
from mortise.ops.table import op

_OPEN_ENDS = 2**31 - 1, 2**63 - 1
"""In onnxruntime, a slice with such an end runs as far as it can, backwards too."""


@op("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@op("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return from_sizes(x.shape[start:end])


@op("Size")
def element_count(x: Tensor) -> Tensor:
    return tabulate((), lambda _: size_value(x.size).cast(I64))


@op("Reshape")
def reshape(x: Tensor, shape: Integers, *, allowzero: int = 0) -> Tensor:
    wanted = sizes_of(shape)
    problem = f"cannot reshape {guards.describe(x.shape)} to {guards.describe(wanted)}"
    lengths: list[Size] = []
    for axis, length in enumerate(wanted):
        if not allowzero and guards.is_equal(length, 0):
            if axis >= x.rank:
                raise InvalidArgument(problem)
            length = x.shape[axis]
        lengths.append(guards.pin(length) if guards.is_less(length, 0) else length)
    if -1 in lengths:
        size, known = x.size, product(length for length in lengths if length != -1)
        if allowzero and guards.is_equal(known, 0):  # onnxruntime then compares the other lengths.
            size = product(map(guards.or_one, x.shape))
            known = product(n for n in lengths if n != -1 and not guards.is_equal(n, 0))
        is_ambiguous = lengths.count(-1) > 1 or guards.is_less(known, 1)
        if is_ambiguous or not guards.is_equal(size % known, 0):
            raise InvalidArgument(problem)
        lengths[lengths.index(-1)] = size // known
    return movement.reshape(x, lengths)


@op("Flatten", since=11)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    cut = axis if axis == x.rank else axis_of(axis, x.rank)
    return movement.reshape(x, (product(x.shape[:cut]), product(x.shape[cut:])))


@op("Flatten")
def flatten_from_the_front(x: Tensor, *, axis: int = 1) -> Tensor:
    if axis < 0:
        raise InvalidArgument(f"its axis is {axis}, but cannot be negative before opset 11")
    return flatten(x, axis=axis)


@op("Squeeze")
def squeeze(x: Tensor, axes: Integers = ()) -> Tensor:
    dropped = axis_set(axes, x.rank)
    if not dropped:
        return movement.reshape(x, [n for n in x.shape if not guards.is_equal(n, 1)])
    if not all(guards.is_equal(x.shape[axis], 1) for axis in dropped):
        raise guards.invalid("cannot squeeze the axes {} of {}", dropped, x.shape)
    return movement.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in dropped])


@op("Unsqueeze")
def unsqueeze(x: Tensor, axes: Integers) -> Tensor:
    if isinstance(axes, Tensor) and axes.rank == 0:  # Some exporters write a single axis so.
        axes = movement.reshape(axes, [1])
    given = numbers_of(axes)
    lengths = list(x.shape)
    for axis in sorted(axes_of(given, x.rank + len(given))):
        lengths.insert(axis, 1)
    return movement.reshape(x, lengths)


@op("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return movement.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@op("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return movement.broadcast_to(x, broadcast_shapes(x.shape, settled(sizes_of(shape))))


@op("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = sizes_of(repeats)
    if len(counts) != x.rank:
        raise InvalidArgument(f"{len(counts)} repeats were given for rank {x.rank}")
    shape = [length * count for length, count in zip(x.shape, counts, strict=True)]
    return tabulate(shape, lambda at: x[[i % (n or 1) for i, n in zip(at, x.shape, strict=True)]])


@op("Concat")
def concatenate(first: Tensor, *others: Tensor, axis: int) -> Tensor:
    pieces = [first, *others]
    return movement.concatenate(pieces, axis_of(axis, max(piece.rank for piece in pieces)))


@op("Split")
def split(
    x: Tensor,
    split: Integers | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> list[Tensor]:
    axis = axis_of(axis, x.rank)
    if num_outputs not in (None, output_count):
        raise InvalidArgument(f"num_outputs is {num_outputs}, but it has {output_count} outputs")
    if num_outputs is not None and split is not None:
        raise InvalidArgument("it cannot have both num_outputs and a list of lengths")
    whole = x.shape[axis]
    lengths = [] if split is None else sizes_of(split)
    if not lengths:
        each = whole // output_count if num_outputs is None else ceil_div(whole, output_count)
        lengths = [each] * output_count
        if num_outputs is not None:
            lengths = [guards.clamp(whole - each * n, 0, each) for n in range(output_count)]
    if len(lengths) != output_count or not guards.is_equal(total(lengths), whole):
        raise guards.invalid("cannot split {} into {} of {}", whole, output_count, lengths)
    return [movement.narrow(x, axis, total(lengths[:i]), n) for i, n in enumerate(lengths)]


@op("Slice")
def slice_axes(
    x: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Tensor:
    firsts, lasts = sizes_of(starts), sizes_of(ends)
    chosen = axes_of(range(len(firsts)) if axes is None else axes, x.rank)
    strides = [1] * len(firsts) if steps is None else sizes_of(steps)
    if len({len(firsts), len(lasts), len(chosen), len(strides)}) > 1:
        raise InvalidArgument("its starts, ends, axes and steps differ in number")
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        x = _slice_axis(x, axis, first, last, step)
    return x


def _slice_axis(x: Tensor, axis: int, first: Size, last: Size, step: Size) -> Tensor:
    if guards.is_equal(step, 0):
        raise InvalidArgument("a step cannot be 0")
    length = x.shape[axis]
    if length == 0:
        return x
    if guards.is_less(step, 0) and any(guards.is_equal(last, end) for end in _OPEN_ENDS):
        last = -length - 1
    first, last = (n + length if guards.is_less(n, 0) else n for n in (first, last))
    if guards.is_less(0, step):
        first = guards.clamp(first, 0, length)
        count = ceil_div(guards.clamp(last - first, 0, length - first), step)
    else:
        first = guards.clamp(first, 0, length - 1)
        count = ceil_div(guards.clamp(first - last, 0, first + 1), -step)
    return movement.narrow(x, axis, first, count, step)
