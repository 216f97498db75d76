"""Splits a product with a small result and a long sum along that sum (split-K).

Threads share a product by tiles of its result, so one with only a few tiles would leave most of
them idle. It becomes a batch of shorter products, whose results are then added. The parts depend
only on the sizes, so the number of threads still changes no bit.
"""

import math

from mortise.compiler.dtypes import F32
from mortise.compiler.ir.anchors import MatMul
from mortise.compiler.ir.rewriting import rewritten
from mortise.compiler.ir.tensor import Tensor, fold, tabulate
from mortise.compiler.passes.options import PassOptions
from mortise.compiler.schedule.steps import StageIR
from mortise.compiler.sizes import guards, symbolic

_TILE_ROWS, _TILE_COLUMNS = 6, 64
"""About what one thread computes at a time."""
_FEW_TILES, _ENOUGH_TILES = 4, 64
_SHORTEST_SUM, _SHORTEST_PART = 8192, 1024
"""In terms. With fewer, the further launch costs more than other threads can save."""


def split_long_sums(ir: StageIR, options: PassOptions) -> StageIR:
    return StageIR(rewritten(ir.outputs, _split))


def _split(product: Tensor) -> Tensor | None:
    if not isinstance(product.form, MatMul) or (parts := _parts(product)) == 1:
        return None
    left, right = product.form.operands
    length = left.shape[-1] // parts
    operands = (
        tabulate(
            (parts, *left.shape[:-1], length), lambda at: left[*at[1:-1], at[0] * length + at[-1]]
        ),
        tabulate(
            (parts, *right.shape[:-2], length, right.shape[-1]),
            lambda at: right[*at[1:-2], at[0] * length + at[-2], at[-1]],
        ),
    )
    partial = Tensor((parts, *product.shape), F32, MatMul(operands))
    return fold("add", product.shape, [parts], lambda at, part: partial[*part, *at])


def _parts(product: Tensor) -> int:
    left, _ = product.form.sources()
    (*leading, columns), depth = product.shape, left.shape[-1]
    if not isinstance(depth, int) or not isinstance(columns, int) or depth < _SHORTEST_SUM:
        return 1
    panels = math.ceil(columns / _TILE_COLUMNS)
    # Many rows are read faster whole than in parts, which is worth a guard.
    most_rows = _FEW_TILES // panels * _TILE_ROWS
    if not most_rows or guards.is_less(most_rows, symbolic.product(leading)):
        return 1
    most = min(_ENOUGH_TILES // panels, depth // _SHORTEST_PART)
    # Even lengths suit the dot products of bfloat16.
    return next((n for n in range(most, 1, -1) if depth % (2 * n) == 0), 1)
