"""Padding and cropping."""

from collections.abc import Sequence

from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.movement import load_or, narrow, reshape
from mortise.compiler.ir.scalar import Expr, at_least, in_bounds, when
from mortise.compiler.ir.tensor import Tensor, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, maximum, minimum
from mortise.ops.arguments import Integers, as_scalar, axes_of, sizes_of
from mortise.ops.checks import require_count
from mortise.ops.table import op


@op("Pad", since=2, choices={"mode": ("constant", "reflect", "edge", "wrap")})
def pad(
    x: Tensor,
    pads: Integers,
    value: Tensor | float = 0,
    axes: Integers | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    chosen = range(x.rank) if axes is None else axes_of(axes, x.rank)
    if isinstance(pads, Tensor) and pads.rank == 2 and guards.is_equal(pads.shape[0], 1):
        pads = reshape(pads, pads.shape[1:])  # onnxruntime takes a matrix of one row too.
    amounts = sizes_of(pads)
    require_count(len(amounts), 2 * len(chosen), "pads")
    befores: list[Size] = [0] * x.rank
    afters = befores.copy()
    for number, axis in enumerate(chosen):
        befores[axis], afters[axis] = amounts[number], amounts[len(chosen) + number]
    filler = as_scalar(value, x.dtype)[()]
    if mode != "constant":
        return _continued(x, befores, afters, mode)
    shape = [sum(parts) for parts in zip(befores, x.shape, afters, strict=True)]
    return tabulate(shape, lambda at: load_or(x, _moved(at, befores), filler))


def _moved(position: Shape, befores: Sequence[Size]) -> Shape:
    return tuple(index - before for index, before in zip(position, befores, strict=True))


def _continued(x: Tensor, befores: list[Size], afters: list[Size], mode: str) -> Tensor:
    """Padding with the tensor's own elements: those that remain once negative pads have cropped."""
    for axis in range(x.rank):
        ends = befores[axis], afters[axis]
        front, back = (-amount if guards.is_less(amount, 0) else 0 for amount in ends)
        x = narrow(x, axis, front, x.shape[axis] - front - back) if (front, back) != (0, 0) else x
        befores[axis] += front
        afters[axis] += back
        if x.shape[axis] == 0 and not guards.is_equal(befores[axis] + afters[axis], 0):
            raise InvalidArgument(f"axis {axis} is empty, so mode {mode!r} has nothing to pad with")
    axes = list(zip(x.shape, befores, afters, strict=True))

    def element(at: Shape) -> Expr:
        moved = _moved(at, befores)
        folded = [_brought_inside(i, *axis, mode) for i, axis in zip(moved, axes, strict=True)]
        if not axes or 0 in x.shape:
            return x[folded]
        # That position alone is enough, but along the last axis these read whole vectors.
        index, (length, before, after) = moved[-1], axes[-1]
        places = {
            "edge": (0, length - 1),
            "reflect": (-index, 2 * length - 2 - index),
            "wrap": (index + length, index - length),
        }[mode]
        is_near = mode == "edge" or (
            guards.is_less(before, length) and guards.is_less(after, length)
        )
        left, right = (x[*folded[:-1], n if is_near else folded[-1]] for n in places)
        outside = when(at_least(index, 0), right, left)
        return when(in_bounds([index], [length]), x[*folded[:-1], index], outside)

    return tabulate([sum(axis) for axis in axes], element)


def _brought_inside(index: Size, length: Size, before: Size, after: Size, mode: str) -> Size:
    if before == after == 0 or length == 0:
        return index
    last = length - 1
    if mode == "edge":
        return minimum(maximum(index, 0), last)
    if mode == "wrap":
        return index % length
    if guards.is_less(last, before) or guards.is_less(last, after):
        index = index % maximum(2 * last, 1)
    return minimum(maximum(index, -index), 2 * last - index)


@op("CenterCropPad")
def centre(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    chosen = range(x.rank) if axes is None else axes_of(axes, x.rank)
    wanted = sizes_of(shape)
    require_count(len(wanted), len(chosen), "lengths")
    lengths = list(x.shape)
    befores: list[Size] = [0] * x.rank
    for axis, length in zip(chosen, wanted, strict=True):
        growth = length - x.shape[axis]
        lengths[axis], befores[axis] = length, maximum(growth, 0) // 2 - maximum(-growth, 0) // 2
    return tabulate(lengths, lambda at: load_or(x, _moved(at, befores), 0))
