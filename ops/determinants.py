"""The determinant."""

from mortise.compiler.dtypes import FLOATS
from mortise.compiler.ir.movement import reshape
from mortise.compiler.ir.procedures import Determinant
from mortise.compiler.ir.tensor import Tensor, full
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.symbolic import product
from mortise.ops.arguments import widened
from mortise.ops.checks import require_rank
from mortise.ops.table import op


@op("Det", dtypes=FLOATS)
def determinant(x: Tensor) -> Tensor:
    require_rank(x, "the input", 2)
    batch = x.shape[:-2]
    order = guards.require_equal(x.shape[-2], x.shape[-1], "the numbers of rows and columns")
    if 0 in x.shape:
        return full(batch, 1, x.dtype)
    matrices = reshape(widened(x), (product(batch), order, order))
    values = Tensor(matrices.shape[:1], matrices.dtype, Determinant((matrices,)))
    return reshape(values, batch).cast(x.dtype)
