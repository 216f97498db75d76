"""Finds the integer arithmetic in models that spell it as dequantise, compute, quantise."""

from mortise.compiler.ir.anchors import Conv, MatMul
from mortise.compiler.ir.quantisation import Quantize
from mortise.compiler.ir.rewriting import rewritten
from mortise.compiler.ir.tensor import Tensor, ancestry
from mortise.compiler.passes.options import PassOptions
from mortise.compiler.passes.quantised.products import integer_convolution, integer_product
from mortise.compiler.passes.quantised.requantisation import Requantiser
from mortise.compiler.passes.quantised.weights import weight_only_product
from mortise.compiler.schedule.steps import StageIR


def recognise_quantised(ir: StageIR, options: PassOptions) -> StageIR:
    """Rewrites the products of dequantised tensors, and the quantisation of their results."""
    requantiser = Requantiser(ancestry(ir.outputs))

    def rule(tensor: Tensor) -> Tensor | None:
        match tensor.form:
            case MatMul() as form:
                found = integer_product(form)
                return weight_only_product(form) if found is None else found
            case Conv() as form:
                return integer_convolution(form, tensor.shape)
            case Quantize() as form:
                return requantiser.requantised(tensor, form)
        return None

    return StageIR(rewritten(ir.outputs, rule))
