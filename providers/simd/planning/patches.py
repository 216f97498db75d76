"""Plans the convolutions that gather their input into scratch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from mortise.compiler.dtypes import F32
from mortise.compiler.ir.anchors import Conv
from mortise.compiler.ir.interpreter import static_shape
from mortise.compiler.ir.scalar import Expr, in_bounds, when
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.schedule.constants import constant_key
from mortise.compiler.schedule.layout import Binding, Buffer
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.formula import Index, Size, product
from mortise.compiler.sizes.indexing import Shape
from mortise.providers.simd.kernels.patches import RESIDENT_FLOATS, Axis, Patches
from mortise.providers.simd.kernels.task import cost_of
from mortise.providers.simd.kernels.tile import choose_tile
from mortise.providers.simd.planning import winograd
from mortise.providers.simd.planning.channels import (
    FEW_CHANNELS,
    channels_last,
    is_depthwise,
    reads_channels_last,
)
from mortise.providers.simd.planning.halves import before_widening
from mortise.providers.simd.planning.packing import pack_derived, pack_panels
from mortise.providers.simd.planning.plan import Plan

_DEAREST_REPEATED_PROLOGUE = 8
"""Patches overlap, so what feeds them is computed more than once. A dearer map is stored first."""
_ALLOWANCE = 96 << 20
_ALLOWANCE_PER_BYTE = 0.25
"""Transformed weights are larger, and the originals stay. So much memory may go to them, in bytes
and as a share of the convolutions' own weights."""


def filter_matrix(step: Step, conv: Conv) -> Step:
    """The weights, as `[groups, *window, channels, filters]`."""
    weights = step.operands[1]
    filters, channels, *window = weights.output.shape
    per_group = filters // conv.groups
    return weights.rearranged(
        (conv.groups, *window, channels, per_group),
        lambda at: weights.at((at[0] * per_group + at[-1], at[-2], *at[1:-2])),
    )


def patch_planners(plan: Plan, steps: Sequence[Step]) -> dict[Tensor, PatchPlanner]:
    """For each convolution that can go by patches. Transforms go where they save most per byte."""
    found = {x.step.output: x for x in (PatchPlanner.of(plan, step) for step in steps) if x}
    own = sum(estimate(x.matrix.output.size) for x in found.values()) * F32.itemsize
    allowance = _ALLOWANCE + _ALLOWANCE_PER_BYTE * own
    hopeful = [x for x in found.values() if x.transformed]
    for planner in sorted(hopeful, key=lambda x: -estimate(x.saving) / x.transformed_bytes):
        if planner.transformed_bytes > allowance:
            found[planner.step.output] = replace(planner, transformed=None)
        else:
            allowance -= planner.transformed_bytes
    return found


@dataclass(frozen=True)
class PatchPlanner:
    plan: Plan
    step: Step
    matrix: Step
    axes: tuple[Axis, ...]
    transformed: tuple[Axis, ...] | None
    """The axes with Winograd's transforms, if those pay."""
    is_bundled: bool
    """Whether narrow groups were joined, with zeros between them, to fill a vector."""

    @classmethod
    def of(cls, plan: Plan, step: Step) -> PatchPlanner | None:
        conv = step.anchor
        if (
            type(conv) is not Conv
            or is_depthwise(step, conv)
            or step.operands[0].output.dtype != F32
        ):
            return None
        x, matrix = step.operands[0].output, filter_matrix(step, conv)
        if estimate(x.shape[1]) <= FEW_CHANNELS or not constant_key(matrix):
            return None
        lengths = zip(step.output.shape[2:], x.shape[2:], strict=True)
        axes = tuple(
            Axis(conv.windows[n], winograd.DIRECT, Index(4 + 2 * n, out), Index(5 + 2 * n, source))
            for n, (out, source) in enumerate(lengths)
        )
        # Transformed weights need all of float32's bits, and 16-bit ones are to stay small.
        if not plan.choices.shortcuts or before_widening(matrix).output.dtype != F32:
            return cls(plan, step, matrix, axes, None, False)
        bundled = _bundled(matrix, plan.target.lanes)
        channels, filters = static_shape(bundled.output.shape[-2:])
        transformed = winograd.choose_transforms(axes, channels, filters, plan.target.lanes)
        return cls(plan, step, bundled, axes, transformed, bundled is not matrix)

    @property
    def _extents(self) -> tuple[int, int, int]:
        """Groups, and the channels and filters of each."""
        groups, *_, channels, filters = static_shape(self.matrix.output.shape)
        return groups, channels, filters

    @property
    def saving(self) -> Size:
        groups, *problem = *self._extents, self.plan.target.lanes
        direct, short = (
            winograd.cycles(axes, self.step.output.shape[0], *problem)
            for axes in (self.axes, self.transformed or self.axes)
        )
        return groups * (direct - short)

    @property
    def transformed_bytes(self) -> int:
        each = math.prod(axis.transform.points * axis.pieces for axis in self.transformed or ())
        return each * math.prod(self._extents) * F32.itemsize

    def plan_shortcut(self) -> bool:
        """Launch it with transforms or bundled groups, if it has either."""
        if self.transformed:
            name = tuple(axis.transform for axis in self.transformed)
            derive = partial(winograd.transformed_weights, axes=self.transformed)
            pack = partial(pack_derived, name=name, derive=derive)
            self._launch(self.transformed, pack, is_shortcut=True)
        elif self.is_bundled:
            self._launch(self.axes, pack_panels, is_shortcut=True)
        else:
            return False
        self.plan.savings.append(self.saving)
        return True

    def plan_gathered(self) -> bool:
        """Launch it plainly, if it has so few weights that a padded copy would tell."""
        few = estimate(product(self.matrix.output.shape[1:])) <= RESIDENT_FLOATS
        if few and reads_channels_last(self.plan, self.step.operands[0]):
            self._launch(self.axes, pack_panels, is_shortcut=False)
            return True
        return False

    def _launch(
        self,
        axes: tuple[Axis, ...],
        pack: Callable[[Plan, Step, int, int], Buffer],
        *,
        is_shortcut: bool,
    ) -> None:
        plan, step, x = self.plan, self.step, self.step.operands[0]
        overlaps = any(axis.window.reach != 1 for axis in axes)
        dear = overlaps and cost_of(x.body) > _DEAREST_REPEATED_PROLOGUE
        if dear or not reads_channels_last(plan, x):
            x = plan.stored(x, channels_last(x.output.rank))
        groups, channels, filters = self._extents
        extents = groups, step.output.shape[0], channels, filters
        group, batch, channel, column = (Index(n, extent) for n, extent in enumerate(extents))
        source = (batch, group * channels + channel, *(axis.source for axis in axes))
        at = (batch, group * filters + column, *(axis.output for axis in axes))
        tile = choose_tile(plan.target, filters, halves=True)
        weights = pack(plan, self.matrix, 1, tile.width)

        def describe(bind: Binding) -> Patches:
            element = bind(x.at(source))
            slots = bind.slot(weights), bind.slot(plan.tile_functions(tile))
            result = bind(step.at(at)), bind.element(step.output, at)
            kernel = Patches(tile, group, batch, axes, channel, column, element, *slots, *result)
            if not is_shortcut:
                return kernel
            bind.complaints.append("a convolution met a value that is not finite")
            return replace(kernel, check=len(bind.complaints) - 1)

        each = product(a.patches * a.transform.points * a.pieces for a in axes)
        plan.launch(describe, (*x.origins, *step.origins), 2 * product(extents) * each)


def _bundled(matrix: Step, lanes: int) -> Step:
    groups, *window, channels, filters = static_shape(matrix.output.shape)
    count = max(n for n in range(1, max(lanes // filters, 1) + 1) if groups % n == 0)

    def element(at: Shape) -> Expr:
        member = at[-1] // filters
        channel = at[-2] - member * channels
        weight = matrix.at((at[0] * count + member, *at[1:-2], channel, at[-1] % filters))
        return when(in_bounds([channel], [channels]), weight, 0)

    shape = groups // count, *window, count * channels, count * filters
    return matrix if count == 1 else matrix.rearranged(shape, element)
