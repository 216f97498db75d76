"""Matrix products, and convolutions as products whose left side is never written out."""

from dataclasses import dataclass

from mortise.compiler.ir.scalar import Expr, Read
from mortise.compiler.kernel.builder import Int, Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.routines.work_group import unravel
from mortise.compiler.sizes.symbolic import Index, Size, ceil_div
from mortise.providers.opencl.kernels.configs import TileConfig
from mortise.providers.opencl.kernels.group import OpenCLKernel, WorkGroupBuilder
from mortise.providers.opencl.kernels.packed_bytes import sum_type
from mortise.providers.opencl.kernels.tiles import Accumulators, Panel, pipelined_loop


@dataclass(frozen=True)
class Axes:
    """The sum runs over `tap` and `depth`. A convolution's taps are kept apart from its channels,
    so that a panel's offsets need no division."""

    batch: Index
    row: Index
    column: Index
    tap: Index
    depth: Index

    def split(self, count: int) -> Index:
        return Index(5, count)


@dataclass(frozen=True)
class TiledGemm(OpenCLKernel):
    config: TileConfig
    axes: Axes
    left: Expr
    right: Expr
    body: Expr
    target: Read

    @property
    def grid(self) -> tuple[Size, ...]:
        tile, axes = self.config, self.axes
        tiles = ceil_div(axes.row.extent, tile.rows), ceil_div(axes.column.extent, tile.columns)
        return tile.splits, axes.batch.extent, *tiles

    @property
    def _chunks_per_tap(self) -> Size:
        return ceil_div(self.axes.depth.extent, self.config.depth)

    @property
    def _chunks_per_split(self) -> Size:
        return ceil_div(self.axes.tap.extent * self._chunks_per_tap, self.config.splits)

    @property
    def group_cost(self) -> Size:
        return self.config.rows * self.config.columns * self.config.depth * self._chunks_per_split

    def emit(self, k: WorkGroupBuilder) -> None:
        tile, axes = self.config, self.axes
        split, batch, down, along = k.group_position(self.grid)
        corner = down * tile.rows, along * tile.columns
        emitter = Emitter(k).at({axes.split(tile.splits): split, axes.batch: batch})
        left = Panel(k, self.left, axes.row, axes.depth, tile.rows, tile.depth)
        right = Panel(k, self.right, axes.column, axes.depth, tile.columns, tile.depth)
        left.move(emitter, corner[0])
        right.move(emitter, corner[1])
        sums = Accumulators(k, tile, self._chunks_per_split * tile.depth, sum_type(self.left.dtype))

        def locate(chunk: Value) -> tuple[dict[Size, Int], Int]:
            if axes.tap.extent == 1:
                return {axes.tap: 0}, chunk * tile.depth
            tap, within = unravel(chunk, (0, k.size(self._chunks_per_tap)))
            return {axes.tap: tap}, within * tile.depth

        first: Int = 0
        end = k.size(axes.tap.extent * self._chunks_per_tap)
        if tile.splits > 1:
            first = split * k.size(self._chunks_per_split)
            end = k.min(first + k.size(self._chunks_per_split), end)
        pipelined_loop(
            k, (left, right), (first, end), locate, lambda _: sums.add(left.shared, right.shared)
        )
        sums.totals.finish()
        with sums.results(emitter, axes.row, axes.column, corner) as (at, total):
            at.store(self.target, at.given(0, total).value(self.body))
