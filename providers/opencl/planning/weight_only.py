"""Plans products with weights that are quantised in blocks. They are dequantised in registers."""

from dataclasses import replace
from functools import reduce
from operator import add

from mortise.compiler.dtypes import F32, U8, U32
from mortise.compiler.ir.quantised_anchors import WeightOnlyMatMul
from mortise.compiler.ir.scalar import Expr, size_value
from mortise.compiler.problems.gemm import GemmProblem
from mortise.compiler.problems.k_groups import WORD, word_of
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.symbolic import Index, Size
from mortise.providers.opencl.planning.gemm import GemmSchedule, axes_of
from mortise.providers.opencl.planning.operands import operand, packed
from mortise.providers.opencl.planning.plan import OpenCLPlan


def plan_weight_only(plan: OpenCLPlan, problem: GemmProblem, form: WeightOnlyMatMul) -> None:
    step, bits = problem.step, form.bits
    plan.layout.store(step.output, None, half=True)
    problem = replace(problem, left=operand(plan, problem.left))
    source, *per_block = step.operands[1:]
    columns, blocks, nbytes = source.output.shape
    unit = WORD if nbytes % WORD == 0 else 1
    per_word, block = 8 * unit // bits, 8 * nbytes // bits

    def word(at: tuple[Size, ...]) -> Expr:
        place = at[2], at[0]
        return word_of([source.at((*place, at[1] * unit + n)) for n in range(unit)])

    # With the columns innermost, neighbouring work-items load neighbouring words, and all of
    # them the same element of the left side.
    in_words = source.rearranged((blocks, nbytes // unit, columns), word)
    matrices = in_words, *map(_transposed, per_block)
    words, scales, zeros = (packed(plan, matrix) or matrix for matrix in matrices)
    axes, length = axes_of(problem, (), (problem.depth,)), problem.depth
    column, depth = axes.column, axes.depth

    def centred(term: Size) -> Expr:
        bundle = words.at((term // block, term % block // per_word, column))
        shift = size_value(term % per_word * bits).cast(U32 if unit > 1 else U8)
        number = (bundle >> shift) & ((1 << bits) - 1)
        return number.cast(F32) - zeros.at((term // block, column)).cast(F32)

    def scale(term: Size) -> Expr:
        return scales.at((term // block, column)).cast(F32)

    by_words = None
    if length % per_word == 0:
        index = Index(axes.depth.operands[0], length // per_word)
        terms = [index * per_word + n for n in range(per_word)]
        unscaled = reduce(add, (problem.left_at((), term) * centred(term) for term in terms))
        by_words = (index,), unscaled * scale(terms[0])
    factors = problem.left_at((), depth), centred(depth) * scale(depth)
    GemmSchedule(plan, problem, axes, *factors, by_words).add()


def _transposed(part: Step) -> Step:
    return part.rearranged(part.output.shape[::-1], lambda at: part.at(at[::-1]))
