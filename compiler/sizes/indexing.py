"""Arithmetic between positions in a grid and flat offsets."""

from collections.abc import Iterable, Sequence

from mortise.compiler.memo import memoised
from mortise.compiler.sizes import symbolic
from mortise.compiler.sizes.symbolic import OPERATIONS, Atom, Index, Quotient, Remainder, Size

Shape = tuple[Size, ...]


def loop_indices(shape: Sequence[Size], first: int = 0) -> Shape:
    """One index for each axis, numbered from `first`. An axis of length 1 needs none."""
    return tuple(0 if extent == 1 else Index(first + n, extent) for n, extent in enumerate(shape))


def only_indices(position: Sequence[Size]) -> tuple[Index, ...]:
    return tuple(index for index in position if isinstance(index, Index))


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps; `order` lists the axes from outermost to innermost."""
    strides: list[Size] = [0] * len(shape)
    stride: Size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride = stride * shape[axis]
    return tuple(strides)


def flatten(position: Sequence[Size], strides: Sequence[Size]) -> Size:
    return _flatten(tuple(position), tuple(strides))


@memoised
def _flatten(position: Shape, strides: Shape) -> Size:
    return rejoin(
        symbolic.total(index * stride for index, stride in zip(position, strides, strict=True))
    )


def unflatten(offset: Size, shape: Sequence[Size]) -> Shape:
    """The row-major position of an offset, which must lie inside the grid."""
    position: list[Size] = [0] * len(shape)
    axes = [axis for axis, extent in enumerate(shape) if extent != 1]
    for axis in reversed(axes[1:]):
        position[axis] = offset % shape[axis]
        offset = offset // shape[axis]
    if axes:
        position[axes[0]] = offset
    return tuple(position)


@memoised
def rejoin(size: Size) -> Size:
    """Undo `unflatten` where that spares a division: `x // n * n + x % n` becomes `x`.

    Otherwise remainders stay. Written as `x - x // n * n`, one has terms far larger than itself,
    and these would be multiplied by another stride with every view in a chain.
    """
    atoms = list(symbolic.all_atoms(size))
    chosen = frozenset(atom for atom in atoms if isinstance(atom, Remainder) and atom.indices)
    if not chosen:
        return size
    best = _expanded(size, chosen)
    left = list(symbolic.all_atoms(best))
    if len(left) >= len(atoms) or _count_divisions(left) >= _count_divisions(atoms):
        return size
    # Often only some of the remainders were in the way.
    for remainder in filter(chosen.__contains__, atoms if _count_divisions(left) else ()):
        other = _expanded(size, chosen - {remainder})
        if _count_divisions(symbolic.all_atoms(other)) <= _count_divisions(left):
            best, chosen = other, chosen - {remainder}
    return best


def _count_divisions(atoms: Iterable[Atom]) -> int:
    """Those that a kernel does. A quotient and the remainder of the same operands are one."""
    return len({a.operands for a in atoms if isinstance(a, Quotient | Remainder) and a.indices})


def _expanded(size: Size, remainders: frozenset[Atom]) -> Size:
    known: dict[Atom, Size] = {}

    def expand(atom: Atom) -> Size:
        if type(atom) not in OPERATIONS or not atom.indices:
            return atom
        if atom not in known:
            a, b = (symbolic.replace_atoms(operand, expand) for operand in atom.operands)
            known[atom] = a - a // b * b if atom in remainders else OPERATIONS[type(atom)](a, b)
        return known[atom]

    return symbolic.replace_atoms(size, expand)


@memoised
def stride_along(offset: Size, index: Index) -> Size | None:
    """How far `offset` moves for each step of `index`; None if the steps are not all alike."""
    if index not in symbolic.indices_of(offset):
        return 0
    stride, rest = symbolic.split_multiples(offset, index)
    return None if index in symbolic.indices_of(rest) or symbolic.indices_of(stride) else stride
