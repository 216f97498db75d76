"""Convolution over patches of the input, which are gathered into scratch a block at a time.

A *patch* is the input that a small box of outputs needs. Here it is one output's window, and
`winograd.py` extends this kernel to larger ones. Padding, and any maps that feed the convolution,
are applied during the gather, so neither reaches memory.

    unit = (group, block of patches, panel)
        if the block is new to this thread: gather its patches as the rows of A
        multiply them by the panel, apply the epilogue and store
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from mortise.compiler.dtypes import F32, I32, I64
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Expr, Read
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.symbolic import (
    Index,
    Size,
    ceil_div,
    flag,
    maximum,
    minimum,
    product,
    round_up,
)
from mortise.providers.simd.kernels.dynamic_range import DynamicRange
from mortise.providers.simd.kernels.loops import split
from mortise.providers.simd.kernels.patch_grid import Corner, PatchAxis, PatchGrid
from mortise.providers.simd.kernels.prefetching import PrefetchQueue, PrefetchStream, Streams
from mortise.providers.simd.kernels.task import THREADS, TaskBuilder, blocks_for_threads, cost_of
from mortise.providers.simd.microkernels.interface import MicroKernel

_FEWEST_TILES, _MOST_TILES = 3, 8
"""In a block, if the weights stream from memory. With fewer, L3 cannot keep up."""
_UNITS_PER_THREAD = 2
"""Threads that share a block each gather it, so they get fewer units than usual."""


class PatchBlock(NamedTuple):
    """One unit of work. `at` is the emitter for its group."""

    at: Emitter
    group: Int
    panel: Int
    first: Value
    length: Value


@dataclass(frozen=True)
class Im2colConv:
    micro: MicroKernel
    micro_slot: int
    group: Index
    batch: Index
    axes: tuple[PatchAxis, ...]
    channel: Index
    column: Index
    element: Expr
    """The input at `(batch, group, channel, *sources)`."""
    weights_slot: int
    """As `[group, panel, *window, channel, NR]`."""
    body: Expr
    target: Read
    bundle: int
    """How many narrow groups were joined into one, with zeros between them, to fill a vector."""

    @property
    def points(self) -> int:
        """How many products there are for each patch."""
        return math.prod(axis.transform.points for axis in self.axes)

    @property
    def depth(self) -> int:
        return math.prod(axis.pieces for axis in self.axes) * estimate(self.channel.extent)

    @property
    def panels(self) -> int:
        return math.ceil(estimate(self.column.extent) / self.micro.nr)

    @property
    def group_weights(self) -> int:
        return self.points * self.depth * self.panels * self.micro.nr

    def fit_in_cache(self, groups: int = 1) -> bool:
        """Whether the weights of so many groups stay in L2 from block to block."""
        return groups * self.group_weights * F32.itemsize <= self.micro.caches.resident_weights

    @property
    def longest_block(self) -> int:
        mr = self.micro.mr
        if self.fit_in_cache():
            return mr * (1 if self.points > 1 else 2)
        tile_bytes = self.points * self.depth * mr * F32.itemsize
        tiles = self.micro.caches.resident_activations // tile_bytes
        return mr * min(max(tiles, _FEWEST_TILES), _MOST_TILES)

    @cached_property
    def patches(self) -> Size:
        return self.batch.extent * product(axis.patches for axis in self.axes)

    @cached_property
    def _blocks(self) -> Size:
        wanted = blocks_for_threads(self.panels * self.group.extent, _UNITS_PER_THREAD)
        tiles = ceil_div(self.patches, self.micro.mr)
        blocks = maximum(ceil_div(self.patches, self.longest_block), minimum(wanted, tiles))
        # With a tile for each of many threads, each gets whole blocks, and as many as the others.
        are_many = flag(minimum(THREADS - 2, tiles // THREADS))
        return round_up(blocks, 1 + are_many * (THREADS - 1))

    @property
    def units(self) -> Size:
        return self.group.extent * self._blocks * self.panels

    @property
    def unit_cost(self) -> Size:
        rows = maximum(ceil_div(self.patches, self._blocks), self.micro.mr)
        return rows * self.points * self.micro.vectors * (self.depth + cost_of(self.body))

    def stages(self, k: TaskBuilder) -> "Im2colStages":
        return Im2colStages(k, self)

    def emit(self, k: TaskBuilder) -> None:
        stages, patches, blocks = self.stages(k), k.size(self.patches), k.size(self._blocks)
        with k.loop(k.first, k.last) as unit:
            rest, panel = split(unit, self.panels)
            number: Int
            group: Int
            if self.fit_in_cache(groups := estimate(self.group.extent)):
                number, group = split(rest, groups)
            else:
                group, number = split(rest, blocks)
            first = k.value(number * patches // blocks)
            length = (number + 1) * patches // blocks - first
            block = PatchBlock(Emitter(k).at({self.group: group}), group, panel, first, length)
            stages.prepare(block, rest)
            stages.compute(block)


def sum_pitches(micro: MicroKernel, points: int) -> tuple[int, int]:
    """The elements from one point's sums to the next, and from patch to patch."""
    lanes = micro.target.lanes
    width = -(-micro.nr // lanes) * lanes
    return width, points * width | lanes


class Im2colStages:
    """One thread's scratch, and the stages that work on it."""

    def __init__(self, k: TaskBuilder, conv: Im2colConv) -> None:
        self.k, self.conv, rows = k, conv, conv.longest_block
        self.grid = PatchGrid(k, conv.batch, conv.axes, estimate(conv.channel.extent))
        self.outputs = [axis.transform.outputs for axis in self.grid.transformed]
        self.c_width, self.c_pitch = sum_pitches(conv.micro, conv.points)
        self.a, self.c = k.scratch(F32, rows * self.grid.pitch), k.scratch(F32, rows * self.c_pitch)
        self.a_rows = k.scratch(I64, rows)

    def row_of(self, number: Value) -> Value:
        """Which patch of the block is multiplied as the n-th."""
        return number

    def prepare(self, block: PatchBlock, key: Int) -> None:
        """Have the block's patches in `a`. The key is the same for all its panels."""
        with self.k.once_for(key):
            self.gather(block)

    def gather(self, block: PatchBlock) -> None:
        with self.k.loop(0, block.length) as row:
            self.gather_patch(block, row, None)

    def gather_patch(self, block: PatchBlock, row: Value, inputs: DynamicRange | None) -> Corner:
        k, conv, grid = self.k, self.conv, self.grid
        image, corner = grid.corner(block.at, block.first + row)
        points = [axis.transform.points for axis in grid.transformed]
        patch = self.a.at(row * grid.pitch)
        with grid.each_piece(corner) as (piece, sources, _), k.loops(points) as steps:
            place = patch.at(grid.point(steps) * grid.point_pitch + piece * grid.channels)
            magnitudes = k.variable(k.value(0, I32, k.lanes))

            def copy(at: Emitter, channel: Int) -> None:
                value = at.value(conv.element).splat(k.lanes)
                value = value if at.mask is None else where(at.mask, value, 0)
                place.store(channel, value)
                magnitudes.value = magnitudes.value.maximum(abs(value).bitcast(I32))

            with grid.input_at(image, sources, steps) as pixel:
                k.each_vector(pixel, conv.channel, 0, grid.channels, copy)
            with k.otherwise(), k.loop(0, grid.channels, k.lanes) as channel:
                place.store(channel, k.value(0, F32, k.lanes))
            if inputs:
                inputs.note(piece, grid.point(steps), magnitudes.value)
        return corner

    def compute(self, block: PatchBlock) -> None:
        self.multiply(block, block.length, self.conv.weights_slot)
        with self.k.loop(0, block.length) as row:
            image, corner = self.grid.corner(block.at, block.first + row)
            with self.grid.output_at(image, corner, ()) as output:
                window, sums = self.a.at(row * self.grid.pitch), self.c.at(row * self.c_pitch)
                self.finish(block, output, window, sums)

    def multiply(self, block: PatchBlock, count: Value, weights_slot: int) -> None:
        """For each point, multiply the first `count` patches by its panel."""
        k, conv, micro, grid = self.k, self.conv, self.conv.micro, self.grid
        size, whole = conv.depth * micro.nr, conv.group_weights
        weights = k.buffer(weights_slot, F32).at(block.group * whole)
        # Weights that stream need all the bandwidth, and the rest is little beside them.
        queue = self._queue(block) if conv.fit_in_cache() else None
        # The tiles are evenly high, because one with a single row would wait for its weights.
        tiles = (count + (micro.mr - 1)) // micro.mr
        height, calls = (count + tiles - 1) // tiles, k.variable(tiles * conv.points)
        with k.loop(0, conv.points) as point:
            with k.loop(0, count) as row:
                start = self.row_of(row) * grid.pitch + point * grid.point_pitch
                self.a_rows.store(row, k.address(self.a.at(start)))
            position = (point + block.panel * conv.points) * size
            following = weights.at(where(position + size < whole, position + size, 0))
            next_b = PrefetchStream(k, micro, following, size * F32.itemsize, conv.depth, tiles)
            with k.loop(0, count, height) as row:
                micro.call(
                    k,
                    k.buffer(conv.micro_slot, I64),
                    k.min(height, count - row),
                    conv.depth,
                    a_rows=self.a_rows.at(row),
                    b=weights.at(position),
                    c=self.c.at(row * self.c_pitch + point * self.c_width),
                    c_pitch=self.c_pitch,
                    stream=None if queue else next_b.take(),
                    queue=queue.take(calls.value) if queue else None,
                )
                calls.value -= 1

    def _queue(self, block: PatchBlock) -> PrefetchQueue:
        """What this unit's epilogue touches, and its share of the next block's input."""
        k, conv, grid, nr = self.k, self.conv, self.grid, self.conv.micro.nr
        outputs, sources = zip(*((axis.output, axis.source) for axis in conv.axes), strict=True)
        leaving = Streams([conv.body, conv.target], outputs, conv.column, nr)
        coming = Streams([conv.element], sources, conv.channel, grid.channels)
        strides = [min(axis.window.stride, axis.pieces) for axis in conv.axes]
        each = math.prod(self.outputs) * (leaving.total + coming.total * math.prod(strides))
        queue, end = PrefetchQueue(k, conv.longest_block * each), block.first + block.length
        with k.loop(block.first, end) as patch:
            image, corner = grid.corner(block.at, patch)
            with k.loops(self.outputs) as steps:
                place = {axis.output: n for axis, n in grid.moved(corner, steps).items()}
                queue.add(image.at({**place, conv.column: block.panel * nr}), leaving)
        with k.loop(end + block.panel, end + block.length, conv.panels) as patch:
            image, corner = grid.corner(block.at, patch)
            with k.loops(self.outputs) as steps, k.loops(strides) as back:
                # Only the last inputs of each window are new. Its neighbours have read the others.
                moved, place = grid.moved(corner, steps), {}
                for axis, n in zip(conv.axes, back, strict=True):
                    last = k.size(axis.window.reach - 1 - axis.window.before)
                    place[axis.source] = moved[axis] * axis.window.stride + last - n
                queue.add(image.at({**place, conv.channel: 0}), coming)
        return queue

    def plain_weights(self, group: Int, panel: Int) -> Memory:
        size = self.grid.taps * self.grid.channels * self.conv.micro.nr
        weights = self.k.buffer(self.conv.weights_slot, F32)
        return weights.at((group * self.conv.panels + panel) * size)

    def finish(self, block: PatchBlock, output: Emitter, window: Memory, sums: Memory) -> None:
        """Store one output's columns, from sums that were computed without transforms."""
        k, conv = self.k, self.conv

        def store(at: Emitter, done: Int) -> None:
            value = sums.load(done, k.lanes, at.mask)
            if conv.bundle > 1:
                value = self._unbundled(value, block.group, window, at.mask)
            at.given(0, value).assign(conv.target, conv.body)

        unroll = conv.points == 1
        k.each_column(output, conv.column, block.panel, conv.micro.nr, store, unroll=unroll)

    def _unbundled(self, sums: Value, group: Int, window: Memory, mask: Value | None) -> Value:
        """The zeros in a bundle turn one group's infinity into NaN in all the others. Sums that
        hold a NaN are therefore computed again, with each lane reading only its own group."""
        k, conv, grid = self.k, self.conv, self.grid
        result = k.variable(sums)
        with k.when(sums.is_nan().reduce_lanes("or")):
            result.value = 0
            weights = self.plain_weights(group, 0)
            owners = k.lane_numbers(k.lanes) // (estimate(conv.column.extent) // conv.bundle)
            with grid.each_tap() as (tap, offset), k.loop(0, grid.channels) as channel:
                right = weights.load((channel + tap * grid.channels) * conv.micro.nr, k.lanes, mask)
                more = right.multiply_add(window.load(channel + offset), result.value)
                owner = (channel // (grid.channels // conv.bundle)).cast(I32)
                result.value = where(owners.equals(owner), more, result.value)
        return result.value
