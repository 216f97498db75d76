"""Matrix products."""

from mortise.compiler.dtypes import F64, FLOATS
from mortise.compiler.ir.anchors import matmul
from mortise.compiler.ir.movement import swap_last_axes
from mortise.compiler.ir.tensor import Tensor
from mortise.ops.arguments import broadcast_one_way, require_rank, widened
from mortise.ops.table import op

op("MatMul")(matmul)


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return x * factor if x.dtype in FLOATS else (x.cast(F64) * factor).cast(x.dtype)


@op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require_rank(a, "A", 1)
    require_rank(b, "B", 2, 2)
    left = swap_last_axes(a) if transA and a.rank > 1 else a
    right = swap_last_axes(b) if transB else b
    y = _scaled(matmul(widened(left), widened(right)), alpha)
    if c is not None and beta != 0:
        y = y + broadcast_one_way(_scaled(widened(c), beta), y.shape, "C")
    return y.cast(a.dtype)
