"""Products and convolutions without local memory or barriers, for mobile GPUs.

Their local memory is no faster than the cache, so each work-item loads its own factors, and the
neighbours that need the same ones find them cached.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from mortise.compiler.kernel.builder import Int, Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.sizes.symbolic import Size, ceil_div
from mortise.providers.opencl.kernels.configs import RegisterConfig
from mortise.providers.opencl.kernels.gemm import Product
from mortise.providers.opencl.kernels.group import (
    LANES,
    OpenCLKernel,
    WorkGroupBuilder,
    joined,
    lane,
)
from mortise.providers.opencl.kernels.panels import Operand
from mortise.providers.opencl.kernels.tiles import Accumulators


@dataclass(frozen=True)
class RegisterGemm(OpenCLKernel):
    config: RegisterConfig
    product: Product

    @property
    def grid(self) -> tuple[Size, ...]:
        tile, axes = self.config, self.product.axes
        tiles = ceil_div(axes.row.extent, tile.rows), ceil_div(axes.column.extent, tile.columns)
        return axes.batch.extent, *tiles

    @property
    def depth(self) -> int:
        """The terms that one turn of the loop adds."""
        return LANES if self.product.axes.depth.extent % LANES == 0 else 1

    @property
    def group_cost(self) -> Size:
        axes = self.product.axes
        return self.config.rows * self.config.columns * axes.tap.extent * axes.depth.extent

    def emit(self, k: WorkGroupBuilder) -> None:
        tile, product, axes = self.config, self.product, self.product.axes
        k.keeps_loops_rolled = True
        batch, down, along = k.group_position(self.grid)
        corner = down * tile.rows, along * tile.columns
        emitter = Emitter(k).at({axes.batch: batch})
        sums = Accumulators(k, tile, product.sum_type)
        depth = self.depth
        totals = sums.totals(axes.tap.extent * (axes.depth.extent // depth), depth)

        rows = [corner[0] + sums.row(n) for n in range(0, tile.item_rows, sums.height)]
        columns = [corner[1] + sums.column(n) for n in range(sums.vectors)]
        left = _Factors(emitter, product.operands[0], rows, sums.height, tile.rows)
        right = _Factors(emitter, product.operands[1], columns, sums.lanes, tile.columns)
        with (
            k.loop(0, k.size(axes.tap.extent)) as tap,
            k.loop(0, k.size(axes.depth.extent), depth) as first,
        ):
            narrow = Accumulators(k, tile, product.factor_type) if product.in_halves else sums
            sides = (side.load({axes.tap: tap}, first, depth) for side in (left, right))
            for lefts, rights in zip(*sides, strict=True):
                lefts, rights = ([x.cast(product.factor_type) for x in y] for y in (lefts, rights))
                starts = range(0, len(rights), sums.lanes)
                vectors = [joined(rights[n : n + sums.lanes]) for n in starts]
                narrow.add_step(lefts, vectors, product.multiplier)
            if narrow is not sums:
                for part, total in zip(narrow.sums, sums.sums, strict=True):
                    total.value += part.value.cast(total.dtype)
            totals.count()
        totals.finish()
        emitter.hoist(product.body, (axes.row, axes.column))
        with sums.results(emitter, axes.row, axes.column, corner) as (at, whole):
            at.store(product.target, at.given(0, whole).value(product.body))


class _Factors:
    """Loads a work-item's factors of one operand, in vectors along whichever way it lies."""

    def __init__(
        self, emitter: Emitter, operand: Operand, blocks: Sequence[Int], length: int, tile: int
    ) -> None:
        """The work-item has `length` neighbouring positions from each of `blocks`."""
        self._operand = operand
        self._across = 1 if operand.by_depth or length < LANES else operand.lanes
        self._emitters = [
            operand.emitter_at(emitter, first + n, self._across, tile)
            for first in blocks
            for n in range(0, length, self._across)
        ]

    def load(self, indices: dict[Size, Int], first: Int, depth: int) -> list[list[Value]]:
        """For each of `depth` steps of the sum, the factor of each position."""
        operand, emitters = self._operand, [x.at(indices) for x in self._emitters]
        if operand.by_depth and operand.lanes > 1:
            vectors = [operand.load(at, first, depth) for at in emitters]
            return [[lane(x, step) for x in vectors] for step in range(depth)]
        steps = (
            [operand.load(at, first + n, self._across) for at in emitters] for n in range(depth)
        )
        return [[lane(x, n) for x in loaded for n in range(self._across)] for loaded in steps]
