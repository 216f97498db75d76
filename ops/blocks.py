"""Trades square blocks of pixels for channels, and back. Both are views."""

from mortise.compiler.ir.movement import reshape, transpose
from mortise.compiler.ir.tensor import Tensor
from mortise.ops.checks import divided, require_rank
from mortise.ops.table import op

_MODES = {"mode": ("DCR", "CRD")}


@op("DepthToSpace", choices=_MODES)
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require_rank(x, "the input", 4, 4)
    batch, depth, height, width = x.shape
    block = blocksize, blocksize
    channels = divided(depth, blocksize * abs(blocksize), "{} channels cannot form blocks of {}")
    if mode == "DCR":
        y = transpose(reshape(x, (batch, *block, channels, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        y = transpose(reshape(x, (batch, channels, *block, height, width)), (0, 1, 4, 2, 5, 3))
    return reshape(y, (batch, channels, height * blocksize, width * blocksize))


@op("SpaceToDepth", choices=_MODES)
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require_rank(x, "the input", 4, 4)
    batch, channels, height, width = x.shape
    rows = divided(height, blocksize, "{} rows cannot form blocks of {}")
    columns = divided(width, blocksize, "{} columns cannot form blocks of {}")
    blocks = reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    y = transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return reshape(y, (batch, channels * blocksize**2, rows, columns))
