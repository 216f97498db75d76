"""Turns grouped products into reductions, for a provider that has no kernel for them."""

from mortise.compiler.ir.grouped import GroupedMatMul
from mortise.compiler.ir.rewriting import rewritten
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.passes.options import PassOptions
from mortise.compiler.schedule.steps import StageIR


def expand_grouped_products(ir: StageIR, options: PassOptions) -> StageIR:
    return StageIR(rewritten(ir.outputs, _expanded))


def _expanded(x: Tensor) -> Tensor | None:
    return x.form.expand(x.shape) if isinstance(x.form, GroupedMatMul) else None
