"""Plans the convolutions that gather their input into scratch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from mortise.compiler.dtypes import F32
from mortise.compiler.ir.anchors import Conv
from mortise.compiler.schedule.constants import constant_key
from mortise.compiler.schedule.layout import Binding, Buffer
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.formula import Index, product
from mortise.providers.simd.kernels.patches import RESIDENT_FLOATS, Axis, Patches
from mortise.providers.simd.kernels.task import cost_of
from mortise.providers.simd.kernels.tile import Tile, choose_tile
from mortise.providers.simd.planning import winograd
from mortise.providers.simd.planning.channels import channels_last, reads_channels_last
from mortise.providers.simd.planning.packing import narrowed, pack_derived, pack_panels
from mortise.providers.simd.planning.plan import Plan

_DEAREST_REPEATED_PROLOGUE = 8
"""Patches overlap, so what feeds them is computed more than once. A dearer map is stored first."""


@dataclass(frozen=True)
class PatchPlanner:
    plan: Plan
    step: Step
    matrix: Step
    """The weights, as `[groups, *window, channels, filters]`."""
    axes: tuple[Axis, ...]
    channels: int
    filters: int

    @classmethod
    def of(cls, plan: Plan, step: Step, conv: Conv, matrix: Step) -> PatchPlanner | None:
        """None unless the weights are constant."""
        *_, channels, filters = matrix.output.shape
        if not (isinstance(channels, int) and isinstance(filters, int) and constant_key(matrix)):
            return None
        lengths = zip(step.output.shape[2:], step.operands[0].output.shape[2:], strict=True)
        axes = tuple(
            Axis(conv.windows[n], winograd.DIRECT, Index(4 + 2 * n, out), Index(5 + 2 * n, source))
            for n, (out, source) in enumerate(lengths)
        )
        return cls(plan, step, matrix, axes, channels, filters)

    def plan_transformed(self) -> bool:
        """Launch it with Winograd's transforms, if that pays."""
        plan = self.plan
        # Transformed weights need all of float32's bits, and 16-bit ones are to stay small.
        if not plan.choices.shortcuts or narrowed(self.matrix).output.dtype != F32:
            return False
        problem = self.channels, self.filters, plan.target.lanes
        axes = winograd.choose_transforms(self.axes, *problem)
        if axes is None:
            return False
        batch, groups = self.step.output.shape[0], self.matrix.output.shape[0]
        direct, short = (winograd.cycles(x, batch, *problem) for x in (self.axes, axes))
        plan.savings.append(groups * (direct - short))
        name = tuple(axis.transform for axis in axes)
        derive = partial(winograd.transformed_weights, axes=axes)
        self._launch(
            axes, lambda tile: pack_derived(plan, self.matrix, 1, tile.width, name, derive)
        )
        return True

    def plan_gathered(self) -> bool:
        """Launch it without transforms, if it has so few weights that a padded copy would tell."""
        size = product(self.matrix.output.shape[1:])
        if not isinstance(size, int) or size > RESIDENT_FLOATS:
            return False
        if not reads_channels_last(self.plan, self.step.operands[0]):
            return False
        self._launch(self.axes, lambda tile: pack_panels(self.plan, self.matrix, 1, tile.width))
        return True

    def _launch(self, axes: tuple[Axis, ...], pack: Callable[[Tile], Buffer]) -> None:
        plan, step, x = self.plan, self.step, self.step.operands[0]
        overlaps = any(axis.window.reach != 1 for axis in axes)
        dear = overlaps and cost_of(x.body) > _DEAREST_REPEATED_PROLOGUE
        if dear or not reads_channels_last(plan, x):
            x = plan.stored(x, channels_last(x.output.rank))
        extents = self.matrix.output.shape[0], step.output.shape[0], self.channels, self.filters
        group, batch, channel, column = (Index(n, extent) for n, extent in enumerate(extents))
        source = (batch, group * self.channels + channel, *(axis.source for axis in axes))
        at = (batch, group * self.filters + column, *(axis.output for axis in axes))
        tile = choose_tile(plan.target, self.filters, halves=True)
        weights = pack(tile)

        def describe(bind: Binding) -> Patches:
            kernel = Patches(
                *(tile, group, batch, axes, channel, column, bind(x.at(source))),
                *(bind.slot(weights), bind.slot(plan.tile_functions(tile))),
                *(bind(step.at(at)), bind.element(step.output, at), None),
            )
            if kernel.points == 1:
                return kernel
            bind.complaints.append("a convolution met a value that is not finite")
            return replace(kernel, check=len(bind.complaints) - 1)

        each = product(a.patches * a.transform.points * a.pieces for a in axes)
        plan.launch(describe, (*x.origins, *step.origins), 2 * product(extents) * each)
