"""Changes of element type."""

from mortise.compiler.ir.tensor import Tensor
from mortise.ops.arguments import dtype_of
from mortise.ops.table import op


@op("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.cast(dtype_of(to))


@op("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.cast(like.dtype)
