"""Turns the matrix products that tiles would not speed up into plain reductions.

A tile pays because it uses each element many times. With a row or two, packing a right operand
that is not constant costs more than the arithmetic, and a single term or column fills no tile.
"""

from mortise.compiler.ir.anchors import WORTH_A_GUARD, MatMul
from mortise.compiler.ir.interpreter import is_static
from mortise.compiler.ir.rewriting import rewritten
from mortise.compiler.ir.tensor import Tensor, tabulate
from mortise.compiler.passes.options import PassOptions
from mortise.compiler.schedule.steps import StageIR
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.symbolic import maximum, product

_FEW_ROWS = 2


def expand_thin_products(ir: StageIR, options: PassOptions) -> StageIR:
    def rule(tensor: Tensor) -> Tensor | None:
        form = tensor.form
        return form.expand(tensor.shape) if isinstance(form, MatMul) and _is_thin(form) else None

    return StageIR(rewritten(ir.outputs, rule))


def _is_thin(form: MatMul) -> bool:
    left, right = form.operands
    # A constant that is broadcast to an open batch size is not static, but its matrices are.
    first = (0,) * (right.rank - 2)
    if is_static(tabulate(right.shape[-2:], lambda at: right[*first, *at])):
        return False
    if 1 in right.shape[-2:]:
        return True
    moving = right[right.position].indices
    shared = zip(right.position[:-2], left.shape, strict=False)
    rows = left.shape[-2] * product(length for index, length in shared if index not in moving)
    spare = maximum(rows - _FEW_ROWS, WORTH_A_GUARD - product(right.shape[-2:]))
    return guards.is_less(spare, 1)
