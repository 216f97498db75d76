"""Plans matrix products."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from mortise.compiler.dtypes import BF16
from mortise.compiler.ir.scalar import Expr, Load, Read
from mortise.compiler.schedule.layout import Binding
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import Shape, unflatten
from mortise.compiler.sizes.symbolic import Index, Size, has_lookups, indices_of, product, total
from mortise.providers.host import level2_bytes
from mortise.providers.simd.kernels.gemm import Columns, Gemm
from mortise.providers.simd.kernels.tile import choose_tile
from mortise.providers.simd.planning.halves import in_halves
from mortise.providers.simd.planning.packing import bfloat16_pairs, pack_derived, pack_panels
from mortise.providers.simd.planning.plan import SimdPlan

Placement = Callable[[Shape, Shape, Size], Shape]


class Product(NamedTuple):
    step: Step
    right: Step
    """As `[*batch, *depth, columns]`."""


def plan_gemm(
    plan: SimdPlan,
    products: Sequence[Product],
    batch_rank: int,
    row_shape: Shape,
    left: Callable[[Shape, Shape, Shape], Expr],
    position: Placement,
) -> bool:
    """Launch products that share their left factor, which `left(batch, row, depth)` gives.

    `position(batch, row, column)` is the place in an output. Does nothing, and says so, unless
    `left` can be read where it lies.
    """
    leading = products[0].right.output.shape[:-1]
    batch_shape, depth_shape = leading[:batch_rank], leading[batch_rank:]
    extents = product(batch_shape), product(row_shape), product(depth_shape)
    batch, row, depth = (Index(number, extent) for number, extent in enumerate(extents))
    outer = unflatten(batch, batch_shape), unflatten(row, row_shape)
    element = left(*outer, unflatten(depth, depth_shape))
    if not isinstance(element, Load):
        return False
    along = part_along(plan.layout.offset(element.tensor, element.sizes), depth)
    contiguous, paired = along == depth or depth.extent == 1, element.dtype == BF16
    if along is None or (paired and not contiguous):
        return False
    widths = [right.output.shape[-1] for _, right in products]
    halves = isinstance(widths[0], int) and len(widths) == 1
    tile = choose_tile(plan.target, estimate(widths[0]), indirect=not contiguous, halves=halves)
    if paired:
        tile, depth = replace(tile, paired=True), Index(2, depth.extent // 2)
        pack = partial(pack_derived, name="pairs", derive=bfloat16_pairs)
        panels = [pack(plan, right, batch_rank, tile.width) for _, right in products]
    else:
        rights = [in_halves(right, plan.target) for _, right in products]
        if len({right.output.dtype for right in rights}) > 1:
            rights = [right for _, right in products]
        tile = replace(tile, weights=rights[0].output.dtype)
        panels = [pack_panels(plan, right, batch_rank, tile.width) for right in rights]

    def describe(bind: Binding) -> Gemm:
        read = bind(element)
        assert isinstance(read, Read)
        first = bind.read(bind.buffers[read.slot], read.dtype, read.offset - along)
        parts = []
        for (step, _), packed, width in zip(products, panels, widths, strict=True):
            column = Index(3, width)
            at = position(*outer, column)
            epilogue = bind(step.at(at)), bind.element(step.output, at)
            parts.append(Columns(column, bind.slot(packed), *epilogue))
        functions = bind.slot(plan.tile_functions(tile))
        cache = level2_bytes()
        return Gemm(tile, batch, row, depth, first, along, functions, tuple(parts), cache)

    origins = [name for step, _ in products for name in step.origins]
    plan.launch(describe, origins, 2 * product(extents) * total(widths))
    return True


def part_along(offset: Size, index: Index) -> Size | None:
    """The terms that depend on `index`, if they depend on no other index and on no data."""
    if isinstance(offset, int):
        return 0
    terms = [product(atoms) * factor for atoms, factor in offset.terms]
    part = total(term for term in terms if index in indices_of(term))
    return part if indices_of(part) <= {index} and not has_lookups(part) else None


class MatrixAxes(NamedTuple):
    """The axes of a product but the last. Those that the right side does not depend on are rows."""

    batch: list[int]
    rows: list[int]

    @classmethod
    def of(cls, step: Step) -> "MatrixAxes":
        right, axes = step.operands[1], range(step.output.rank - 1)
        batch = [axis for axis in axes[:-1] if right.output.position[axis] in right.body.indices]
        return cls(batch, [axis for axis in axes if axis not in batch])

    def leading(self, batch: Shape, row: Shape) -> Shape:
        at = dict(zip(self.batch + self.rows, batch + row, strict=True))
        return tuple(at[axis] for axis in sorted(at))

    def matrix(self, right: Step) -> Step:
        shape, first_row = right.output.shape, (0,) * len(self.rows)
        return right.rearranged(
            (*(shape[axis] for axis in self.batch), *shape[-2:]),
            lambda at: right.at((*self.leading(at[:-2], first_row)[:-1], *at[-2:])),
        )


def plan_matmuls(plan: SimdPlan, steps: Sequence[Step]) -> None:
    """Launch one product, or as one GEMM the siblings that `schedule.siblings` found."""
    left, shape, axes = steps[0].operands[0], steps[0].output.shape, MatrixAxes.of(steps[0])
    products = [Product(step, axes.matrix(step.operands[1])) for step in steps]
    for step in steps:
        plan.layout.place(step.output)

    def attempt(element: Callable[[Shape], Expr]) -> bool:
        return plan_gemm(
            *(plan, products, len(axes.batch), tuple(shape[axis] for axis in axes.rows)),
            left=lambda batch, row, depth: element((*axes.leading(batch, row), *depth)),
            position=lambda batch, row, column: (*axes.leading(batch, row), column),
        )

    if not attempt(left.at):
        stored = attempt(plan.stored(left, range(len(shape))).at)
        assert stored
