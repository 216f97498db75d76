"""Plans products with weights that are quantised in blocks. They are decoded in registers."""

from functools import reduce
from operator import add

from mortise.compiler.dtypes import F32, U8, U32
from mortise.compiler.ir.quantised_anchors import WeightOnlyMatMul
from mortise.compiler.ir.scalar import Expr, size_value
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.symbolic import Index, Size
from mortise.providers.opencl.kernels.packed_bytes import WORD
from mortise.providers.opencl.planning.operands import joined, operand, packed
from mortise.providers.opencl.planning.plan import OpenCLPlan
from mortise.providers.opencl.planning.products import Product, axes_of


def plan_block_matmul(plan: OpenCLPlan, step: Step, form: WeightOnlyMatMul) -> None:
    plan.layout.store(step.output, None, half=True)
    left, bits = operand(plan, step.operands[0]), form.bits
    source, *per_block = step.operands[1:]
    columns, blocks, nbytes = source.output.shape
    unit = WORD if nbytes % WORD == 0 else 1
    per_word, block = 8 * unit // bits, 8 * nbytes // bits

    def word(at: tuple[Size, ...]) -> Expr:
        place = at[2], at[0]
        return joined([source.at((*place, at[1] * unit + n)) for n in range(unit)])

    # With the columns innermost, neighbouring work-items load neighbouring words, and all of
    # them the same element of the left side.
    codes, scales, zeros = (
        packed(plan, matrix) or matrix
        for matrix in (
            source.rearranged((blocks, nbytes // unit, columns), word),
            *(_transposed(part) for part in per_block),
        )
    )
    length = left.output.shape[-1]
    axes, (_, row, (column,), _, (depth,)) = axes_of(
        (), step.output.shape[:-1], (columns,), (), (length,)
    )

    def centred(term: Size) -> Expr:
        bundle = codes.at((term // block, term % block // per_word, column))
        shift = size_value(term % per_word * bits).cast(U32 if unit > 1 else U8)
        code = (bundle >> shift) & ((1 << bits) - 1)
        return code.cast(F32) - zeros.at((term // block, column)).cast(F32)

    def scale(term: Size) -> Expr:
        return scales.at((term // block, column)).cast(F32)

    by_words = None
    if length % per_word == 0:
        index = Index(axes.depth.operands[0], length // per_word)
        terms = [index * per_word + n for n in range(per_word)]
        unscaled = reduce(add, (left.at((*row, term)) * centred(term) for term in terms))
        by_words = (index,), unscaled * scale(terms[0])
    factors = left.at((*row, depth)), centred(depth) * scale(depth)
    Product(plan, step, axes, *factors, (*row, column), by_words).add()


def _transposed(part: Step) -> Step:
    return part.rearranged(part.output.shape[::-1], lambda at: part.at(at[::-1]))
