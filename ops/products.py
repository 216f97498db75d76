"""Matrix products."""

from mortise.compiler.dtypes import F64, FLOATS
from mortise.compiler.ir.anchors import matmul
from mortise.compiler.ir.movement import swap_last_axes
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.sizes import guards
from mortise.ops.arguments import require_rank, widened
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
    require_rank(a, "A", 2, 2)
    require_rank(b, "B", 2, 2)
    left, right = (swap_last_axes(x) if swap else x for x, swap in ((a, transA), (b, transB)))
    y = _scaled(matmul(widened(left), widened(right)), alpha)
    if c is not None and beta != 0:
        require_rank(c, "C", 0, 2)
        rows, columns = y.shape
        y = y + _scaled(widened(c), beta)
        guards.require_equal(
            y.size, rows * columns, "the sizes of the product and of its sum with C"
        )
    return y.cast(a.dtype)
