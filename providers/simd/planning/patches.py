"""Schedules the im2col and Winograd convolutions, which gather their input into scratch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from mortise.compiler.dtypes import F32
from mortise.compiler.ir.anchors import Conv, Window
from mortise.compiler.ir.interpreter import interpret, static_shape
from mortise.compiler.ir.scalar import Expr, in_bounds, when
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.problems.convolution import ConvProblem
from mortise.compiler.schedule.constants import constant_key
from mortise.compiler.schedule.layout import ArenaBuffer, Binding
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Index, Size, flag, minimum, product
from mortise.providers.simd.kernels.im2col import Im2colConv
from mortise.providers.simd.kernels.patch_grid import PatchAxis
from mortise.providers.simd.kernels.task import SimdKernel, cost_of
from mortise.providers.simd.kernels.unfused_winograd import (
    FinishPatches,
    GatherPatches,
    MultiplyPoints,
    exchanged_bytes,
)
from mortise.providers.simd.kernels.winograd import WinogradConv
from mortise.providers.simd.microkernels.broadcast import BroadcastMicroKernel
from mortise.providers.simd.microkernels.interface import MicroKernel
from mortise.providers.simd.native.target import Target
from mortise.providers.simd.planning import winograd
from mortise.providers.simd.planning.narrow_weights import before_widening
from mortise.providers.simd.planning.packing import pack_derived, pack_panels
from mortise.providers.simd.planning.plan import SimdOptions, SimdPlan

LONGEST_DEPTHWISE_WINDOW = 64

_FEWEST_FUSED_TILES = 2
"""Of patches, for each thread. With fewer, the fused Winograd kernel would wait for its weights."""
_DEAREST_REPEATED_PROLOGUE = 8
"""Patches overlap, so what feeds them is computed more than once. A dearer map is stored first."""
_BFLOAT16_GAIN = 2.6
"""What Winograd's algorithm has to promise to be kept. bfloat16 halves the instructions and the
weights' bytes, and the cost model is kinder to the transforms than real caches are."""
_ALLOWANCE = 96 << 20
_ALLOWANCE_PER_BYTE = 0.25
"""Transformed weights are larger, and the originals stay. So much memory may go to them, in bytes
and as a share of the convolutions' own weights."""


def patch_schedules(
    plan: SimdPlan, convolutions: Sequence[ConvProblem], exact_nodes: frozenset[str]
) -> dict[Tensor, PatchSchedule]:
    """For each convolution that can go by patches. Transforms go where they save most per byte."""
    schedules = (PatchSchedule.of(plan, conv, exact_nodes) for conv in convolutions)
    found = {x.conv.step.output: x for x in schedules if x}
    own = sum(estimate(x.matrix.output.size) for x in found.values()) * F32.itemsize
    allowance = _ALLOWANCE + _ALLOWANCE_PER_BYTE * own
    candidates = [x for x in found.values() if x.transformed]
    for schedule in sorted(candidates, key=lambda x: -estimate(x.saving) / x.transformed_bytes):
        if schedule.transformed_bytes > allowance:
            found[schedule.conv.step.output] = replace(schedule, transformed=None)
        else:
            allowance -= schedule.transformed_bytes
    return found


@dataclass(frozen=True)
class PatchSchedule:
    plan: SimdPlan
    conv: ConvProblem
    matrix: Step
    """The weights, with narrow groups bundled."""
    axes: tuple[PatchAxis, ...]
    transformed: tuple[PatchAxis, ...] | None = None
    """The axes with Winograd's transforms, if those pay."""

    @classmethod
    def of(
        cls, plan: SimdPlan, conv: ConvProblem, exact_nodes: frozenset[str]
    ) -> PatchSchedule | None:
        (matrix,), lanes = conv.rights, plan.target.lanes
        is_depthwise = conv.is_depthwise(LONGEST_DEPTHWISE_WINDOW)
        if conv.dtype != F32 or conv.has_few_channels or is_depthwise:
            return None
        if not (constant := constant_key(matrix)):
            return None
        axes = _direct_axes(conv.windows, conv.step.output.shape, conv.left.output.shape)
        # Transformed weights need all of float32's bits, and 16-bit ones are to stay small.
        if not plan.options.optimise or before_widening(matrix).output.dtype != F32:
            return cls(plan, conv, matrix, axes)
        bundled = _bundled(matrix, lanes)
        channels, filters = static_shape(bundled.output.shape[-2:])
        is_allowed = plan.options.winograd and exact_nodes.isdisjoint(conv.origins)
        transformed = (
            winograd.choose_transforms(axes, channels, filters, lanes) if is_allowed else None
        )
        is_safe = transformed and constant[0].derived(
            ("suits transforms", constant[1]),
            lambda: winograd.suits_transforms(interpret([matrix.output])[0]),
        )
        return cls(plan, conv, bundled, axes, transformed if is_safe else None)

    @property
    def _extents(self) -> tuple[int, int, int]:
        """Groups, and the channels and filters of each."""
        groups, *_, channels, filters = static_shape(self.matrix.output.shape)
        return groups, channels, filters

    @property
    def saving(self) -> Size:
        groups, *problem = *self._extents, self.plan.target.lanes
        images = self.conv.row_shape[0]
        direct = winograd.cycles(self.axes, images, *problem)
        transformed = winograd.cycles(self.transformed or self.axes, images, *problem)
        return groups * (direct - transformed)

    @property
    def transformed_bytes(self) -> int:
        each = math.prod(axis.transform.points * axis.pieces for axis in self.transformed or ())
        return each * math.prod(self._extents) * F32.itemsize

    @property
    def saves_products(self) -> bool:
        """Whether it has transforms or bundled groups, which no other kernel offers."""
        return bool(self.transformed) or self._extents[0] < self.conv.groups

    @property
    def saves_copy(self) -> bool:
        """Whether it has so few weights that a padded copy of the input would be noticed."""
        nbytes = estimate(product(self.matrix.output.shape[1:])) * F32.itemsize
        is_small = nbytes <= self.plan.target.caches.resident_weights
        return is_small and self.conv.reads_nhwc(self.plan.layout)

    def _runs_unfused(self, micro: MicroKernel) -> Size:
        """1 in the runs in which Winograd's three steps are launches of their own, otherwise 0."""
        options, caches = self.plan.options, self.plan.target.caches
        is_streamed = self.transformed_bytes > caches.resident_weights
        if not self.transformed or not is_streamed or not options.has_many_threads:
            return 0
        lacking = options.threads * _FEWEST_FUSED_TILES * micro.mr - self._patches
        return flag(minimum(lacking, self.saving + 1))

    @property
    def _patches(self) -> Size:
        """Of all groups and images."""
        each = product(axis.patches for axis in self.transformed or self.axes)
        return self._extents[0] * self.conv.row_shape[0] * each

    def launch(self) -> None:
        plan, conv, x, axes = self.plan, self.conv, self.conv.left, self.transformed or self.axes
        overlaps = any(axis.window.reach != 1 for axis in axes)
        is_dear = overlaps and cost_of(x.body) > _DEAREST_REPEATED_PROLOGUE
        if is_dear or not conv.reads_nhwc(plan.layout):
            x = plan.stored(x, conv.axis_order)
        groups, channels, filters = self._extents
        extents = groups, conv.row_shape[0], channels, filters
        group, batch, channel, column = (Index(n, extent) for n, extent in enumerate(extents))
        source = (batch, group * channels + channel, *(axis.source for axis in axes))
        at = (batch, group * filters + column, *(axis.output for axis in axes))
        micro = BroadcastMicroKernel.for_columns(plan.target, filters, exact=True)
        transformed = None
        if self.transformed:  # First, because packing the plain weights releases the originals.
            name = tuple(axis.transform for axis in axes)
            derive = partial(winograd.transformed_weights, axes=axes)
            transformed = pack_derived(plan, self.matrix, 1, micro.nr, name, derive)
        weights = pack_panels(plan, self.matrix, 1, micro.nr)

        def describe(bind: Binding) -> Im2colConv:
            kernel: Callable[..., Im2colConv] = Im2colConv
            if transformed:
                kernel = partial(
                    WinogradConv,
                    transformed_slot=bind.slot(transformed),
                    indirect_micro_slot=bind.slot(replace(micro, indirect=True)),
                    saving=self.saving,
                )
            return kernel(
                micro=micro,
                micro_slot=bind.slot(micro),
                group=group,
                batch=batch,
                axes=axes,
                channel=channel,
                column=column,
                element=bind(x.at(source)),
                weights_slot=bind.slot(weights),
                body=bind(conv.step.at(at)),
                target=bind.element(conv.step.output, at),
                bundle=conv.groups // groups,
            )

        def describe_phase(phase: Callable[..., SimdKernel], bind: Binding) -> SimdKernel:
            return phase(describe(bind), bind.slot(exchange))

        each = product(a.patches * a.transform.points * a.pieces for a in axes)
        origins, flops = (*x.origins, *conv.origins), 2 * product(extents) * each
        if (is_unfused := self._runs_unfused(micro)) != 1:
            with plan.only_if(1 - is_unfused):
                plan.launch(describe, origins, flops)
        if is_unfused != 0:
            nbytes = self._patches * exchanged_bytes(axes, micro, channels, filters)
            exchange = ArenaBuffer(is_unfused * nbytes)
            with plan.only_if(is_unfused):
                for phase, work in (GatherPatches, 0), (MultiplyPoints, flops), (FinishPatches, 0):
                    plan.launch(partial(describe_phase, phase), origins, work)


def is_faster_in_float32(target: Target, options: SimdOptions, conv: Conv, shape: Shape) -> bool:
    """Whether bundled groups or Winograd's transforms gain more than bfloat16 dot products."""
    x, weights = conv.operands
    filters, channels, *_ = static_shape(weights.shape)
    filters //= conv.groups
    if filters < target.lanes:
        return True
    axes, problem = _direct_axes(conv.windows, shape, x.shape), (channels, filters, target.lanes)
    best = options.optimise and options.winograd and winograd.choose_transforms(axes, *problem)
    direct, transformed = (estimate(winograd.cycles(x, 1, *problem)) for x in (axes, best or axes))
    return transformed * _BFLOAT16_GAIN < direct


def _direct_axes(windows: Sequence[Window], output: Shape, source: Shape) -> tuple[PatchAxis, ...]:
    lengths = zip(windows, output[2:], source[2:], strict=True)
    return tuple(
        PatchAxis(window, winograd.DIRECT, Index(4 + 2 * n, outputs), Index(5 + 2 * n, sources))
        for n, (window, outputs, sources) in enumerate(lengths)
    )


def _bundled(matrix: Step, lanes: int) -> Step:
    """Joins narrow groups into one, with zeros between them, so that they fill a vector."""
    groups, *window, channels, filters = static_shape(matrix.output.shape)
    count = max(n for n in range(1, max(lanes // filters, 1) + 1) if groups % n == 0)

    def element(at: Shape) -> Expr:
        member = at[-1] // filters
        channel = at[-2] - member * channels
        weight = matrix.at((at[0] * count + member, *at[1:-2], channel, at[-1] % filters))
        return when(in_bounds([channel], [channels]), weight, 0)

    shape = groups // count, *window, count * channels, count * filters
    return matrix if count == 1 else matrix.rearranged(shape, element)
