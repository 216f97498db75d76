"""Runs the passes, and chooses the launches for what they give."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from mortise.compiler.dtypes import U8
from mortise.compiler.passes import run_passes
from mortise.compiler.passes.inverted_residuals import InvertedResidualProblem
from mortise.compiler.passes.options import PassOptions
from mortise.compiler.problems.attention import AttentionProblem
from mortise.compiler.problems.convolution import ConvProblem
from mortise.compiler.problems.gemm import MatMulProblem
from mortise.compiler.routines import Routine, RoutinePlanner, plan_procedure
from mortise.compiler.schedule.layout import Binding, Layout
from mortise.compiler.schedule.steps import Step, has_work
from mortise.providers.compiled.program import StageGraph
from mortise.providers.simd.kernels.attention import FusedAttention
from mortise.providers.simd.kernels.routines import RoutineTasks
from mortise.providers.simd.microkernels.instructions import best_instruction
from mortise.providers.simd.native.memory import Slabs
from mortise.providers.simd.native.target import Target
from mortise.providers.simd.planning.convolutions import plan_convolution, plan_inverted_residual
from mortise.providers.simd.planning.gemm import plan_gemm
from mortise.providers.simd.planning.patches import patch_schedules
from mortise.providers.simd.planning.plan import SimdLaunch, SimdOptions, SimdPlan


def plan_launches(
    graph: StageGraph, target: Target, slabs: Slabs, options: SimdOptions
) -> list[SimdLaunch]:
    ir = run_passes(graph.outputs, _pass_options(target, options), graph.dump)
    plan = SimdPlan(Layout(ir, graph.output_parent_shapes), target, slabs, options)
    convolutions = [work for work in ir.steps if isinstance(work, ConvProblem)]
    patches = patch_schedules(plan, convolutions, graph.exact_nodes)

    def launch_routine(describe: Callable[[Binding], Routine], origins: Sequence[str]) -> None:
        plan.launch(lambda bind: RoutineTasks(describe(bind)), origins)

    byte_dot = best_instruction(target, U8)
    routines = RoutinePlanner(target.lanes, 1, plan.compute, launch_routine, byte_dot)
    for work in ir.steps:
        first = len(plan.launches)
        match work:
            case Step(anchor=None):
                plan.compute(work)
            case Step():
                plan_procedure(routines, work)
            case MatMulProblem():
                plan_gemm(plan, work)
            case ConvProblem():
                plan_convolution(plan, work, patches.get(work.step.output))
            case InvertedResidualProblem():
                plan_inverted_residual(plan, work)
            case AttentionProblem():
                plan.layout.place(work.step.output, work.axis_order)
                kernel = partial(FusedAttention.of, work, target)
                plan.launch(kernel, work.step.all_origins, work.flops)
            case _:
                raise TypeError(f"no schedule for {type(work).__name__}")
        if (flag := has_work(work)) != 1:
            plan.launches[first:] = (replace(x, is_needed=flag) for x in plan.launches[first:])
    return plan.launches


def _pass_options(target: Target, options: SimdOptions) -> PassOptions:
    return PassOptions(
        optimise=options.optimise,
        bfloat16=options.bfloat16,
        bfloat16_dots=target.has_fast_bfloat16,
        expand_thin=options.optimise,
        flush_subnormals=options.optimise,
        cached_image_bytes=target.caches.resident_activations if options.optimise else None,
        cached_weight_bytes=target.caches.resident_weights,
    )
