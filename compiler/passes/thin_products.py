"""Turns the matrix products that tiles would not speed up into plain reductions.

A tile pays because it uses each element many times. With a row or two, packing a right operand
that is not constant costs more than the arithmetic, and a single term or column fills no tile.
"""

from typing import cast

from mortise.compiler.ir.anchors import WORTH_A_GUARD, MatMul
from mortise.compiler.ir.interpreter import is_static
from mortise.compiler.ir.quantised_anchors import QuantisedMatMul
from mortise.compiler.ir.rewriting import rewritten
from mortise.compiler.ir.tensor import Anchor, Tensor, tabulate
from mortise.compiler.passes.options import PassOptions
from mortise.compiler.schedule.steps import StageIR
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.symbolic import maximum, nonnegative, product

_FEW_ROWS = 2

_FEW_TERMS, _FEW_COLUMNS, _MANY_ROWS = 8, 4, 64
"""Such a constant matrix, as in a colour transform, fills no vector, but the rows do."""


def expand_thin_products(ir: StageIR, options: PassOptions) -> StageIR:
    def rule(tensor: Tensor) -> Tensor | None:
        form = tensor.form
        is_thin = isinstance(form, MatMul | QuantisedMatMul) and _is_thin(form)
        return cast(Anchor, form).expand(tensor.shape) if is_thin else None

    return StageIR(rewritten(ir.outputs, rule))


def _is_thin(form: Anchor) -> bool:
    left, right = form.operands
    # A constant that is broadcast to an open batch size is not static, but its matrices are.
    first = (0,) * (right.rank - 2)
    if is_static(tabulate(right.shape[-2:], lambda at: right[*first, *at])):
        depth, columns = right.shape[-2:]
        is_tiny = nonnegative(_FEW_TERMS - depth) and nonnegative(_FEW_COLUMNS - columns)
        return is_tiny and estimate(product(left.shape[:-1])) >= _MANY_ROWS
    if 1 in right.shape[-2:]:
        return True
    moving = right[right.position].indices
    shared = zip(right.position[:-2], left.shape, strict=False)
    rows = left.shape[-2] * product(length for index, length in shared if index not in moving)
    spare = maximum(rows - _FEW_ROWS, WORTH_A_GUARD - product(right.shape[-2:]))
    return guards.is_less(spare, 1)
