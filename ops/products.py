"""Matrix products."""

from dataclasses import dataclass

from mortise.compiler.dtypes import F64, FLOATS, I64
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.anchors import matmul
from mortise.compiler.ir.movement import swap_last_axes
from mortise.compiler.ir.scalar import checked_index
from mortise.compiler.ir.tensor import Tensor, fold, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size
from mortise.ops.arguments import widened
from mortise.ops.checks import broadcast_one_way, check_message, require_rank, require_shape
from mortise.ops.table import op

op("MatMul")(matmul)


@dataclass(frozen=True, kw_only=True)
class ProductAttributes:
    alpha: float = 1.0
    transA: int = 0
    transB: int = 0


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return x * factor if x.dtype in FLOATS else (x.cast(F64) * factor).cast(x.dtype)


@op("Gemm", since=29)
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, given: ProductAttributes, beta: float = 1.0
) -> Tensor:
    require_rank(a, "A", 1)
    require_rank(b, "B", 2, 2)
    left = swap_last_axes(a) if given.transA and a.rank > 1 else a
    right = swap_last_axes(b) if given.transB else b
    y = _scaled(matmul(widened(left), widened(right)), given.alpha)
    if c is not None and beta != 0:
        y = y + broadcast_one_way(_scaled(widened(c), beta), y.shape, "C")
    return y.cast(a.dtype)


@op("Gemm")
def gemm_of_matrices(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, given: ProductAttributes, beta: float = 1.0
) -> Tensor:
    require_rank(a, "A", 2, 2)
    return gemm(a, b, c, given=given, beta=beta)


@op("GroupedMatMul")
def grouped_matmul(
    x: Tensor, weights: Tensor, indices: Tensor, bias: Tensor | None = None, *, transB: int = 0
) -> Tensor:
    """Each row reads its own matrix where it lies: gathering them for the anchor would copy it."""
    require_rank(x, "the input", 2, 2)
    require_rank(weights, "the weights", 3, 3)
    require_rank(indices, "the indices", 2, 2)
    left, right = widened(x), widened(swap_last_axes(weights) if transB else weights)
    groups, depth, columns = right.shape
    guards.require_equal(x.shape[1], depth, "the depths of the input and of the weights")
    guards.require_equal(x.shape[0], indices.shape[0], "the rows of the input and of the indices")
    if groups == 0 and 0 not in indices.shape:
        raise InvalidArgument("there is no group to choose")
    message = check_message("a group's index is out of range")

    def group(at: Shape) -> Size:
        index = indices[at[:2]].cast(I64)  # Unlike in Gather, a negative index is an error.
        return checked_index(index, groups, message)

    shape = (*indices.shape, columns)
    y = fold("add", shape, [depth], lambda at, k: left[at[0], *k] * right[group(at), *k, at[2]])
    if bias is not None:
        require_shape(bias, (groups, columns), "the bias")
        y = y + widened(tabulate(shape, lambda at: bias[group(at), at[2]]))
    return y.cast(x.dtype)
