"""`precision=bf16`: products with constant weights take them in bfloat16, and sum in float32."""

from collections.abc import Sequence

from mortise.compiler.dtypes import BF16, F32
from mortise.compiler.ir.anchors import Conv, MatMul
from mortise.compiler.ir.scalar import Load
from mortise.compiler.ir.tensor import Constant, Tensor, ancestry
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.symbolic import Lookup, Symbol, all_atoms
from mortise.providers.simd.kernels.gemm import RESIDENT_FLOATS
from mortise.providers.simd.native.target import Target


def narrow_to_bfloat16(outputs: Sequence[Tensor], target: Target) -> None:
    """Narrow operands in place: the left ones for dot products, or else only large weights.

    Fusion then has the producers of left operands store 16 bits. Wider windows stay as they are:
    Winograd gains as much there, and loses no precision.
    """
    narrow: dict[Tensor, Tensor] = {}
    for tensor in ancestry(outputs):
        form = tensor.form
        if type(form) is not MatMul and type(form) is not Conv:
            continue
        left, right = form.operands
        pointwise = isinstance(form, MatMul) or all(length == 1 for length in right.shape[2:])
        if left.dtype != F32 or not pointwise or not _is_weight(right):
            continue
        depth = left.shape[-1] if isinstance(form, MatMul) else right.shape[1]
        if target.pairs_pay and depth % 2 == 0:
            form.operands = narrow.setdefault(left, left.cast(BF16)), right
        elif estimate(right.size) > RESIDENT_FLOATS:
            form.operands = left, right.cast(BF16).cast(F32)


def _is_weight(right: Tensor) -> bool:
    """Whether it is a view of a constant, and one that does not change with the input's sizes."""
    element = right[right.position]
    if not isinstance(element, Load) or not isinstance(element.tensor.form, Constant):
        return False
    moving = [index.extent for index in element.indices]
    return not any(
        isinstance(atom, Symbol | Lookup)
        for size in (*element.sizes, *moving, *right.shape[-2:])
        for atom in all_atoms(size)
    )
