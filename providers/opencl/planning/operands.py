"""How an anchor's operands reach its kernel: inlined, stored by a launch, or packed beforehand."""

from collections.abc import Callable

import numpy as np

from mortise.compiler.dtypes import F16, F32, FLOATS, I32, U8, Array, DType
from mortise.compiler.ir.arithmetic import LIBRARY_FUNCTIONS
from mortise.compiler.ir.interpreter import interpret
from mortise.compiler.ir.scalar import Expr, Load, walk
from mortise.compiler.ir.tensor import Constant, Form, Tensor
from mortise.compiler.problems.k_groups import WORD, in_words, word_of
from mortise.compiler.schedule.constants import constant_key
from mortise.compiler.schedule.layout import PreparedBuffer
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.symbolic import Size, split_multiples
from mortise.providers.opencl.planning.plan import OpenCLPlan

_MOST_INLINED = 8
"""An operand is evaluated again for every tile. Up to this many operations hide behind the load."""


def is_cheap(step: Step) -> bool:
    work = [expr.operation for expr in walk(step.body) if expr.operands]
    shrinks = any(load.dtype.itemsize > step.output.dtype.itemsize for load in step.loads)
    return len(work) <= _MOST_INLINED and LIBRARY_FUNCTIONS.isdisjoint(work) and not shrinks


def operand(plan: OpenCLPlan, step: Step) -> Step:
    """The operand in a state that is cheap to read many times. A panel takes any layout."""
    loads = step.loads
    is_constant = all(isinstance(load.tensor.form, Constant) for load in loads)
    if is_constant and any(load.dtype not in FLOATS for load in loads):
        return step  # Quantised weights are widened in registers, never in memory.
    as_it_is = is_cheap(step) and not plan.uploads.stores_fp16
    if not as_it_is and (ready := packed(plan, step)):
        return ready
    return step if is_cheap(step) else plan.stored(step)


def factor_width(dtype: DType, depth: Size) -> int:
    """How many terms of a sum one factor holds."""
    return WORD if dtype == U8 and depth % WORD == 0 else 1


def left_factor(
    plan: OpenCLPlan, element: Callable[[Size], Expr], number: Size, width: int
) -> Expr:
    """The n-th factor along a sum. Bytes that lie side by side are loaded as the word they are."""
    parts = [element(number * width + n) for n in range(width)]
    sources = {x.tensor if isinstance(x, Load) else None for x in parts}
    if width > 1 and len(sources) == 1 and (source := sources.pop()) is not None:
        offsets = [plan.layout.offset(source, x.sizes) - n for n, x in enumerate(parts)]
        whole, rest = split_multiples(offsets[0], width)
        is_word = rest == 0 and len(set(offsets)) == 1
        if is_word and (words := plan.layout.words_of(source)) is not None:
            return words[whole,]
    return widened(word_of(parts))


def right_factors(plan: OpenCLPlan, matrix: Step, width: int) -> Step:
    """`[..., depth, columns]`, with `width` terms in each element, and row-major if constant."""
    factors = in_words(matrix, matrix.output.rank - 2) if width > 1 else matrix
    return packed(plan, factors) or (factors if is_cheap(factors) else plan.stored(factors))


def widened(factor: Expr) -> Expr:
    return factor.cast(I32) if factor.dtype.itemsize == 1 else factor


def packed(plan: OpenCLPlan, step: Step) -> Step | None:
    """A step over constants, computed now and kept on the device in row-major order."""
    constant = constant_key(step)
    if constant is None:
        return None
    weight, key = constant
    body, dtype = step.body, step.output.dtype
    was_fp16 = body.operation == "cast" and body.operands[0].dtype == F16
    half = dtype == F32 and (plan.uploads.stores_fp16 or was_fp16)

    def values() -> Array:
        exact = interpret([step.output])[0]
        if not half:
            return exact
        limit = np.finfo(F16).max
        return np.where(np.isinf(exact), exact, exact.clip(-limit, limit)).astype(F16)

    tensor = Tensor(step.output.shape, dtype, Form())
    plan.layout.hold(tensor, buffer := PreparedBuffer(plan.uploads.of(weight, (key, half), values)))
    if half:
        plan.layout.fp16_buffers.add(buffer)
    return step.rearranged(tensor.shape, tensor.__getitem__)
