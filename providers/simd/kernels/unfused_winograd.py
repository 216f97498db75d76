"""Winograd convolution in three launches, for many threads on a few patches.

In the fused kernel, every thread would read the weights of all points for a handful of patches.
Here the threads divide the points, so each weight is read once, and the patches and their sums
pass through memory instead. Every sum has the same order as in the fused kernel.

    GatherPatches     unit = (group, patch)
    MultiplyPoints    unit = (group, point, panel, block of patches)
    FinishPatches     unit = (group, patch, panel)
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from mortise.compiler.dtypes import F32, I32, I64
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.kernel.builder import Int, Memory
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.sizes.symbolic import Size, ceil_div, maximum, minimum
from mortise.providers.simd.kernels.im2col import PatchBlock, sum_pitches
from mortise.providers.simd.kernels.patch_grid import PatchAxis, patch_pitches
from mortise.providers.simd.kernels.prefetching import PrefetchStream
from mortise.providers.simd.kernels.task import TaskBuilder, blocks_for_threads, cost_of
from mortise.providers.simd.kernels.winograd import WinogradConv, WinogradStages
from mortise.providers.simd.microkernels.interface import MicroKernel

_CYCLES_PER_VECTOR = 20
"""To transform one, with its trip to or from another core's cache."""


def exchanged_bytes(
    axes: Sequence[PatchAxis], micro: MicroKernel, channels: int, filters: int
) -> int:
    """What the launches pass on for one patch of one group: its inputs, its sums and a flag."""
    inputs = patch_pitches(axes, channels, micro.target.lanes)[1]
    sums = sum_pitches(micro, math.prod(axis.transform.points for axis in axes))[1]
    return (inputs + math.ceil(filters / micro.nr) * sums + 1) * F32.itemsize


@dataclass(frozen=True)
class _Phase:
    conv: WinogradConv
    exchange_slot: int
    """The patches as `[group, patch]`, their sums as `[group, panel, patch]`, and then for each
    patch whether it is transformed."""

    def _select(self, stages: WinogradStages, group: Int, panel: Int, first: Int) -> Memory:
        """Point the stages at the patches from `first` on, and give the flags of those."""
        k, conv, pitch = stages.k, self.conv, stages.grid.pitch
        patches, count = k.size(conv.patches), conv.group.extent * conv.patches
        exchange = k.buffer(self.exchange_slot, F32)
        sums = exchange.at(k.size(count * pitch))
        flags = sums.at(k.size(count * conv.panels * stages.c_pitch)).viewed(I32)
        stages.a = exchange.at((group * patches + first) * pitch)
        stages.c = sums.at(((group * conv.panels + panel) * patches + first) * stages.c_pitch)
        return flags.at(group * patches + first)

    def _patch(self, k: TaskBuilder, group: Int, panel: Int, patch: Int) -> PatchBlock:
        at = Emitter(k).at({self.conv.group: group})
        return PatchBlock(at, group, panel, k.value(patch), k.value(1))


class GatherPatches(_Phase):
    @property
    def units(self) -> Size:
        return self.conv.group.extent * self.conv.patches

    @property
    def unit_cost(self) -> Size:
        return self.conv.points * self.conv.depth * _CYCLES_PER_VECTOR // self.conv.micro.lanes

    def emit(self, k: TaskBuilder) -> None:
        conv, stages = self.conv, self.conv.stages(k)
        with k.each_unit([k.size(conv.group.extent), k.size(conv.patches)]) as (group, patch):
            flags = self._select(stages, group, 0, patch)
            is_transformed = stages.prepare_patch(self._patch(k, group, 0, patch), k.value(0))
            flags.store(0, is_transformed.cast(I32))


class MultiplyPoints(_Phase):
    """It multiplies the patches that were not transformed too, and their sums are never used."""

    @property
    def _products(self) -> Size:
        return self.conv.group.extent * self.conv.points * self.conv.panels

    @cached_property
    def _tiles(self) -> Size:
        return ceil_div(self.conv.patches, self.conv.micro.mr)

    @cached_property
    def _blocks(self) -> Size:
        return minimum(maximum(blocks_for_threads(self._products), 1), self._tiles)

    @property
    def units(self) -> Size:
        return self._products * self._blocks

    @property
    def unit_cost(self) -> Size:
        conv = self.conv
        return ceil_div(conv.patches, maximum(self._blocks, 1)) * conv.micro.vectors * conv.depth

    def emit(self, k: TaskBuilder) -> None:
        conv, micro, stages = self.conv, self.conv.micro, self.conv.stages(k)
        patches, tiles, blocks = map(k.size, (conv.patches, self._tiles, self._blocks))
        counts = k.size(conv.group.extent), conv.points, conv.panels, blocks
        with k.each_unit(counts) as (group, point, panel, block):
            self._select(stages, group, panel, 0)
            size, grid = conv.depth * micro.nr, stages.grid
            weights = k.buffer(conv.transformed_slot, F32).at(group * conv.group_weights)
            position = k.value(panel) * conv.points + point
            following = where(k.value(panel) + 1 < conv.panels, position + conv.points, point + 1)
            first, last = k.value(block) * tiles // blocks, k.value(block + 1) * tiles // blocks
            next_panel, nbytes = weights.at(following * size), size * F32.itemsize
            next_b = PrefetchStream(k, micro, next_panel, nbytes, conv.depth, last - first)
            with k.loop(first, last) as tile:
                top = tile * patches // tiles
                height = (tile + 1) * patches // tiles - top
                with k.loop(0, height) as row:
                    start = (top + row) * grid.pitch + point * grid.point_pitch
                    stages.a_rows.store(row, k.address(stages.a.at(start)))
                micro.call(
                    k,
                    k.buffer(conv.micro_slot, I64),
                    height,
                    conv.depth,
                    a_rows=stages.a_rows,
                    b=weights.at(position * size),
                    c=stages.c.at(top * stages.c_pitch + point * stages.c_width),
                    c_pitch=stages.c_pitch,
                    stream=next_b.take(),
                )


class FinishPatches(_Phase):
    @property
    def units(self) -> Size:
        return self.conv.group.extent * self.conv.patches * self.conv.panels

    @property
    def unit_cost(self) -> Size:
        conv = self.conv
        return conv.points * conv.micro.vectors * (_CYCLES_PER_VECTOR + cost_of(conv.body))

    def emit(self, k: TaskBuilder) -> None:
        conv, stages = self.conv, self.conv.stages(k)
        stages.order.store(0, 0)
        counts = k.size(conv.group.extent), k.size(conv.patches), conv.panels
        with k.each_unit(counts) as (group, patch, panel):
            flags = self._select(stages, group, panel, patch)
            stages.transformed_count.store(0, flags.load().cast(I64))
            stages.finish_patches(self._patch(k, group, panel, patch))
