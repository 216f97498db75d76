"""Plans the anchors of quantised models."""

from mortise.compiler.ir.quantised_anchors import QuantisedConv, QuantisedMatMul, WeightOnlyMatMul
from mortise.compiler.schedule.steps import Step
from mortise.providers.simd.planning.plan import SimdPlan
from mortise.providers.simd.planning.quantised.blocks import plan_block_matmul
from mortise.providers.simd.planning.quantised.convolutions import plan_byte_convolution
from mortise.providers.simd.planning.quantised.products import plan_byte_matmul


def plan_quantised(
    plan: SimdPlan, step: Step, form: QuantisedMatMul | QuantisedConv | WeightOnlyMatMul
) -> None:
    match form:
        case QuantisedMatMul():
            plan_byte_matmul(plan, step)
        case QuantisedConv():
            plan_byte_convolution(plan, step, form)
        case WeightOnlyMatMul():
            plan_block_matmul(plan, step, form)
