"""Flushes to zero the subnormal weights and biases of a layer's dead channels.

Weight decay leaves them in real models, and on Intel's cores each one slows a multiplication a
hundredfold. The processor's own switch for this would also change every input and result.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from mortise.compiler.dtypes import F32, Array
from mortise.compiler.ir.anchors import Conv, MatMul
from mortise.compiler.ir.scalar import Expr, Load, Result, Rewriter
from mortise.compiler.ir.tensor import Constant, from_weight
from mortise.compiler.passes.options import PassOptions
from mortise.compiler.schedule.steps import StageIR, Step
from mortise.compiler.weights import Weight

_SAMPLES = 2048
"""Subnormals that are too rare to show in this sample cost less than a search for them would."""
_ORDINARY = 2.0**-24
"""Beside a value of this size a subnormal is negligible. A constant without any is left alone."""


def flush_subnormals(ir: StageIR, options: PassOptions) -> StageIR:
    return replace(ir, steps=list(map(_without_subnormals, ir.each_step())))


def _without_subnormals(step: Step) -> Step:
    if not isinstance(step.anchor, Conv | MatMul):
        return step
    left, right = step.operands
    if not any(_flushed(load) is not load for load in (*right.loads, *step.loads)):
        return step
    if isinstance(right.body, Load):
        right = right.rearranged(right.output.shape, lambda at: _flushed(right.at(at)))
    return replace(step, operands=(left, right), body=Rewriter(visit=_flush_bias)(step.body))


def _flush_bias(expr: Expr) -> Expr:
    if expr.operation != "add" or not isinstance(expr.operands[0], Result):
        return expr
    product, bias = expr.operands
    return product + _flushed(bias)


def _flushed(expr: Expr) -> Expr:
    if (
        not isinstance(expr, Load)
        or expr.dtype != F32
        or not isinstance(expr.tensor.form, Constant)
    ):
        return expr
    weight = expr.tensor.form.weight
    clean = weight.derived("flushed", partial(_flushed_weight, weight))
    return expr if clean is None else Load(from_weight(clean), expr.sizes)


def _flushed_weight(weight: Weight) -> Weight | None:
    values = weight.array()
    sample = values.flat[:: weight.size // _SAMPLES | 1]
    if not (_is_subnormal(sample).any() and (abs(sample) >= _ORDINARY).any()):
        return None
    return Weight(np.where(_is_subnormal(values), np.float32(0), values))


def _is_subnormal(values: Array) -> Array:
    tiny: Array = (abs(values) < np.finfo(F32).tiny) & (values != 0)
    return tiny
