"""Runs the passes, and makes a tunable operation of each step or problem that they give."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from mortise.compiler.dtypes import F32
from mortise.compiler.ir.quantised_anchors import WeightOnlyMatMul
from mortise.compiler.passes import run_passes
from mortise.compiler.passes.options import PassOptions
from mortise.compiler.problems.attention import AttentionProblem
from mortise.compiler.problems.convolution import ConvProblem, DepthwiseLoops
from mortise.compiler.problems.gemm import MatMulProblem
from mortise.compiler.routines import Routine, RoutinePlanner, plan_procedure
from mortise.compiler.schedule.layout import Binding
from mortise.compiler.schedule.steps import Step, has_work, origins_of
from mortise.compiler.sizes.symbolic import product
from mortise.providers.compiled.program import StageGraph
from mortise.providers.opencl.kernels.attention import FlashAttention
from mortise.providers.opencl.kernels.configs import Config, StripConfig, TeamConfig, TileConfig
from mortise.providers.opencl.kernels.depthwise import StripDepthwiseConv
from mortise.providers.opencl.kernels.routines import RoutineGrid
from mortise.providers.opencl.planning.gemm import plan_gemm, plan_matmul
from mortise.providers.opencl.planning.operands import is_cheap, operand, right_factors
from mortise.providers.opencl.planning.plan import OpenCLPlan, TunableOp
from mortise.providers.opencl.planning.weight_only import plan_weight_only
from mortise.providers.opencl.planning.weights import Uploads

_ROUTINE_GROUP = 128
_LONGEST_DEPTHWISE_WINDOW = 16


def plan_operations(graph: StageGraph, uploads: Uploads, *, optimise: bool) -> list[TunableOp]:
    ir = run_passes(graph.outputs, PassOptions(optimise, spare_launches=optimise), graph.dump)
    plan = OpenCLPlan(ir, uploads, graph.output_parent_shapes)
    size = min(_ROUTINE_GROUP, 1 << uploads.context.info.largest_group.bit_length() - 1)

    def launch_routine(describe: Callable[[Binding], Routine], origins: Sequence[str]) -> None:
        only = plan.launch(lambda bind: RoutineGrid(describe(bind), TeamConfig(size)))
        plan.add("routine", lambda config: [only], origins)

    for work in ir.steps:
        first = len(plan.ops)
        match work:
            case Step(anchor=None):
                plan.compute(work)
            case Step():
                plan_procedure(RoutinePlanner(1, size, plan.compute, launch_routine), work)
            case MatMulProblem(step=Step(anchor=WeightOnlyMatMul() as form)):
                plan_weight_only(plan, work, form)
            case MatMulProblem():
                plan_matmul(plan, work)
            case ConvProblem():
                _plan_convolution(plan, work)
            case AttentionProblem():
                _plan_attention(plan, work)
            case _:
                raise TypeError(f"no schedule for {type(work).__name__}")
        # An op without origins is a copy that only this work needs.
        flag, origins = has_work(work), origins_of(work)
        plan.ops[first:] = (
            replace(x, is_needed=flag, origins=x.origins or origins) for x in plan.ops[first:]
        )
    ops, plan.ops = plan.ops, []  # They refer to the plan, and a cycle would keep weights alive.
    return ops


def _plan_convolution(plan: OpenCLPlan, conv: ConvProblem) -> None:
    if not is_cheap(conv.left) or not (conv.has_few_channels or conv.reads_nhwc(plan.layout)):
        conv = replace(conv, left=plan.stored(conv.left, conv.axis_order))
    if not is_cheap(padding := conv.step.operands[-1]) and conv.dtype != F32:
        conv = replace(conv, padding=plan.stored(padding).body)
    if conv.dtype != F32 or not conv.is_depthwise(_LONGEST_DEPTHWISE_WINDOW):
        plan_gemm(plan, conv)
        return
    plan.layout.store(conv.step.output, conv.axis_order, half=True)
    weights = right_factors(plan, conv.depthwise_weights(), 1)

    def describe(bind: Binding, strip: Config) -> StripDepthwiseConv:
        assert isinstance(strip, StripConfig)
        loops = DepthwiseLoops.of(conv, bind)
        return StripDepthwiseConv(strip, loops, bind(weights.at((*loops.taps, loops.channel))))

    plan.add(
        "depthwise",
        lambda strip: [plan.launch(lambda bind: describe(bind, strip))],
        conv.step.all_origins,
        conv.flops,
        outputs=conv.step.output.size,
        width=conv.row_shape[-1],
        length=product(conv.tap_shape),
    )


def _plan_attention(plan: OpenCLPlan, problem: AttentionProblem) -> None:
    qkv = (operand(plan, x) for x in problem.operands[:3])
    problem = replace(problem, operands=(*qkv, *problem.operands[3:]))
    plan.layout.store(problem.step.output, problem.axis_order, half=True)
    heads, queries, keys, _, columns = problem.extents

    def describe(bind: Binding, tile: Config) -> FlashAttention:
        assert isinstance(tile, TileConfig)
        return FlashAttention(tile, problem.loops(bind))

    plan.add(
        "attention",
        lambda tile: [plan.launch(lambda bind: describe(bind, tile))],
        problem.step.all_origins,
        problem.flops,
        heads=heads,
        rows=queries,
        length=keys,
        columns=columns,
    )
