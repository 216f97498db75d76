"""Matrix products, and convolutions as products whose left side is never written out."""

from dataclasses import dataclass

from mortise.compiler.dtypes import F16, F32, I32, DType
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Expr, Read
from mortise.compiler.kernel.builder import Int
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.routines.work_group import unravel
from mortise.compiler.sizes.symbolic import Index, Size, ceil_div
from mortise.providers.opencl.kernels.configs import TileConfig, panel_size
from mortise.providers.opencl.kernels.group import OpenCLKernel, WorkGroupBuilder, joined
from mortise.providers.opencl.kernels.packed_bytes import Multiplier, sum_type
from mortise.providers.opencl.kernels.panels import Operand, Panel, pipelined_step
from mortise.providers.opencl.kernels.tiles import Accumulators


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
class Product:
    """`target = body(the sum of left * right)`."""

    axes: Axes
    left: Expr
    right: Expr
    multiplier: Multiplier
    body: Expr
    target: Read
    in_halves: bool = False
    """Whether a few terms at a time are multiplied and summed in float16."""
    scales: tuple[Expr, Expr] | None = None
    """Each operand's scale, if it is floats quantised to bytes. It is constant within a chunk."""

    @property
    def operands(self) -> tuple[Operand, Operand]:
        axes = self.axes
        return Operand(self.left, axes.row, axes.depth), Operand(
            self.right, axes.column, axes.depth
        )

    @property
    def factor_type(self) -> DType:
        return F16 if self.in_halves else self.left.dtype

    @property
    def sum_type(self) -> DType:
        return F32 if self.scales else sum_type(self.left.dtype)


@dataclass(frozen=True)
class TiledGemm(OpenCLKernel):
    """The sum is cut into chunks. Splits take a stretch each, and slices take turns within it."""

    config: TileConfig
    product: Product

    @property
    def grid(self) -> tuple[Size, ...]:
        tile, axes = self.config, self.product.axes
        tiles = ceil_div(axes.row.extent, tile.rows), ceil_div(axes.column.extent, tile.columns)
        return tile.splits, axes.batch.extent, *tiles

    @property
    def _chunks_per_tap(self) -> Size:
        return ceil_div(self.product.axes.depth.extent, self.config.depth)

    @property
    def chunks(self) -> Size:
        return self.product.axes.tap.extent * self._chunks_per_tap

    @property
    def _turns(self) -> Size:
        return ceil_div(self.chunks, self.config.splits * self.config.slices)

    @property
    def group_cost(self) -> Size:
        tile = self.config
        return tile.rows * tile.columns * tile.depth * tile.slices * self._turns

    def emit(self, k: WorkGroupBuilder) -> None:
        tile, product, axes = self.config, self.product, self.product.axes
        k.keeps_loops_rolled = True
        split, batch, down, along = k.group_position(self.grid)
        corner = down * tile.rows, along * tile.columns
        emitter = Emitter(k).at({axes.split(tile.splits): split, axes.batch: batch})
        sums = Accumulators(k, tile, product.sum_type)
        totals = sums.totals(self._turns, tile.depth)

        room = k.local(product.sum_type, tile.local_bytes // 4)
        sizes = [panel_size(tile.depth, width) for width in (tile.rows, tile.columns)]
        memory = room.viewed(product.factor_type).at(sums.slice * sum(sizes))
        crew = sums.y * sums.along + sums.x, tile.group // tile.slices
        left = Panel(k, product.operands[0], (tile.depth, tile.rows), memory, crew)
        right = Panel(k, product.operands[1], (tile.depth, tile.columns), memory.at(sizes[0]), crew)
        left.move(emitter, corner[0])
        right.move(emitter, corner[1])
        turns = k.size(self._turns)
        is_uneven = self.chunks % (tile.splits * tile.slices) != 0

        def locate(turn: Int) -> tuple[Int, Int]:
            """A chunk's tap and first depth. One beyond the last begins beyond the depth."""
            chunk = (split * turns + turn) * tile.slices + sums.slice
            if axes.tap.extent == 1:
                return 0, chunk * tile.depth
            tap, within = unravel(chunk, (0, k.size(self._chunks_per_tap)))
            if not is_uneven:
                return tap, within * tile.depth
            exists = k.value(tap) < k.size(axes.tap.extent)
            return tap, where(exists, k.value(within * tile.depth), k.size(axes.depth.extent))

        def fetch(turn: Int) -> None:
            tap, first = locate(turn)
            for panel in (left, right):
                panel.fetch(
                    {axes.tap: tap}, first, k.size(axes.depth.extent) if is_uneven else None
                )

        def consume(turn: Int) -> None:
            if not product.in_halves and not product.scales:
                sums.add(left.shared, right.shared, tile.depth, product.multiplier)
                return
            narrow = Accumulators(k, tile, F16 if product.in_halves else I32)
            narrow.add(left.shared, right.shared, tile.depth, product.multiplier)
            first = k.min(locate(turn)[1], k.size(axes.depth.extent - 1))
            self._widen(narrow, sums, emitter.at({axes.depth: first}), corner)

        fetch(0)
        with totals.loop(turns) as turn:
            for panel, start in zip((left, right), (0, sizes[0]), strict=True):
                if tile.stages > 1:
                    own = memory.at((turn & 1) * (tile.slices * sum(sizes)) + start)
                    panel.shared = panel.shared._replace(memory=own)
            steps = (lambda: fetch(turn + 1)), (lambda: consume(turn))
            pipelined_step(k, (left, right), turn + 1 >= turns, *steps, alternates=tile.stages > 1)
        emitter.hoist(product.body, (axes.row, axes.column))
        place = emitter, axes.row, axes.column, corner
        results = sums.results_of_slices(*place, room) if tile.slices > 1 else sums.results(*place)
        with results as (at, total):
            at.store(product.target, at.given(0, total).value(product.body))

    def _widen(
        self, narrow: Accumulators, sums: Accumulators, at: Emitter, corner: tuple[Int, Int]
    ) -> None:
        """Add a chunk's sums to the wide ones, with its scales."""
        tile, axes = self.config, self.product.axes
        if not self.product.scales:
            for part, total in zip(narrow.sums, sums.sums, strict=True):
                total.value += part.value.cast(F32)
            return
        left = Operand(self.product.scales[0], axes.row, axes.depth)
        right = Operand(self.product.scales[1], axes.column, axes.depth)
        lanes = sums.lanes if axes.column.extent % sums.lanes == 0 else 1
        rights = []
        for vector in range(sums.vectors):
            places = (corner[1] + sums.column(vector) + n for n in range(0, sums.lanes, lanes))
            emitters = (right.emitter_at(at, x, lanes, tile.columns) for x in places)
            rights.append(joined([x.value(right.element).splat(lanes) for x in emitters]))
        for number, (parts, totals) in enumerate(zip(narrow.rows, sums.rows, strict=True)):
            row = left.emitter_at(at, corner[0] + sums.row(number), 1, tile.rows)
            for part, total, scale in zip(parts, totals, rights, strict=True):
                unit = scale * row.value(left.element)
                total.value = part.value.cast(F32).multiply_add(unit, total.value)
