"""Runs the passes, and chooses the launches for what they give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from mortise.compiler.dtypes import U8
from mortise.compiler.ir.control_flow import Body, Branches, Loop, RegionResult
from mortise.compiler.passes import run_passes
from mortise.compiler.passes.inverted_residuals import InvertedResidualProblem
from mortise.compiler.passes.options import PassOptions
from mortise.compiler.problems.attention import AttentionProblem
from mortise.compiler.problems.convolution import ConvProblem
from mortise.compiler.problems.gemm import MatMulProblem
from mortise.compiler.problems.grouped import GroupedProblem
from mortise.compiler.routines import Routine, RoutinePlanner, plan_procedure
from mortise.compiler.schedule.layout import Binding, Layout
from mortise.compiler.schedule.reshapes import without_final_reshapes
from mortise.compiler.schedule.steps import StageIR, Step, has_work, origins_of
from mortise.providers.compiled.program import StageGraph
from mortise.providers.simd.kernels.routines import RoutineTasks
from mortise.providers.simd.microkernels.instructions import best_instruction
from mortise.providers.simd.native.memory import Slabs
from mortise.providers.simd.native.target import Target
from mortise.providers.simd.planning.attention import plan_attention
from mortise.providers.simd.planning.convolutions import plan_convolution, plan_inverted_residual
from mortise.providers.simd.planning.gemm import pack_weights, plan_gemm
from mortise.providers.simd.planning.grouped import plan_grouped
from mortise.providers.simd.planning.patches import is_faster_in_float32, patch_schedules
from mortise.providers.simd.planning.plan import SimdLaunch, SimdOptions, SimdPlan
from mortise.providers.simd.planning.regions import RegionPlanner


def plan_launches(
    graph: StageGraph,
    target: Target,
    slabs: Slabs,
    options: SimdOptions,
    prepare: Callable[[SimdLaunch], None],
) -> list[SimdLaunch]:
    """`prepare` is told of launches as they are planned, so that their compilation can begin."""
    pack = partial(pack_weights, SimdPlan(Layout(StageIR([])), target, slabs, options))
    planner = _Planner(graph, replace(_pass_options(target, options), pack_weights=pack), prepare)
    ir = run_passes(graph.outputs, planner.options, graph.dump)
    plan = SimdPlan(Layout(ir, graph.output_parent_shapes), target, slabs, options)
    planner.plan_steps(plan, without_final_reshapes(ir, plan.layout))
    return plan.launches


@dataclass(frozen=True)
class _Planner:
    graph: StageGraph
    options: PassOptions
    prepare: Callable[[SimdLaunch], None]

    def _run_passes(self, body: Body) -> StageIR:
        return run_passes(body.outputs, self.options, self.graph.dump.new_subfolder("body"))

    def plan_steps(self, plan: SimdPlan, ir: StageIR) -> None:
        convolutions = [work for work in ir.steps if isinstance(work, ConvProblem)]
        patches = patch_schedules(plan, convolutions, self.graph.exact_nodes)
        regions = RegionPlanner(plan, ir, self._run_passes, self.plan_steps)

        def launch_routine(describe: Callable[[Binding], Routine], origins: Sequence[str]) -> None:
            plan.launch(lambda bind: RoutineTasks(describe(bind)), origins)

        routines = RoutinePlanner(
            plan.target.lanes, 1, plan.compute, launch_routine, best_instruction(plan.target, U8)
        )
        for work in ir.steps:
            first = len(plan.launches)
            with plan.only_if(has_work(work)):
                match work:
                    case Step(anchor=None):
                        plan.compute(work)
                    case Step(anchor=Loop() as loop):
                        regions.plan_loop(work, loop)
                    case Step(anchor=Branches() as branches):
                        regions.plan_branches(work, branches)
                    case Step(anchor=RegionResult()):
                        pass  # Its region has written it.
                    case Step():
                        plan_procedure(routines, work)
                    case MatMulProblem():
                        plan_gemm(plan, work)
                    case GroupedProblem():
                        plan_grouped(plan, work)
                    case ConvProblem():
                        plan_convolution(plan, work, patches.get(work.step.output))
                    case InvertedResidualProblem():
                        plan_inverted_residual(plan, work)
                    case AttentionProblem():
                        plan_attention(plan, work)
                    case _:
                        raise TypeError(f"no schedule for {type(work).__name__}")
            for number, launch in enumerate(plan.launches[first:], first):
                self.prepare(launch)
                if not launch.origins:  # A copy that only this work needs.
                    plan.launches[number] = replace(launch, origins=origins_of(work))


def _pass_options(target: Target, options: SimdOptions) -> PassOptions:
    return PassOptions(
        optimise=options.optimise,
        bfloat16=options.bfloat16,
        bfloat16_dots=target.has_fast_bfloat16,
        is_faster_in_float32=partial(is_faster_in_float32, target, options),
        expand_thin=options.optimise,
        split_sums=options.optimise,
        flush_subnormals=options.optimise,
        cached_image_bytes=target.caches.resident_activations if options.optimise else None,
        cached_weight_bytes=target.caches.resident_weights,
    )
