"""From tensors to sites."""

from collections.abc import Callable, Sequence
from typing import Any

from mortise.compiler.ir.anchors import Attention, Conv, MatMul
from mortise.compiler.ir.quantised_anchors import QuantisedConv, QuantisedMatMul, WeightOnlyMatMul
from mortise.compiler.ir.tensor import Anchor, Map, Procedure, Tensor, ancestry
from mortise.compiler.routines import Routine, RoutinePlanner, plan_procedure
from mortise.compiler.schedule.attention import recognise_attention
from mortise.compiler.schedule.fusion import fuse
from mortise.compiler.schedule.layout import Binding
from mortise.compiler.schedule.quantised import recognise_quantised
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.indexing import Shape
from mortise.providers.opencl.kernels.routines import RoutineGrid
from mortise.providers.opencl.planning.attention import plan_attention
from mortise.providers.opencl.planning.blocks import plan_block_matmul
from mortise.providers.opencl.planning.convolutions import plan_convolution
from mortise.providers.opencl.planning.plan import OpenCLPlan, TunableOp
from mortise.providers.opencl.planning.products import plan_matmul
from mortise.providers.opencl.planning.weights import Uploads

_PLANNERS: dict[type, Callable[[OpenCLPlan, Step, Any], None]] = {
    MatMul: plan_matmul,
    Conv: plan_convolution,
    Attention: plan_attention,
    QuantisedMatMul: plan_matmul,
    QuantisedConv: plan_convolution,
    WeightOnlyMatMul: plan_block_matmul,
}
_ROUTINE_TEAM = 128


def plan_sites(
    outputs: Sequence[Tensor],
    uploads: Uploads,
    *,
    fusion: bool,
    pitches: Sequence[Shape | None] = (),
) -> list[TunableOp]:
    if fusion:
        recognise_quantised(outputs)
    _expand_other_anchors(outputs)
    if fusion:
        recognise_attention(outputs)
    fused = fuse(outputs, enabled=fusion)
    plan = OpenCLPlan(fused, uploads, pitches)
    for step in fused.steps:
        if step.anchor is None:
            plan.compute(step)
        elif isinstance(step.anchor, Procedure):
            plan_procedure(_machine_of(plan), step)
        else:
            _PLANNERS[type(step.anchor)](plan, step, step.anchor)
    sites, plan.sites = plan.sites, []  # They refer to the plan, and a cycle would keep weights.
    return sites


def _expand_other_anchors(outputs: Sequence[Tensor]) -> None:
    """Replace each anchor that has no kernel here by its definition, in place."""
    changed = True
    while changed:
        changed = False
        for tensor in ancestry(outputs):
            form = tensor.form
            has_kernel = isinstance(form, Procedure) or type(form) in _PLANNERS
            if isinstance(form, Anchor) and not has_kernel:
                tensor.form, changed = Map(form.expand(tensor.shape)[tensor.position]), True


def _machine_of(plan: OpenCLPlan) -> RoutinePlanner:
    size = min(_ROUTINE_TEAM, plan.uploads.context.info.largest_group)

    def launch(describe: Callable[[Binding], Routine], origins: Sequence[str]) -> None:
        only = plan.launch(lambda bind: RoutineGrid(describe(bind), size))
        plan.add("routine", lambda config: [only], origins)

    return RoutinePlanner(1, size, plan.compute, launch)
