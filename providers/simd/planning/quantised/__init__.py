"""Plans the anchors of quantised models."""

from mortise.compiler.ir.quantised import BlockMatMul, ByteConv, ByteMatMul
from mortise.compiler.schedule.steps import Step
from mortise.providers.simd.planning.plan import Plan
from mortise.providers.simd.planning.quantised.blocks import plan_block_matmul
from mortise.providers.simd.planning.quantised.convolutions import plan_byte_convolution
from mortise.providers.simd.planning.quantised.products import plan_byte_matmul


def plan_quantised(plan: Plan, step: Step, form: ByteMatMul | ByteConv | BlockMatMul) -> None:
    match form:
        case ByteMatMul():
            plan_byte_matmul(plan, step)
        case ByteConv():
            plan_byte_convolution(plan, step, form)
        case BlockMatMul():
            plan_block_matmul(plan, step, form)
