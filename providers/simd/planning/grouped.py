"""Packs the matrices of a grouped product, and launches its kernel."""

from dataclasses import replace

from mortise.compiler.dtypes import U8
from mortise.compiler.ir.grouped import GroupedMatMul
from mortise.compiler.ir.scalar import Expr, Read
from mortise.compiler.problems.grouped import GroupedProblem
from mortise.compiler.schedule.layout import Binding, Buffer
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Index, Size, ceil_div, minimum, round_up
from mortise.providers.simd.kernels.gemm import GemmOutput
from mortise.providers.simd.kernels.grouped_gemm import ROWS_SLOT, GroupedGemm
from mortise.providers.simd.microkernels.broadcast import BroadcastMicroKernel
from mortise.providers.simd.microkernels.interface import MicroKernel
from mortise.providers.simd.planning.narrow_weights import in_16_bits
from mortise.providers.simd.planning.packing import pack_panels
from mortise.providers.simd.planning.plan import SimdPlan
from mortise.providers.simd.planning.weight_only import pack_weight_only, weight_only_kernel


def plan_grouped(plan: SimdPlan, problem: GroupedProblem) -> None:
    step = problem.step
    left, groups, weights, *_ = step.operands
    (rows, columns), terms = step.output.shape, left.output.shape[1]
    plan.layout.place(step.output, range(2))
    micro, panels = _pack(plan, step, problem.form)
    batch, row = Index(0, weights.output.shape[0] // columns), Index(1, rows)
    steps, column = Index(2, ceil_div(terms, micro.k_group)), Index(3, columns)
    depth = Index(2, terms)

    def describe(bind: Binding) -> GroupedGemm:
        body, target = bind(step.at((row, column))), bind.element(step.output, (row, column))
        return GroupedGemm(
            micro=micro,
            micro_slot=bind.slot(micro),
            batch=batch,
            row=row,
            step=steps,
            a=Read(ROWS_SLOT, U8, row * steps.extent * micro.a_step_bytes),
            a_offset=None,
            outputs=(GemmOutput(column, bind.slot(panels), body, target),),
            group=bind(groups.at((row,))),
            depth=depth,
            left=bind(left.at((row, depth))),
        )

    plan.launch(describe, step.all_origins, problem.flops)


def _pack(plan: SimdPlan, step: Step, form: GroupedMatMul) -> tuple[MicroKernel, Buffer]:
    left, _, *weights = step.operands
    columns = step.output.shape[1]
    if quantised := form.weight_only:
        block, rounds = estimate(quantised.block), quantised.may_round_left
        width = weight_only_kernel(plan.target, quantised.bits, block, quantises_a=rounds).nr
        parts = (_in_whole_panels(part, columns, width) for part in weights)
        return pack_weight_only(plan, replace(step, operands=(left, *parts)), quantised)
    stacked = in_16_bits(weights[0], plan.target)
    shape = stacked.output.shape[0] // columns, stacked.output.shape[1], columns
    matrices = stacked.rearranged(shape, lambda at: stacked.at((at[0] * columns + at[2], at[1])))
    micro = BroadcastMicroKernel.for_columns(plan.target, estimate(columns))
    micro = replace(micro, b_storage=stacked.output.dtype)
    return micro, pack_panels(plan, matrices, 1, micro.nr)


def _in_whole_panels(part: Step, columns: Size, width: int) -> Step:
    """With each group's last column repeated, so that the next group begins a panel."""
    padded = round_up(columns, width)
    if padded == columns:
        return part

    def element(at: Shape) -> Expr:
        return part.at((at[0] // padded * columns + minimum(at[0] % padded, columns - 1), *at[1:]))

    lines, *rest = part.output.shape
    return part.rearranged((lines // columns * padded, *rest), element)
