"""Chooses the kernel for a convolution. Results are stored as NHWC, so that lanes are channels."""

from collections.abc import Callable
from dataclasses import replace

from mortise.compiler.dtypes import F32, I8
from mortise.compiler.ir.scalar import Load
from mortise.compiler.ir.tensor import Form, Tensor
from mortise.compiler.passes.inverted_residuals import InvertedResidualProblem
from mortise.compiler.problems.convolution import ConvProblem, DepthwiseLoops
from mortise.compiler.problems.k_groups import WORD
from mortise.compiler.schedule.layout import Binding
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.indexing import unflatten
from mortise.compiler.sizes.symbolic import ceil_div, nonnegative, product, total
from mortise.providers.simd.kernels.depthwise import DepthwiseConv
from mortise.providers.simd.kernels.inverted_residual import EXPANDED, FILTERED, InvertedResidual
from mortise.providers.simd.kernels.quantised_depthwise import QuantisedDepthwiseConv
from mortise.providers.simd.planning.gemm import can_read_in_place, plan_gemm, schedule_gemm
from mortise.providers.simd.planning.packing import pack_panels
from mortise.providers.simd.planning.patches import LONGEST_DEPTHWISE_WINDOW, PatchSchedule
from mortise.providers.simd.planning.plan import SimdPlan
from mortise.providers.simd.planning.planar import plan_planar


def plan_convolution(plan: SimdPlan, conv: ConvProblem, patches: PatchSchedule | None) -> None:
    output = conv.step.output
    saves_products = patches and patches.saves_products and conv.widths[0] != 1
    if plan.options.optimise and not saves_products and plan_planar(plan, conv):
        return
    if plan.layout.place(output, conv.axis_order).strides[1] != 1 and output.shape[1] != 1:
        # Transposing afterwards costs less than storing each channel on its own.
        stored = Tensor(output.shape, output.dtype, Form())
        conv = replace(conv, steps=(replace(conv.step, output=stored),))
        plan_convolution(plan, conv, patches and replace(patches, conv=conv))
        plan.compute(Step(output, stored[output.position]))
        return
    # The kernel for bytes keeps a vector for each four lines of each column that a window spans.
    vectors = ceil_div(product(conv.tap_shape[:-1]), WORD) * conv.windows[-1].reach
    fits = conv.dtype == F32 or nonnegative(LONGEST_DEPTHWISE_WINDOW - vectors)
    if conv.is_depthwise(LONGEST_DEPTHWISE_WINDOW) and fits:
        plan.launch(_schedule_depthwise(plan, conv), conv.origins, conv.flops)
    elif patches and (
        patches.saves_products or (patches.saves_copy and not can_read_in_place(plan, conv))
    ):
        patches.launch()
    else:
        plan_gemm(plan, conv)


def plan_inverted_residual(plan: SimdPlan, problem: InvertedResidualProblem) -> None:
    first, middle, last = problem.expand, problem.depthwise, problem.project
    if first:
        plan.layout.hold(first.step.output, EXPANDED, middle.axis_order)
    if last:
        plan.layout.hold(middle.step.output, FILTERED, middle.axis_order)
    plan.layout.place(middle.step.output, middle.axis_order)
    expand, project = (x and schedule_gemm(plan, x, is_alone=False) for x in (first, last))
    depthwise, caches = _schedule_depthwise(plan, middle), plan.target.caches

    def describe(bind: Binding) -> InvertedResidual:
        before, after = (member(bind) if member else None for member in (expand, project))
        return InvertedResidual(before, depthwise(bind), after, caches)

    plan.launch(describe, problem.origins, total(x.flops for x in (first, middle, last) if x))


def _schedule_depthwise(plan: SimdPlan, conv: ConvProblem) -> Callable[[Binding], DepthwiseConv]:
    if not isinstance(conv.left.body, Load) or not conv.reads_nhwc(plan.layout):
        conv = replace(conv, left=plan.stored(conv.left, conv.axis_order))
    plain, (*lines, length), lanes = conv.depthwise_weights(), conv.tap_shape, plan.target.lanes
    if conv.dtype == F32:
        kernel, weights = DepthwiseConv, pack_panels(plan, plain, 0, lanes)
    else:
        shape = length, product(lines), conv.groups
        columns = plain.rearranged(shape, lambda at: plain.at((*unflatten(at[1], lines), *at[::2])))
        kernel, weights = QuantisedDepthwiseConv, pack_panels(plan, columns, 0, lanes, I8)
    return lambda bind: kernel(DepthwiseLoops.of(conv, bind), bind.slot(weights), lanes)
