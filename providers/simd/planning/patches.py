"""Plans the convolutions that gather their input into scratch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from mortise.compiler.dtypes import F32
from mortise.compiler.ir.anchors import Conv
from mortise.compiler.ir.interpreter import interpret, static_shape
from mortise.compiler.ir.scalar import Expr, in_bounds, when
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.schedule.constants import constant_key
from mortise.compiler.schedule.layout import Binding
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Index, Size, product
from mortise.providers.simd.kernels.patch_grid import Axis
from mortise.providers.simd.kernels.patches import RESIDENT_FLOATS, Patches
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
from mortise.providers.simd.planning.plan import SimdPlan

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


def patch_planners(plan: SimdPlan, steps: Sequence[Step]) -> dict[Tensor, PatchPlanner]:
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
    plan: SimdPlan
    step: Step
    matrix: Step
    axes: tuple[Axis, ...]
    transformed: tuple[Axis, ...] | None
    """The axes with Winograd's transforms, if those pay."""
    bundle: int
    """How many narrow groups were joined, with zeros between them, to fill a vector."""

    @classmethod
    def of(cls, plan: SimdPlan, step: Step) -> PatchPlanner | None:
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
        if not plan.choices.fusion or before_widening(matrix).output.dtype != F32:
            return cls(plan, step, matrix, axes, None, 1)
        bundled = _bundled(matrix, plan.target.lanes)
        channels, filters = static_shape(bundled.output.shape[-2:])
        transformed = winograd.choose_transforms(axes, channels, filters, plan.target.lanes)
        if transformed and not _may_transform(plan, step, matrix):
            transformed = None
        bundle = filters // estimate(matrix.output.shape[-1])
        return cls(plan, step, bundled, axes, transformed, bundle)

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

    @property
    def saves_products(self) -> bool:
        """Whether it has transforms or bundled groups, which no other kernel offers."""
        return bool(self.transformed) or self.bundle > 1

    @property
    def saves_padding(self) -> bool:
        """Whether it has so few weights that a padded copy of the input would tell."""
        few = estimate(product(self.matrix.output.shape[1:])) <= RESIDENT_FLOATS
        return few and reads_channels_last(self.plan, self.step.operands[0])

    def launch(self) -> None:
        plan, step, x = self.plan, self.step, self.step.operands[0]
        axes = self.transformed or self.axes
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
        direct_tile = replace(tile, indirect=bool(self.transformed))
        transformed = None
        if self.transformed:  # First, because packing the plain weights releases the originals.
            name = tuple(axis.transform for axis in axes)
            derive = partial(winograd.transformed_weights, axes=axes)
            transformed = pack_derived(plan, self.matrix, 1, tile.width, name, derive)
        direct = pack_panels(plan, self.matrix, 1, tile.width)

        def describe(bind: Binding) -> Patches:
            return Patches(
                tile=tile,
                group=group,
                batch=batch,
                axes=axes,
                channel=channel,
                column=column,
                element=bind(x.at(source)),
                weights_slot=bind.slot(transformed or direct),
                functions_slot=bind.slot(plan.tile_functions(tile)),
                body=bind(step.at(at)),
                target=bind.element(step.output, at),
                direct_slot=bind.slot(direct),
                direct_functions_slot=bind.slot(plan.tile_functions(direct_tile)),
                saving=self.saving,
                bundle=self.bundle,
            )

        each = product(a.patches * a.transform.points * a.pieces for a in axes)
        plan.launch(describe, (*x.origins, *step.origins), 2 * product(extents) * each)


def _may_transform(plan: SimdPlan, step: Step, matrix: Step) -> bool:
    if not plan.choices.winograd or not plan.choices.exact_nodes.isdisjoint(step.origins):
        return False
    constant = constant_key(matrix)
    assert constant is not None
    weight, key = constant
    return weight.derived(
        ("suits transforms", key), lambda: winograd.suits_transforms(interpret([matrix.output])[0])
    )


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
