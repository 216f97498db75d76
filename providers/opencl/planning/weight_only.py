"""Plans products with weights that are quantised in blocks. They are dequantised in registers."""

from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np

from mortise.compiler.dtypes import F32, I8, U8, U32
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.interpreter import interpret
from mortise.compiler.ir.quantised_anchors import WeightOnlyMatMul
from mortise.compiler.ir.scalar import Expr, Result, size_value
from mortise.compiler.ir.tensor import Form, Tensor
from mortise.compiler.problems.gemm import GemmProblem
from mortise.compiler.problems.k_groups import WORD, word_of
from mortise.compiler.schedule.loops import LoopNest
from mortise.compiler.schedule.steps import Reduction, Step
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.symbolic import Index, Size
from mortise.providers.opencl.driver.features import INTEGER_DOT
from mortise.providers.opencl.kernels.configs import TeamConfig
from mortise.providers.opencl.planning.binding import DeviceBinding, OpenCLLaunch
from mortise.providers.opencl.planning.gemm import Factors, GemmSchedule, axes_of
from mortise.providers.opencl.planning.operands import operand, packed
from mortise.providers.opencl.planning.plan import OpenCLPlan, nest_launches

_LARGEST_STEP = 127
_SIGNS = 0x80808080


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
    factors = Factors(axes, problem.left_at((), depth), centred(depth) * scale(depth))
    schedule = GemmSchedule(plan, problem, factors, by_words)
    has_dot = INTEGER_DOT in plan.uploads.context.info.feature_names
    is_regular = (
        bits == 4 and unit == WORD and length % block == 0 and estimate(block).bit_count() == 1
    )
    if form.may_round_left and has_dot and is_regular and _are_nibbles(per_block[1]):
        in_bytes = _with_rounded_left(schedule, estimate(block), words, scales, zeros)
        schedule = replace(schedule, in_bytes=in_bytes)
    schedule.add()


def _are_nibbles(zeros: Step) -> bool:
    return bool(np.isin(interpret([zeros.output])[0], range(16)).all())


def _transposed(part: Step) -> Step:
    return part.rearranged(part.output.shape[::-1], lambda at: part.at(at[::-1]))


def _with_rounded_left(
    schedule: GemmSchedule, block: int, words: Step, scales: Step, zeros: Step
) -> Factors:
    """For 4-bit weights: both sides as words of signed bytes, with a scale for each block.

    A word of weights holds eight terms. Its low nibbles make one word of bytes and its high ones
    the next, so the left side is packed in that order too.
    """
    problem, layout = schedule.problem, schedule.plan.layout
    rows, length = problem.row.extent, problem.depth
    axes = axes_of(problem, (), (length // WORD,))
    row, word, column = axes.row, axes.depth, axes.column
    peaks = Tensor((rows, length // block), F32, Form())
    rounded = Tensor((rows, length // WORD), U32, Form())
    number, within = Index(6, length // block), Index(7, block)

    def element(n: int) -> Expr:
        steps = problem.left_at((), word // 2 * 8 + word % 2 + 2 * n) / peak * _LARGEST_STEP
        return where(abs(steps) <= _LARGEST_STEP, steps.call("rint"), 0).cast(I8)

    def launches(group: int) -> list[OpenCLLaunch]:
        first, second = DeviceBinding(layout), DeviceBinding(layout)
        largest = Reduction("maximum", first(abs(problem.left_at((), number * block + within))))
        result, target = Result(0, F32, (row, number)), first.element(peaks, (row, number))
        measure = LoopNest((row, number), (within,), (largest,), result, target)
        packed_word = second(word_of([element(n) for n in range(WORD)]))
        pack = LoopNest((row, word), (), (), packed_word, second.element(rounded, (row, word)))
        return [
            *nest_launches(measure.normalised(), first, TeamConfig(group, min(group, 4))),
            *nest_launches(pack.normalised(), second, TeamConfig(group)),
        ]

    at = word * WORD // block
    peak = peaks[row, at]
    shift = size_value(word % 2 * 4).cast(U32)
    nibbles = (words.at((at, word // 2 % (block // 8), column)) >> shift) & 0x0F0F0F0F
    # The set top bits keep one byte's subtraction from borrowing from the next.
    centred = ((nibbles | _SIGNS) - zeros.at((at, column)).cast(U32) * 0x01010101) ^ _SIGNS
    units = peak * (1 / _LARGEST_STEP), scales.at((at, column)).cast(F32)
    return Factors(axes, rounded[row, word], centred, units, block // WORD, launches)
