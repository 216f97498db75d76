"""From tensors to launches."""

from collections.abc import Sequence
from dataclasses import replace

from mortise.compiler.ir.anchors import Attention, Conv, MatMul
from mortise.compiler.ir.quantised_anchors import QuantisedConv, QuantisedMatMul, WeightOnlyMatMul
from mortise.compiler.ir.tensor import Procedure, Tensor
from mortise.compiler.routines import plan_procedure
from mortise.compiler.schedule.attention import recognise_attention
from mortise.compiler.schedule.fusion import fuse
from mortise.compiler.schedule.padding import absorb_padding
from mortise.compiler.schedule.quantised import recognise_quantised
from mortise.compiler.schedule.siblings import group_siblings
from mortise.compiler.sizes.indexing import Shape
from mortise.providers.simd.native.memory import Slabs
from mortise.providers.simd.native.target import Target
from mortise.providers.simd.planning.attention import plan_attention
from mortise.providers.simd.planning.bands import join_bands
from mortise.providers.simd.planning.convolutions import plan_convolution
from mortise.providers.simd.planning.patches import patch_planners
from mortise.providers.simd.planning.plan import Choices, SimdPlan
from mortise.providers.simd.planning.precision import narrow_to_bfloat16
from mortise.providers.simd.planning.products import plan_matmuls
from mortise.providers.simd.planning.quantised import plan_quantised
from mortise.providers.simd.planning.routines import routine_planner
from mortise.providers.simd.planning.subnormals import without_subnormals


def plan_launches(
    outputs: Sequence[Tensor],
    target: Target,
    slabs: Slabs,
    choices: Choices,
    pitches: Sequence[Shape | None] = (),
) -> SimdPlan:
    if choices.fusion:
        recognise_quantised(outputs)
        recognise_attention(outputs)
        absorb_padding(outputs)
    if choices.bfloat16:
        narrow_to_bfloat16(outputs, target)
    fused = fuse(outputs, enabled=choices.fusion)
    if choices.fusion:
        fused = replace(fused, steps=list(map(without_subnormals, fused.steps)))
    plan = SimdPlan(fused, target, slabs, choices, pitches)
    patches = patch_planners(plan, fused.steps)
    for step, *siblings in group_siblings(fused.steps):
        match step.anchor:
            case None:
                plan.compute(step)
            case MatMul():
                plan_matmuls(plan, [step, *siblings])
            case Conv() as conv:
                plan_convolution(plan, step, conv, patches.get(step.output))
            case Attention() as attention:
                plan_attention(plan, step, attention)
            case QuantisedMatMul() | QuantisedConv() | WeightOnlyMatMul() as form:
                plan_quantised(plan, step, form)
            case Procedure():
                plan_procedure(routine_planner(plan), step)
            case other:
                raise TypeError(f"no kernel for {type(other).__name__}")
    if choices.fusion:
        plan.launches = join_bands(plan.launches)
    return plan
