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
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from mortise.compiler.dtypes import BOOL, F32, I64
from mortise.compiler.ir.anchors import Window
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Expr
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.conversions import storage_type
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.formula import Index, Size, ceil_div, maximum, minimum, product
from mortise.providers.simd.kernels.loops import split
from mortise.providers.simd.kernels.prefetching import Streams, Wishlist
from mortise.providers.simd.kernels.task import THREADS, Task, cost_of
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
class Axis:
    window: Window
    transform: Transform
    output: Index
    source: Index

    @property
    def pieces(self) -> int:
        assert isinstance(self.window.length, int)
        return math.ceil(self.window.length / self.transform.taps)

    @property
    def _interleaved(self) -> int:
        """A dilated filter's patch takes every n-th output, so n patches interleave."""
        return self.window.dilation if self.transform.outputs > 1 else 1

    @property
    def patches(self) -> Size:
        spacing = self._interleaved
        return ceil_div(self.output.extent, self.transform.outputs * spacing) * spacing

    def first_output(self, patch: Int) -> Int:
        spacing = self._interleaved
        return patch + patch // spacing * (spacing * (self.transform.outputs - 1))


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
    target: Expr
    check: int | None = None
    """What to complain of if a result is not finite: a shortcut would have spread the cause."""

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

    def emit(self, k: Task) -> None:
        work = _Workspace(k, self)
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
            with k.once_for(rest), k.loop(0, count) as row:
                work.gather(at, first + row, work.factors.at(row * work.factor_pitch))
            work.multiply(group, panel, count, work.wish(at, first, count, panel))
            with k.loop(0, count) as row:
                work.finish(at, first + row, panel, work.products.at(row * work.product_pitch))
        if self.check is not None:
            with k.when(work.poison.value.is_nan().across("or")):
                k.complain(self.check)


class _Workspace:
    """One thread's scratch, and the stages that work on it."""

    def __init__(self, k: Task, spec: Patches) -> None:
        self.k, self.spec = k, spec
        rows, lanes = spec._longest_block, k.lanes
        # Whole vectors are stored, so the last of a ragged piece runs over.
        overrun = -spec.channel.extent % lanes
        assert isinstance(overrun, int)
        self.point_pitch = -(-(spec.depth + overrun) // lanes) * lanes
        # Rows a power of two apart would share cache sets.
        self.factor_pitch = spec.points * self.point_pitch | lanes
        self.product_width = -(-spec.tile.width // lanes) * lanes
        self.product_pitch = spec.points * self.product_width | lanes
        self.factors = k.scratch(F32, rows * self.factor_pitch)
        self.products = k.scratch(F32, rows * self.product_pitch)
        self.addresses = k.scratch(I64, rows)
        self.halfway = k.scratch(F32, spec.points * lanes)
        self.poison = k.variable(k.value(0, F32, lanes))
        self.transformed = [axis for axis in spec.axes if axis.transform.points > 1]

    def _corner(self, at: Emitter, patch: Value) -> tuple[Emitter, dict[Axis, Int]]:
        """The emitter for the patch's image, and its first output."""
        corner = {}
        rest = patch
        for axis in reversed(self.spec.axes):
            rest, number = split(rest, self.k.size(axis.patches))
            corner[axis] = axis.first_output(number)
        return at.at({self.spec.batch: rest}), corner

    def _moved(self, corner: dict[Axis, Int], steps: Sequence[Int]) -> dict[Axis, Value]:
        moves = dict(zip(self.transformed, steps, strict=True))
        return {
            axis: self.k.value(corner[axis] + moves.get(axis, 0) * axis.window.dilation)
            for axis in self.spec.axes
        }

    def _point(self, steps: Sequence[Int]) -> Int:
        point: Int = 0
        for axis, step in zip(self.transformed, steps, strict=True):
            point = point * axis.transform.points + step
        return point

    @contextmanager
    def _each_piece(self, corner: dict[Axis, Int]) -> Iterator[tuple[Int, dict[Axis, Int]]]:
        """The piece's number, and its first input."""
        k = self.k
        number: Int = 0
        sources = {}
        with k.loops([axis.pieces for axis in self.spec.axes]) as pieces:
            for axis, piece in zip(self.spec.axes, pieces, strict=True):
                number = number * axis.pieces + piece
                window, tap = axis.window, piece * axis.transform.taps
                start = corner[axis] * window.stride - k.size(window.before)
                sources[axis] = start + tap * window.dilation
            yield number, sources

    def gather(self, at: Emitter, patch: Value, factors: Memory) -> None:
        k, spec = self.k, self.spec
        channels = k.size(spec.channel.extent)
        image, corner = self._corner(at, patch)
        with self._each_piece(corner) as (piece, sources):

            def vector(at: Emitter, channel: Int) -> None:
                def load(steps: Sequence[Int]) -> Value:
                    place = {axis.source: n for axis, n in self._moved(sources, steps).items()}
                    value = k.variable(k.value(0, F32, k.lanes))
                    with k.when(_inside(k, place)):
                        value.value = at.at(place).value(spec.element)
                    return value.value

                def store(steps: Sequence[Int], value: Value) -> None:
                    row = factors.at(piece * channels + channel)
                    row.store(self._point(steps) * self.point_pitch, value)

                self._separably(load, Transform.spread, store)

            k.each_vector(image, spec.channel, 0, channels, vector, unroll=False)

    def wish(self, at: Emitter, first: Value, count: Value, panel: Int) -> Wishlist | None:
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
        wishes = Wishlist(k, spec._longest_block * each)
        with k.loop(first, first + count) as patch:
            image, corner = self._corner(at, patch)
            with k.loops([axis.transform.outputs for axis in self.transformed]) as steps:
                place = {axis.output: n for axis, n in self._moved(corner, steps).items()}
                wishes.add(image.at({**place, spec.column: panel * width}), leaving)
        with k.loop(first + count + panel, first + 2 * count, spec._panels) as patch:
            image, corner = self._corner(at, patch)
            with k.loops([axis.transform.outputs for axis in self.transformed]) as steps:
                with k.loops(strides) as back:
                    # The last inputs of each window: its neighbours have read the others.
                    moved = self._moved(corner, steps)
                    place = {
                        axis.source: moved[axis] * axis.window.stride + k.size(_last(axis)) - n
                        for axis, n in zip(spec.axes, back, strict=True)
                    }
                    wishes.add(image.at({**place, spec.channel: 0}), coming)
        return wishes

    def multiply(self, group: Int, panel: Int, count: Value, wishes: Wishlist | None) -> None:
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
                factors = self.factors.at(row * self.factor_pitch + point * self.point_pitch)
                self.addresses.store(row, k.address(factors))
            position = (point + panel * spec.points) * size
            following = weights.at(where(position + size < whole, position + size, 0))
            next_panel = NextPanel(k, tile, following, spec.depth, passes)
            with k.loop(0, count, height) as row:
                out = self.products.at(row * self.product_pitch + point * self.product_width)
                multiply(
                    *(k, functions, k.least(height, count - row), self.addresses.at(row)),
                    *(weights.at(position), spec.depth, out, self.product_pitch),
                    ahead=out if wishes else next_panel.advance(),
                    ahead_step=0 if wishes else next_panel.step,
                    wishes=wishes.take(calls.value) if wishes else None,
                )
                calls.value -= 1

    def finish(self, at: Emitter, patch: Value, panel: Int, products: Memory) -> None:
        k, spec = self.k, self.spec
        image, corner = self._corner(at, patch)

        def vector(at: Emitter, done: Int) -> None:
            def load(steps: Sequence[Int]) -> Value:
                offset = self._point(steps) * self.product_width
                return products.at(done).load(offset, k.lanes, at.mask)

            def store(steps: Sequence[Int], value: Value) -> None:
                place = {axis.output: n for axis, n in self._moved(corner, steps).items()}
                with k.when(_inside(k, {a.output: place[a.output] for a in self.transformed})):
                    if spec.check is not None:
                        self.poison.value = value.multiply_add(0, self.poison.value)
                    at.at(place).given(0, value).assign(spec.target, spec.body)

            self._separably(load, Transform.gather, store)

        k.each_column(image, spec.column, panel, spec.tile.width, vector, unroll=spec.points == 1)

    def _separably(
        self,
        load: Callable[[Sequence[Int]], Value],
        apply: Callable[[Transform, Sequence[Value]], list[Value]],
        store: Callable[[Sequence[Int], Value], None],
    ) -> None:
        """Transform along each axis in turn. The other axis is a loop, to keep the code small."""
        k, lanes = self.k, self.k.lanes
        match [axis.transform for axis in self.transformed]:
            case []:
                store((), load(()))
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


def _inside(k: Task, place: dict[Index, Value]) -> Value:
    inside = k.value(True, BOOL)
    for index, position in place.items():
        inside &= (position >= 0) & (position < k.size(index.extent))
    return inside
