"""Matrix products with their neighbours written in."""

from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.anchors import matmul
from mortise.compiler.ir.movement import swap_last_axes, transpose
from mortise.compiler.ir.tensor import Tensor
from mortise.ops.arguments import widened
from mortise.ops.checks import require_rank
from mortise.ops.foreign import foreign_op
from mortise.ops.microsoft.activations import fast_gelu
from mortise.ops.products import ProductAttributes


def _arranged(x: Tensor, transposed: int, rows_first: int, what: str) -> Tensor:
    if rows_first:
        require_rank(x, what, 3)
        x = transpose(x, [*range(1, x.rank - 1), 0, x.rank - 1])
    return widened(swap_last_axes(x) if transposed and x.rank > 1 else x)


@foreign_op("FusedMatMul")
@foreign_op("TransposeMatMul")
def fused_matmul(
    a: Tensor, b: Tensor, *, given: ProductAttributes, transBatchA: int = 0, transBatchB: int = 0
) -> Tensor:
    if (transBatchA or transBatchB) and a.rank != b.rank:
        raise InvalidArgument(
            f"transBatchA and transBatchB need equal ranks, not {a.rank} and {b.rank}"
        )
    left = _arranged(a, given.transA, transBatchA, "A")
    y = matmul(left, _arranged(b, given.transB, transBatchB, "B"))
    return (y if given.alpha == 1 else y * given.alpha).cast(a.dtype)


@foreign_op("GemmFastGelu")
def matmul_fast_gelu(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return fast_gelu(matmul(widened(x), widened(weights)), bias).cast(x.dtype)
