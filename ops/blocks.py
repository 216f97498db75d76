"""Trades square blocks of pixels for channels, and back. Both are views."""

from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.movement import reshape, transpose
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.symbolic import Size
from mortise.ops.arguments import require_rank
from mortise.ops.table import op

_MODES = {"mode": ("DCR", "CRD")}


def _divided(length: Size, divisor: int, what: str) -> Size:
    if divisor < 1 or not guards.is_equal(length % divisor, 0):
        raise InvalidArgument(f"{guards.hint(length)} {what} cannot form blocks of {divisor}")
    return length // divisor


@op("DepthToSpace", choices=_MODES)
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require_rank(x, "the input", 4, 4)
    batch, depth, height, width = x.shape
    channels, block = _divided(depth, blocksize * abs(blocksize), "channels"), (blocksize,) * 2
    if mode == "DCR":
        y = transpose(reshape(x, (batch, *block, channels, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        y = transpose(reshape(x, (batch, channels, *block, height, width)), (0, 1, 4, 2, 5, 3))
    return reshape(y, (batch, channels, height * blocksize, width * blocksize))


@op("SpaceToDepth", choices=_MODES)
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require_rank(x, "the input", 4, 4)
    batch, channels, height, width = x.shape
    rows, columns = _divided(height, blocksize, "rows"), _divided(width, blocksize, "columns")
    blocks = reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    y = transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return reshape(y, (batch, channels * blocksize**2, rows, columns))
