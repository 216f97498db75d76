"""Finds the integer arithmetic in models that spell it as dequantise, compute, quantise."""

from collections.abc import Sequence

from mortise.compiler.compilation import attributed_to
from mortise.compiler.ir.anchors import Conv, MatMul
from mortise.compiler.ir.quantisation import Quantize
from mortise.compiler.ir.tensor import Form, Tensor, ancestry
from mortise.compiler.schedule.quantised.products import integer_convolution, integer_product
from mortise.compiler.schedule.quantised.requantisation import Requantiser
from mortise.compiler.schedule.quantised.weights import block_product


def recognise_quantised(outputs: Sequence[Tensor]) -> None:
    """Rewrite, in place, the products of decoded tensors and the encodings of their results."""
    order = ancestry(outputs)
    requantiser = Requantiser(order)
    for tensor in order:
        with attributed_to(tensor.origin):
            tensor.form = _rewritten(tensor, requantiser) or tensor.form


def _rewritten(tensor: Tensor, requantiser: Requantiser) -> Form | None:
    match tensor.form:
        case MatMul() as form:
            found = integer_product(form)
            found = block_product(form) if found is None else found
        case Conv() as form:
            found = integer_convolution(form, tensor.shape)
        case Quantize() as form:
            found = requantiser.codes(tensor, form)
        case _:
            found = None
    return None if found is None else found.form
