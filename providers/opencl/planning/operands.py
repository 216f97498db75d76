"""How an anchor's operands reach its kernel: inlined, stored by a launch, or packed beforehand."""

from collections.abc import Sequence

import numpy as np

from mortise.compiler.dtypes import F16, F32, Array
from mortise.compiler.ir.arithmetic import LIBRARY_FUNCTIONS
from mortise.compiler.ir.interpreter import interpret
from mortise.compiler.ir.scalar import walk
from mortise.compiler.ir.tensor import Constant, Form, Tensor
from mortise.compiler.schedule.constants import constant_key
from mortise.compiler.schedule.layout import PreparedBuffer
from mortise.compiler.schedule.steps import Step
from mortise.providers.opencl.planning.plan import Plan

_MOST_INLINED = 8
"""An operand is evaluated again for every tile. Up to this many operations hide behind the load."""


def is_cheap(step: Step) -> bool:
    work = [expr.operation for expr in walk(step.body) if expr.operands]
    return len(work) <= _MOST_INLINED and LIBRARY_FUNCTIONS.isdisjoint(work)


def operand(plan: Plan, step: Step, order: Sequence[int] | None = None) -> Step:
    """The operand in a state that is cheap to read many times. A panel takes any layout."""
    if any(isinstance(x.detail.form, Constant) and x.dtype.kind != "f" for x in step.loads):
        return step  # Quantised weights are widened in registers, never in memory.
    as_it_is = is_cheap(step) and not plan.uploads.in_halves
    if not as_it_is and (ready := packed(plan, step)):
        return ready
    return step if is_cheap(step) else plan.stored(step, order)


def packed(plan: Plan, step: Step) -> Step | None:
    """A step over constants, computed now and kept on the device in row-major order."""
    constant = constant_key(step)
    if constant is None:
        return None
    weight, key = constant
    body, dtype = step.body, step.output.dtype
    was_half = body.operation == "cast" and body.operands[0].dtype == F16
    half = dtype == F32 and (plan.uploads.in_halves or was_half)

    def values() -> Array:
        exact = interpret([step.output])[0]
        if not half:
            return exact
        limit = np.finfo(F16).max
        return np.where(np.isinf(exact), exact, exact.clip(-limit, limit)).astype(F16)

    tensor = Tensor(step.output.shape, dtype, Form())
    plan.layout.hold(
        tensor, PreparedBuffer(plan.uploads.of(weight, (key, half), values)), half=half
    )
    return step.rearranged(tensor.shape, tensor.__getitem__)
