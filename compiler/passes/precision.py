"""`precision=bf16`: products with constant weights take them in bfloat16, and sum in float32."""

from dataclasses import replace
from typing import TypeGuard

from mortise.compiler.dtypes import BF16, F32
from mortise.compiler.ir.anchors import Conv, MatMul
from mortise.compiler.ir.rewriting import rewritten
from mortise.compiler.ir.scalar import Load
from mortise.compiler.ir.tensor import Constant, Tensor
from mortise.compiler.passes.options import PassOptions
from mortise.compiler.schedule.steps import StageIR
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.symbolic import Lookup, Symbol, all_atoms


def narrow_to_bfloat16(ir: StageIR, options: PassOptions) -> StageIR:
    """Narrows left operands for bfloat16 dot products, or else only large weights.

    Fusion then has the producers of left operands store 16 bits.
    """
    narrow: dict[Tensor, Tensor] = {}

    def rule(tensor: Tensor) -> Tensor | None:
        if not isinstance(form := tensor.form, MatMul | Conv):
            return None
        left, right = form.operands
        if left.dtype != F32 or not _is_weight(right):
            return None
        depth = left.shape[-1] if isinstance(form, MatMul) else right.shape[1]
        may_use_dots = options.bfloat16_dots and depth % 2 == 0
        # The kernels for windows need float32 weights, so narrowing those alone would lose them.
        if _has_window(form) and (
            not may_use_dots or options.is_faster_in_float32(form, tensor.shape)
        ):
            return None
        if may_use_dots:
            operands = narrow.setdefault(left, left.cast(BF16)), right
        elif estimate(right.size) * F32.itemsize > options.cached_weight_bytes:
            operands = left, right.cast(BF16).cast(F32)
        else:
            return None
        return Tensor(tensor.shape, F32, replace(form, operands=operands))

    return StageIR(rewritten(ir.outputs, rule))


def _has_window(form: MatMul | Conv) -> TypeGuard[Conv]:
    return isinstance(form, Conv) and any(window.length != 1 for window in form.windows)


def _is_weight(right: Tensor) -> bool:
    """Whether it is a view of a constant, and one that does not change with the input's sizes."""
    element = right[right.position]
    if not isinstance(element, Load) or not isinstance(element.tensor.form, Constant):
        return False
    moving = [index.extent for index in element.indices]
    sizes = *element.sizes, *moving, *right.shape[-2:]
    return not any(isinstance(atom, Symbol | Lookup) for size in sizes for atom in all_atoms(size))
