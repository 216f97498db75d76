"""Winograd convolution: each gathered patch is transformed, and gives one product for each point.

    A[patch, point, depth] = transform(input)
    C[patch, point, :]     = A[patch, point, :] @ transformed weights[panel, point]
    output                 = epilogue(transform back(C))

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

from mortise.compiler.dtypes import F32, I64
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.sizes.symbolic import Size
from mortise.providers.simd.kernels.dynamic_range import DynamicRange
from mortise.providers.simd.kernels.im2col import Im2colConv, Im2colStages, PatchBlock
from mortise.providers.simd.kernels.task import TaskBuilder
from mortise.providers.simd.kernels.toom_cook import Transform


@dataclass(frozen=True)
class WinogradConv(Im2colConv):
    transformed_slot: int
    """The transformed weights, as `[group, panel, point, *pieces, channel, NR]`."""
    indirect_micro_slot: int
    saving: Size
    """The cycles that the transforms gain. At sizes where they lose, no patch uses them."""

    def stages(self, k: TaskBuilder) -> "WinogradStages":
        return WinogradStages(k, self)


class WinogradStages(Im2colStages):
    conv: WinogradConv

    def __init__(self, k: TaskBuilder, conv: WinogradConv) -> None:
        super().__init__(k, conv)
        k.needs_loop_passes = len(self.outputs) > 1  # Then a transform has loops of its own.
        self.halfway = k.scratch(F32, conv.points * k.lanes)
        self.order, self.transformed_count = k.scratch(I64, conv.longest_block), k.scratch(I64, 1)
        """The block's patches: first those that were transformed, then the rest."""

    def row_of(self, number: Value) -> Value:
        return self.order.load(number)

    def gather(self, block: PatchBlock) -> None:
        k, count = self.k, self.k.variable(0)
        with k.loop(0, block.length) as row:
            with k.when(self.prepare_patch(block, row)):
                self.order.store(count.value, row)
                count.value += 1
            with k.otherwise():
                self.order.store(block.length - 1 - (row - count.value), row)
        self.transformed_count.store(0, count.value)

    def prepare_patch(self, block: PatchBlock, row: Value) -> Value:
        """Gather it, and transform it if it may be. The result says which."""
        k, inputs = self.k, DynamicRange(self.grid)
        corner = self.gather_patch(block, row, inputs)
        may_transform = inputs.is_narrow(corner) & (k.value(k.size(self.conv.saving)) >= 0)
        with k.when(may_transform):
            self._transform(self.a.at(row * self.grid.pitch))
        return may_transform

    def _transform(self, patch: Memory) -> None:
        k, grid = self.k, self.grid
        with k.loop(0, self.conv.depth, k.lanes) as first:
            vectors = patch.at(first)
            self._separably(
                lambda steps: vectors.load(grid.point(steps) * grid.point_pitch, k.lanes),
                Transform.transform_input,
                lambda steps, value: vectors.store(grid.point(steps) * grid.point_pitch, value),
            )

    def compute(self, block: PatchBlock) -> None:
        k, count = self.k, self.transformed_count.load()
        with k.when(count > 0):
            self.multiply(block, count, self.conv.transformed_slot)
        self.finish_patches(block)

    def finish_patches(self, block: PatchBlock) -> None:
        """Store the outputs, once `c` has the products of the transformed patches."""
        k, count = self.k, self.transformed_count.load()
        with k.loop(0, count) as number:
            self._transform_back(block, number)
        with k.when(count < block.length):
            self._compute_directly(block)

    def _transform_back(self, block: PatchBlock, number: Value) -> None:
        k, conv, grid = self.k, self.conv, self.grid
        image, corner = grid.corner(block.at, block.first + self.row_of(number))
        products = self.c.at(number * self.c_pitch)

        def vector(at: Emitter, done: Int) -> None:
            def load(steps: Sequence[Int]) -> Value:
                return products.at(done).load(grid.point(steps) * self.c_width, k.lanes, at.mask)

            def store(steps: Sequence[Int], value: Value) -> None:
                with grid.output_at(at, corner, steps) as output:
                    output.given(0, value).assign(conv.target, conv.body)

            self._separably(load, Transform.transform_output, store)

        k.each_column(image, conv.column, block.panel, conv.micro.nr, vector, unroll=False)

    def _compute_directly(self, block: PatchBlock) -> None:
        """Multiply and finish the patches that were not transformed. Each output is a row of A."""
        k, conv, grid, micro = self.k, self.conv, self.grid, self.conv.micro
        depth, done = grid.taps * grid.channels, k.variable(0)
        offsets = k.scratch(I64, depth)
        with grid.each_tap() as (tap, offset), k.loop(0, grid.channels) as channel:
            offsets.store(channel + tap * grid.channels, (channel + offset) * F32.itemsize)
        windows = k.scratch(I64, conv.longest_block * math.prod(self.outputs))

        @contextmanager
        def each_output() -> Iterator[tuple[Emitter, Memory]]:
            """With the place where its window begins. `done` counts them."""
            done.value = 0
            with k.loop(self.transformed_count.load(), block.length) as number:
                row = self.row_of(number)
                image, corner = grid.corner(block.at, block.first + row)
                with k.loops(self.outputs) as steps, grid.output_at(image, corner, steps) as output:
                    yield output, self.a.at(row * grid.pitch + grid.point(steps) * grid.point_pitch)
                    done.value += 1

        with each_output() as (_, window):
            windows.store(done.value, k.address(window))
        with k.loop(0, done.value, micro.mr) as row:
            micro.call(
                k,
                k.buffer(conv.indirect_micro_slot, I64),
                k.min(micro.mr, done.value - row),
                depth,
                a_rows=windows.at(row),
                a_offsets=offsets,
                b=self.plain_weights(block.group, block.panel),
                c=self.c.at(row * self.c_width),
                c_pitch=self.c_width,
            )
        with each_output() as (output, window):
            self.finish(block, output, window, self.c.at(done.value * self.c_width))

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
