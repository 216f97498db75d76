"""Plans products of bytes. Both operands are read in words of four steps of the sum."""

from collections.abc import Callable
from functools import reduce
from operator import or_

from mortise.compiler.dtypes import U8, U32
from mortise.compiler.ir.movement import replaced
from mortise.compiler.ir.scalar import Expr, Load, Read, at_least, when
from mortise.compiler.schedule.layout import Binding
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import Shape, stride_along, unflatten
from mortise.compiler.sizes.symbolic import Index, Size, ceil_div, product
from mortise.providers.simd.kernels.quantised.byte_gemm import ByteGemm, choose_tile, tile_function
from mortise.providers.simd.kernels.quantised.dots import WORD, Dots
from mortise.providers.simd.planning.packing import pack_panels
from mortise.providers.simd.planning.plan import SimdPlan
from mortise.providers.simd.planning.products import MatrixAxes, Placement, part_along
from mortise.providers.simd.planning.quantised.functions import by_height
from mortise.providers.simd.planning.quantised.repairs import tamed


def word_of(byte: Callable[[Size], Expr], number: Size, count: Size) -> Expr:
    """The word of this number among `count` bytes, with zeros after the last."""
    places = (number * WORD + n for n in range(WORD))
    parts = (when(at_least(count - 1, n), byte(n).bitcast(U8), 0).cast(U32) for n in places)
    return reduce(or_, (part << 8 * n for n, part in enumerate(parts)))


def in_words(x: Step, axis: int) -> Step:
    """A step whose elements are words of neighbours along an axis."""
    count = x.output.shape[axis]
    return x.rearranged(
        replaced(x.output.shape, axis, ceil_div(count, WORD)),
        lambda at: word_of(lambda n: x.at(replaced(at, axis, n)), at[axis], count),
    )


def lies_along(plan: SimdPlan, x: Step, axis: int) -> bool:
    """Whether `x` is a view of memory in which neighbours along the axis are neighbours."""
    index = x.output.position[axis]
    if not isinstance(x.body, Load) or not isinstance(index, Index):
        return False
    return stride_along(plan.layout.offset(x.body.tensor, x.body.sizes), index) == 1


def plan_byte_gemm(
    plan: SimdPlan,
    step: Step,
    right: Step,
    batch_rank: int,
    row_shape: Shape,
    left: Callable[[Shape, Shape, Shape], Expr],
    position: Placement,
) -> bool:
    """As `plan_gemm`, for a `right` of words. `left` gives a word, or the first of its bytes."""
    batch_shape, depth_shape = right.output.shape[:batch_rank], right.output.shape[batch_rank:-1]
    extents = product(batch_shape), product(row_shape), right.output.shape[-1], product(depth_shape)
    batch, row, column, depth = (Index(number, extent) for number, extent in enumerate(extents))
    outer = unflatten(batch, batch_shape), unflatten(row, row_shape)
    element = left(*outer, unflatten(depth, depth_shape))
    if not isinstance(element, Load):  # The one word of a constant has become a number.
        return False
    along = part_along(plan.layout.offset(element.tensor, element.sizes), depth)
    if along is None:
        return False
    indirect = along * element.dtype.itemsize != depth * WORD and depth.extent != 1
    plain, dots = Dots(plan.target), Dots(plan.target, tame=True)
    tile = choose_tile(dots, estimate(column.extent))
    tame = tamed(plan, right, batch_rank, tile) if dots.parts < plain.parts else None
    if tame is None:
        dots, tile = plain, choose_tile(plain, estimate(column.extent))
    panels = tame.panels if tame else pack_panels(plan, right, batch_rank, tile.width)
    functions = by_height(tile_function, tile.rows, dots, tile, indirect)
    at = position(*outer, column)

    def describe(bind: Binding) -> ByteGemm:
        read = bind(element)
        assert isinstance(read, Read)
        return ByteGemm(
            *(tile, batch, row, column, bind(step.at(at)), bind.element(step.output, at)),
            step=depth,
            left=bind.read(bind.buffers[read.slot], read.dtype, read.offset - along),
            step_offset=along if indirect else None,
            panels_slot=bind.slot(panels),
            functions_slot=bind.slot(functions),
            repairs_slot=bind.slot(tame.repairs) if tame else None,
        )

    plan.launch(describe, step.origins, 2 * WORD * product(extents))
    return True


def plan_byte_matmul(plan: SimdPlan, step: Step) -> None:
    left, right = step.operands
    shape, last = step.output.shape, step.output.rank - 1
    plan.layout.place(step.output)
    axes = MatrixAxes.of(step)
    matrix = in_words(axes.matrix(right), len(axes.batch))

    def attempt(source: Step) -> bool:
        size = WORD // source.output.dtype.itemsize
        return plan_byte_gemm(
            *(plan, step, matrix, len(axes.batch), tuple(shape[axis] for axis in axes.rows)),
            left=lambda batch, row, depth: source.at((*axes.leading(batch, row), depth[0] * size)),
            position=lambda batch, row, column: (*axes.leading(batch, row), column),
        )

    whole_words = left.output.shape[-1] % WORD == 0
    if not (whole_words and lies_along(plan, left, last) and attempt(left)):
        copy = left if whole_words else in_words(left, last)
        stored = attempt(plan.stored(copy, range(len(shape))))
        assert stored
