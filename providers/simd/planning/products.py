"""Plans matrix products and attention."""

from collections.abc import Callable

from mortise.compiler.dtypes import F32
from mortise.compiler.ir import anchors
from mortise.compiler.ir.scalar import Expr
from mortise.compiler.schedule.layout import Binding
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.formula import Index, Size, has_lookups, indices_of, product, total
from mortise.compiler.sizes.indexing import Shape, unflatten
from mortise.providers.simd.kernels.attention import Attention
from mortise.providers.simd.kernels.gemm import Gemm
from mortise.providers.simd.kernels.tile import choose_tile, tile_of
from mortise.providers.simd.planning.packing import pack_panels
from mortise.providers.simd.planning.plan import Plan

_SCORE_VECTORS = 2
"""The number of keys is rarely known or round, so a narrow tile wastes the least."""

Placement = Callable[[Shape, Shape, Size], Shape]


def plan_gemm(
    plan: Plan,
    step: Step,
    right: Step,
    batch_rank: int,
    row_shape: Shape,
    left: Callable[[Shape, Shape, Shape], Expr],
    position: Placement,
) -> bool:
    """Launch `step` as a product with `right`, which is `[*batch, *depth, columns]`.

    `left(batch, row, depth)` gives the other factor, and `position(batch, row, column)` the place
    in the output. Does nothing, and says so, unless `left` can be read where it lies.
    """
    batch_shape, depth_shape = right.output.shape[:batch_rank], right.output.shape[batch_rank:-1]
    columns = right.output.shape[-1]
    extents = product(batch_shape), product(row_shape), columns, product(depth_shape)
    batch, row, column, depth = (Index(number, extent) for number, extent in enumerate(extents))
    outer = unflatten(batch, batch_shape), unflatten(row, row_shape)
    element = left(*outer, unflatten(depth, depth_shape))
    if element.operation != "load":
        return False
    along = _part_along(plan.layout.offset(element.detail, element.sizes), depth)
    if along is None:
        return False
    contiguous = along == depth or depth.extent == 1
    tile = choose_tile(plan.target, estimate(columns), indirect=not contiguous)
    panels = pack_panels(plan, right, batch_rank, tile.width)
    at = position(*outer, column)

    def describe(bind: Binding) -> Gemm:
        read = bind(element)
        first = bind.read(bind.buffers[read.detail], F32, read.sizes[0] - along)
        slots = bind.slot(panels), bind.slot(plan.tile_functions(tile))
        epilogue = bind(step.at(at)), bind.element(step.output, at)
        return Gemm(tile, batch, row, column, depth, first, along, *slots, *epilogue)

    plan.launch(describe, step.origins, 2 * product(extents))
    return True


def _part_along(offset: Size, index: Index) -> Size | None:
    """The terms that depend on `index`, if they depend on no other index and on no data."""
    if isinstance(offset, int):
        return 0
    terms = [product(atoms) * factor for atoms, factor in offset.terms]
    part = total(term for term in terms if index in indices_of(term))
    return part if indices_of(part) <= {index} and not has_lookups(part) else None


def plan_matmul(plan: Plan, step: Step) -> None:
    left, right = step.operands
    shape = step.output.shape
    plan.layout.place(step.output)
    # Leading axes that the right side does not depend on are just more rows.
    axes = range(len(shape) - 1)
    batch_axes = [axis for axis in axes[:-1] if right.output.position[axis] in right.body.indices]
    row_axes = [axis for axis in axes if axis not in batch_axes]

    def leading(batch: Shape, row: Shape) -> Shape:
        at = dict(zip(batch_axes + row_axes, batch + row, strict=True))
        return tuple(at[axis] for axis in axes)

    matrix = right.rearranged(
        (*(shape[axis] for axis in batch_axes), *right.output.shape[-2:]),
        lambda at: right.at((*leading(at[:-2], (0,) * len(row_axes))[:-1], *at[-2:])),
    )

    def attempt(element: Callable[[Shape], Expr]) -> bool:
        return plan_gemm(
            *(plan, step, matrix, len(batch_axes), tuple(shape[axis] for axis in row_axes)),
            left=lambda batch, row, depth: element((*leading(batch, row), *depth)),
            position=lambda batch, row, column: (*leading(batch, row), column),
        )

    if not attempt(left.at):
        stored = attempt(plan.stored(left, range(len(shape))).at)
        assert stored


def plan_attention(plan: Plan, step: Step, form: anchors.Attention) -> None:
    queries, keys, values, scores = step.operands
    *heads, query_count, columns = step.output.shape
    rank = step.output.rank
    # Models put the heads side by side next; in this order that moves nothing.
    plan.layout.place(step.output, (0, 2, 1, 3) if rank == 4 else range(rank))
    extents = product(heads), query_count, *reversed(keys.output.shape[-2:]), columns
    head, query, key, feature, column = (Index(n, extent) for n, extent in enumerate(extents))
    at = unflatten(head, heads)
    tiles = tile_of(plan.target, _SCORE_VECTORS), choose_tile(plan.target, estimate(columns))

    def describe(bind: Binding) -> Attention:
        return Attention(
            *tiles,
            bind.slot(plan.tile_functions(tiles[0])),
            bind.slot(plan.tile_functions(tiles[1])),
            *(head, query, key, feature, column),
            queries=bind(queries.at((*at, query, feature))),
            keys=bind(keys.at((*at, feature, key))),
            values=bind(values.at((*at, key, column))),
            scores=bind(scores.at((*at, query, key))),
            nan_is_zero=form.nan_is_zero,
            body=bind(step.at((*at, query, column))),
            target=bind.element(step.output, (*at, query, column)),
        )

    origins = [name for part in (*step.operands, step) for name in part.origins]
    plan.launch(describe, origins, 2 * product(extents[:3]) * (feature.extent + columns))
