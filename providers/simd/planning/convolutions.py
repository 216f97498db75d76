"""Plans convolutions. Their results lie channels last, so that lanes run along the channels."""

from typing import cast

from mortise.compiler.dtypes import BF16
from mortise.compiler.ir.anchors import Conv, window_sources
from mortise.compiler.ir.scalar import Expr, Read, in_bounds, when
from mortise.compiler.schedule.layout import Binding
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Index, nonnegative, product
from mortise.providers.simd.kernels.depthwise import DepthwiseConv
from mortise.providers.simd.planning.channels import (
    FEW_CHANNELS,
    channels_last,
    is_depthwise,
    lies_channels_last,
)
from mortise.providers.simd.planning.packing import pack_panels
from mortise.providers.simd.planning.patches import PatchPlanner, filter_matrix
from mortise.providers.simd.planning.plan import SimdPlan
from mortise.providers.simd.planning.products import Product, plan_gemm


def plan_convolution(plan: SimdPlan, step: Step, conv: Conv, patches: PatchPlanner | None) -> None:
    plan.layout.place(step.output, channels_last(step.output.rank))
    if is_depthwise(step, conv):
        _plan_depthwise(plan, step, conv)
    elif patches and patches.saves_products:
        patches.launch()
    else:
        _plan_dense(plan, step, conv, patches)


def _plan_dense(plan: SimdPlan, step: Step, conv: Conv, patches: PatchPlanner | None) -> None:
    x, matrix = step.operands[0], filter_matrix(step, conv)
    batch, _, *lengths = step.output.shape
    channels, per_group = matrix.output.shape[-2:]
    befores = [w.before for w in conv.windows]
    reached = [(n - 1) * w.stride + w.reach for n, w in zip(lengths, conv.windows, strict=True)]

    def attempt(padded: Step) -> bool:
        def left(group: Shape, row: Shape, depth: Shape) -> Expr:
            sources = window_sources(conv.windows, row[1:], depth[:-1])
            moved = [source + before for source, before in zip(sources, befores, strict=True)]
            return padded.at((row[0], group[0] * channels + depth[-1], *moved))

        return plan_gemm(
            *(plan, [Product(step, matrix)], 1, (batch, *lengths), left),
            position=lambda group, row, column: (row[0], group[0] * per_group + column, *row[1:]),
        )

    few = estimate(x.output.shape[1]) <= FEW_CHANNELS and x.output.dtype != BF16
    disjoint = all(nonnegative(w.stride - w.reach) for w in conv.windows)
    unpadded = all(before == 0 for before in befores) and all(
        (disjoint and n == (have - w.reach) // w.stride + 1) or nonnegative(have - need)
        for n, w, have, need in zip(lengths, conv.windows, x.output.shape[2:], reached, strict=True)
    )
    if unpadded and (few or lies_channels_last(plan, x)) and attempt(x):
        return
    if patches and patches.saves_padding:
        patches.launch()
        return

    # Writing the padding out costs a fraction of one tap, and frees the tile from all tests.
    def element(at: Shape) -> Expr:
        sources = [index - before for index, before in zip(at[2:], befores, strict=True)]
        return when(in_bounds(sources, x.output.shape[2:]), x.at((*at[:2], *sources)), 0)

    copy = x.rearranged((*x.output.shape[:2], *reached), element)
    stored = attempt(plan.stored(copy, None if few else channels_last(copy.output.rank)))
    assert stored


def _plan_depthwise(plan: SimdPlan, step: Step, conv: Conv) -> None:
    x, weights = step.operands
    if not lies_channels_last(plan, x):
        x = plan.stored(x, channels_last(x.output.rank))
    channels, _, *window = weights.output.shape
    matrix = weights.rearranged((*window, channels), lambda at: weights.at((at[-1], 0, *at[:-1])))
    packed = pack_panels(plan, matrix, 0, plan.target.lanes)

    shape = step.output.shape
    indices = [Index(n, extent) for n, extent in enumerate((*shape, *window, x.output.shape[-1]))]
    at, taps, source = indices[: len(shape)], indices[len(shape) : -2], indices[-1]
    lines = window_sources(conv.windows[:-1], tuple(at[2:-1]), tuple(taps))

    def describe(bind: Binding) -> DepthwiseConv:
        return DepthwiseConv(
            rows=(at[0], *at[2:-1]),
            pixel=at[-1],
            channel=at[1],
            taps=tuple(taps),
            windows=conv.windows,
            source_shape=x.output.shape[2:],
            source=source,
            row_exists=in_bounds(lines, x.output.shape[2:-1]),
            element=cast(Read, bind(x.at((*at[:2], *lines, source)))),
            weights_slot=bind.slot(packed),
            body=bind(step.at(at)),
            target=bind.element(step.output, at),
            lanes=plan.target.lanes,
        )

    plan.launch(describe, step.origins, 2 * step.output.size * product(window))
