"""Convolution over patches that are gathered into scratch, with Winograd's transforms or without.

A *patch* is the input that a small box of outputs needs. Padding, and whatever maps feed the
convolution, are applied as it is gathered, so neither reaches memory.

    unit = (group, block of patches, panel)
        if the block is new to this thread:
            factors[patch, point, depth] = transform(input)
        for each point:
            products[patch, point, :] = factors[patch, point, :] @ weights[panel, point]
        output = epilogue(transform back(products))

An axis without a transform has one output and one point to a patch, and its taps join the
channels in `depth`. So do the pieces of a filter that is too long for one transform.

A patch whose inputs are not finite, or span too wide a range, is left as it was gathered, and is
multiplied by the original weights. That is decided for each patch, so that how threads share
the blocks changes no bit.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from mortise.compiler.dtypes import F32, I32, I64
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Expr, Read
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.conversions import storage_type
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.symbolic import Index, Size, ceil_div, maximum, minimum, product
from mortise.providers.simd.kernels.dynamic_range import DynamicRange
from mortise.providers.simd.kernels.loops import split
from mortise.providers.simd.kernels.patch_grid import Axis, Corner, PatchGrid
from mortise.providers.simd.kernels.prefetching import PrefetchQueue, Streams
from mortise.providers.simd.kernels.task import THREADS, TaskBuilder, cost_of
from mortise.providers.simd.kernels.tile import NextPanel, Tile, multiply
from mortise.providers.simd.kernels.toom_cook import Transform

RESIDENT_FLOATS = 96 * 1024
"""Weights up to this size stay in L2 from block to block."""
_FACTOR_FLOATS = 128 * 1024
"""A block's factors have to stay in L2 while larger weights stream past them."""
_FEWEST_PASSES = 3
"""Tiles for each fetch of weights that stream: with fewer, L3 cannot keep up."""
_MOST_PASSES = 8
_UNITS_PER_THREAD = 2


@dataclass(frozen=True)
class Patches:
    tile: Tile
    group: Index
    batch: Index
    axes: tuple[Axis, ...]
    channel: Index
    column: Index
    element: Expr
    """The input at `(batch, group, channel, *sources)`."""
    weights_slot: int
    """As `[group, panel, point, *pieces, channel, tile.width]`."""
    functions_slot: int
    body: Expr
    target: Read
    direct_slot: int
    """The weights without transforms, as `[group, panel, *window, channel, tile.width]`."""
    direct_functions_slot: int
    """Those of the indirect tile, if there are transforms."""
    saving: Size
    """The cycles that the transforms gain. At sizes where they lose, no patch uses them."""
    bundle: int
    """How many groups were joined into one, with zeros between them, to fill a vector."""

    @property
    def points(self) -> int:
        return math.prod(axis.transform.points for axis in self.axes)

    @property
    def depth(self) -> int:
        assert isinstance(self.channel.extent, int)
        return math.prod(axis.pieces for axis in self.axes) * self.channel.extent

    @property
    def patches(self) -> Size:
        return self.batch.extent * product(axis.patches for axis in self.axes)

    @property
    def _panels(self) -> int:
        assert isinstance(self.column.extent, int)
        return math.ceil(self.column.extent / self.tile.width)

    @property
    def _weights(self) -> int:
        return self.points * self.depth * self._panels * self.tile.width

    @property
    def _resident(self) -> bool:
        return self._weights <= RESIDENT_FLOATS

    @property
    def _longest_block(self) -> int:
        if self._resident:
            return self.tile.rows * (1 if self.points > 1 else 2)
        passes = _FACTOR_FLOATS // (self.points * self.depth * self.tile.rows)
        return self.tile.rows * min(max(passes, _FEWEST_PASSES), _MOST_PASSES)

    @cached_property
    def _blocks(self) -> Size:
        others = self._panels * self.group.extent
        wanted = ceil_div(minimum(THREADS - 1, 1) * THREADS * _UNITS_PER_THREAD, others)
        shared = minimum(wanted, ceil_div(self.patches, self.tile.rows))
        return maximum(ceil_div(self.patches, self._longest_block), shared)

    @property
    def units(self) -> Size:
        return self.group.extent * self._blocks * self._panels

    @property
    def unit_cost(self) -> Size:
        rows = maximum(ceil_div(self.patches, self._blocks), self.tile.rows)
        return rows * self.points * self.tile.vectors * (self.depth + cost_of(self.body))

    def emit(self, k: TaskBuilder) -> None:
        work = _PatchScratch(k, self)
        patches, blocks = k.size(self.patches), k.size(self._blocks)
        with k.loop(k.first, k.last) as unit:
            rest, panel = split(unit, self._panels)
            block: Int
            group: Int
            if estimate(self.group.extent) * self._weights <= RESIDENT_FLOATS:
                block, group = split(rest, k.size(self.group.extent))
            else:
                group, block = split(rest, blocks)
            at = Emitter(k).at({self.group: group})
            first = k.value(block * patches // blocks)
            count = (block + 1) * patches // blocks - first
            with k.once_for(rest):
                work.gather_block(at, first, count)
            regular = work.regular.load() if self.points > 1 else count
            with k.when(regular > 0):
                work.multiply(group, panel, regular, work.wish(at, first, count, panel))
            with k.loop(0, regular) as number:
                work.finish(at, group, panel, first, number)
            if self.points > 1:
                with k.when(regular < count):
                    work.compute_directly(at, group, panel, first, count)


class _PatchScratch:
    """One thread's scratch, and the stages that work on it."""

    def __init__(self, k: TaskBuilder, spec: Patches) -> None:
        self.k, self.spec = k, spec
        rows, lanes = spec._longest_block, k.lanes
        assert isinstance(spec.channel.extent, int)
        self.grid = grid = PatchGrid(k, spec.batch, spec.axes, spec.channel.extent)
        self.outputs = [axis.transform.outputs for axis in grid.transformed]
        self.product_width = -(-spec.tile.width // lanes) * lanes
        self.product_pitch = spec.points * self.product_width | lanes
        self.factors = k.scratch(F32, rows * grid.pitch)
        self.products = k.scratch(F32, rows * self.product_pitch)
        self.addresses = k.scratch(I64, rows)
        self.halfway = k.scratch(F32, spec.points * lanes)
        self.order = k.scratch(I64, rows)
        """The rows of `factors`: first the `regular` ones, which are transformed, then the rest."""
        self.regular = k.scratch(I64, 1)

    def gather_block(self, at: Emitter, first: Value, count: Value) -> None:
        k, grid = self.k, self.grid
        regular = k.variable(0)
        with k.loop(0, count) as row:
            image, corner = grid.corner(at, first + row)
            factors = self.factors.at(row * grid.pitch)
            inputs = DynamicRange(grid) if grid.transformed else None
            self._gather(image, corner, factors, inputs)
            if inputs:
                with k.when(inputs.is_narrow(corner) & (k.value(k.size(self.spec.saving)) >= 0)):
                    self._transform(factors)
                    self.order.store(regular.value, row)
                    regular.value += 1
                with k.otherwise():
                    self.order.store(count - 1 - (row - regular.value), row)
        self.regular.store(0, regular.value)

    def _gather(
        self, image: Emitter, corner: Corner, factors: Memory, inputs: DynamicRange | None
    ) -> None:
        k, spec, grid = self.k, self.spec, self.grid
        points = [axis.transform.points for axis in grid.transformed]
        with grid.each_piece(corner) as (piece, sources, _), k.loops(points) as steps:
            place = factors.at(grid.point(steps) * grid.point_pitch + piece * grid.channels)
            magnitudes = k.variable(k.value(0, I32, k.lanes))

            def copy(at: Emitter, channel: Int) -> None:
                value = at.value(spec.element).splat(k.lanes)
                value = value if at.mask is None else where(at.mask, value, 0)
                place.store(channel, value)
                magnitudes.value = magnitudes.value.maximum(abs(value).bitcast(I32))

            with grid.input_at(image, sources, steps) as pixel:
                k.each_vector(pixel, spec.channel, 0, grid.channels, copy)
            with k.otherwise(), k.loop(0, grid.channels, k.lanes) as channel:
                place.store(channel, k.value(0, F32, k.lanes))
            if inputs:
                inputs.note(piece, grid.point(steps), magnitudes.value)

    def _transform(self, factors: Memory) -> None:
        k, grid = self.k, self.grid
        with k.loop(0, self.spec.depth, k.lanes) as first:
            vectors = factors.at(first)
            self._separably(
                lambda steps: vectors.load(grid.point(steps) * grid.point_pitch, k.lanes),
                Transform.transform_input,
                lambda steps, value: vectors.store(grid.point(steps) * grid.point_pitch, value),
            )

    def _row(self, number: Value) -> Value:
        return self.order.load(number) if self.grid.transformed else number

    def wish(self, at: Emitter, first: Value, count: Value, panel: Int) -> PrefetchQueue | None:
        """What this unit's epilogue touches, and its share of the next block's input."""
        k, spec, width = self.k, self.spec, self.spec.tile.width
        if not spec._resident:
            return None  # The weights need the bandwidth, and the rest is little beside them.
        assert isinstance(spec.channel.extent, int)
        outputs, sources = zip(*((axis.output, axis.source) for axis in spec.axes), strict=True)
        leaving = Streams([spec.body, spec.target], outputs, spec.column, width)
        coming = Streams([spec.element], sources, spec.channel, spec.channel.extent)
        box = [axis.transform.outputs for axis in spec.axes]
        strides = [min(axis.window.stride, axis.pieces) for axis in spec.axes]
        each = math.prod(box) * (leaving.total + coming.total * math.prod(strides))
        wishes = PrefetchQueue(k, spec._longest_block * each)
        with k.loop(first, first + count) as patch:
            image, corner = self.grid.corner(at, patch)
            with k.loops(self.outputs) as steps:
                place = {axis.output: n for axis, n in self.grid.moved(corner, steps).items()}
                wishes.add(image.at({**place, spec.column: panel * width}), leaving)
        with k.loop(first + count + panel, first + 2 * count, spec._panels) as patch:
            image, corner = self.grid.corner(at, patch)
            with k.loops(self.outputs) as steps:
                with k.loops(strides) as back:
                    # The last inputs of each window: its neighbours have read the others.
                    moved = self.grid.moved(corner, steps)
                    place = {
                        axis.source: moved[axis] * axis.window.stride + k.size(_last(axis)) - n
                        for axis, n in zip(spec.axes, back, strict=True)
                    }
                    wishes.add(image.at({**place, spec.channel: 0}), coming)
        return wishes

    def multiply(self, group: Int, panel: Int, count: Value, wishes: PrefetchQueue | None) -> None:
        k, spec, tile = self.k, self.spec, self.spec.tile
        size = spec.depth * tile.width
        whole = spec._panels * spec.points * size
        weights = k.buffer(spec.weights_slot, storage_type(tile.weights)).at(group * whole)
        functions = k.buffer(spec.functions_slot, I64)
        # Tiles of even height: one of a single row would wait for its weights.
        passes = (count + (tile.rows - 1)) // tile.rows
        height = (count + passes - 1) // passes
        calls = k.variable(passes * spec.points)
        with k.loop(0, spec.points) as point:
            with k.loop(0, count) as row:
                factors = self.factors.at(
                    self._row(row) * self.grid.pitch + point * self.grid.point_pitch
                )
                self.addresses.store(row, k.address(factors))
            position = (point + panel * spec.points) * size
            following = weights.at(where(position + size < whole, position + size, 0))
            next_panel = NextPanel(k, tile, following, spec.depth, passes)
            with k.loop(0, count, height) as row:
                out = self.products.at(row * self.product_pitch + point * self.product_width)
                multiply(
                    *(k, functions, k.min(height, count - row), self.addresses.at(row)),
                    *(weights.at(position), spec.depth, out, self.product_pitch),
                    ahead=out if wishes else next_panel.advance(),
                    ahead_step=0 if wishes else next_panel.step,
                    wishes=wishes.take(calls.value) if wishes else None,
                )
                calls.value -= 1

    def finish(self, at: Emitter, group: Int, panel: Int, first: Value, number: Value) -> None:
        k, spec, grid = self.k, self.spec, self.grid
        image, corner = grid.corner(at, first + self._row(number))
        products = self.products.at(number * self.product_pitch)

        def vector(at: Emitter, done: Int) -> None:
            def load(steps: Sequence[Int]) -> Value:
                offset = grid.point(steps) * self.product_width
                return products.at(done).load(offset, k.lanes, at.mask)

            def store(steps: Sequence[Int], value: Value) -> None:
                with grid.output_at(at, corner, steps) as output:
                    output.given(0, value).assign(spec.target, spec.body)

            if grid.transformed:
                self._separably(load, Transform.transform_output, store)
            else:
                window = self.factors.at(number * grid.pitch)
                store((), self._unbundled(load(()), group, window, at.mask))

        k.each_column(image, spec.column, panel, spec.tile.width, vector, unroll=spec.points == 1)

    def compute_directly(
        self, at: Emitter, group: Int, panel: Int, first: Value, count: Value
    ) -> None:
        """Multiply and finish the patches that were not transformed. Each output is a row."""
        k, spec, grid, tile = self.k, self.spec, self.grid, self.spec.tile
        depth = grid.taps * grid.channels
        offsets = k.scratch(I64, depth)
        with grid.each_tap() as (tap, offset), k.loop(0, grid.channels) as channel:
            offsets.store(channel + tap * grid.channels, channel + offset)
        windows = k.scratch(I64, spec._longest_block * math.prod(self.outputs))
        done = k.variable(0)

        @contextmanager
        def each_output() -> Iterator[tuple[Emitter, Memory]]:
            """With the place where its window begins. `done` counts them."""
            done.value = 0
            with k.loop(self.regular.load(), count) as number:
                row = self._row(number)
                image, corner = grid.corner(at, first + row)
                with k.loops(self.outputs) as steps, grid.output_at(image, corner, steps) as output:
                    start = row * grid.pitch + grid.point(steps) * grid.point_pitch
                    yield output, self.factors.at(start)
                    done.value += 1

        with each_output() as (_, window):
            windows.store(done.value, k.address(window))
        functions = k.buffer(spec.direct_functions_slot, I64)
        weights, pitch = self._direct_weights(group, panel), self.product_width
        with k.loop(0, done.value, tile.rows) as row:
            height, out = k.min(tile.rows, done.value - row), self.products.at(row * pitch)
            multiply(
                k, functions, height, windows.at(row), weights, depth, out, pitch, offsets=offsets
            )
        with each_output() as (output, window):
            sums = self.products.at(done.value * pitch)

            def store(at: Emitter, column: Int) -> None:
                value = self._unbundled(sums.load(column, k.lanes, at.mask), group, window, at.mask)
                at.given(0, value).assign(spec.target, spec.body)

            k.each_column(output, spec.column, panel, tile.width, store, unroll=False)

    def _direct_weights(self, group: Int, panel: Int) -> Memory:
        spec = self.spec
        size = self.grid.taps * self.grid.channels * spec.tile.width
        return self.k.buffer(spec.direct_slot, F32).at((group * spec._panels + panel) * size)

    def _unbundled(self, sums: Value, group: Int, window: Memory, mask: Value | None) -> Value:
        """The zeros in a bundle turn one group's infinity into NaN in all the others. Sums that
        hold a NaN are therefore computed again, with each lane reading only its own group."""
        k, spec, grid = self.k, self.spec, self.grid
        if spec.bundle == 1:
            return sums
        result = k.variable(sums)
        with k.when(sums.is_nan().reduce_lanes("or")):
            result.value = 0
            weights = self._direct_weights(group, 0)
            owners = k.lane_numbers(k.lanes) // (estimate(spec.column.extent) // spec.bundle)
            with grid.each_tap() as (tap, offset), k.loop(0, grid.channels) as channel:
                right = weights.load(
                    (channel + tap * grid.channels) * spec.tile.width, k.lanes, mask
                )
                more = right.multiply_add(window.load(channel + offset), result.value)
                owner = (channel // (grid.channels // spec.bundle)).cast(I32)
                result.value = where(owners.equals(owner), more, result.value)
        return result.value

    def _separably(
        self,
        load: Callable[[Sequence[Int]], Value],
        apply: Callable[[Transform, Sequence[Value]], list[Value]],
        store: Callable[[Sequence[Int], Value], None],
    ) -> None:
        """Transform along each axis in turn. The other axis is a loop, to keep the code small."""
        k, lanes = self.k, self.k.lanes
        match [axis.transform for axis in self.grid.transformed]:
            case [only]:
                for n, value in enumerate(apply(only, [load([n]) for n in range(only.points)])):
                    store([n], value)
            case [down, across]:
                with k.loop(0, down.points) as row:
                    line = apply(across, [load([row, n]) for n in range(across.points)])
                    for n, value in enumerate(line):
                        self.halfway.at(row * lanes).store(n * down.points * lanes, value)
                with k.loop(0, len(line)) as column:
                    kept = self.halfway.at(column * down.points * lanes)
                    line = apply(down, [kept.load(n * lanes, lanes) for n in range(down.points)])
                    for n, value in enumerate(line):
                        store([n, column], value)


def _last(axis: Axis) -> Size:
    return axis.window.reach - 1 - axis.window.before
