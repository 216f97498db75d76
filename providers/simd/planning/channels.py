"""Images lie channels last, so that lanes run along the channels."""

from mortise.compiler.ir.anchors import Conv
from mortise.compiler.ir.scalar import Load
from mortise.compiler.schedule.layout import typical_stride
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.symbolic import Index
from mortise.providers.simd.planning.plan import SimdPlan

FEW_CHANNELS = 8
"""Up to this many, a window's planes stay in L1 in any layout, and transposing is not worth it."""
_LONGEST_DEPTHWISE_WINDOW = 64
"""The depthwise kernel unrolls the window's last axis."""


def is_depthwise(step: Step, conv: Conv) -> bool:
    filters, channels, *window = step.operands[1].output.shape
    short = isinstance(window[-1], int) and window[-1] <= _LONGEST_DEPTHWISE_WINDOW
    return channels == 1 and filters == conv.groups > 1 and short


def channels_last(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


def reads_channels_last(plan: SimdPlan, x: Step) -> bool:
    """Whether all that `x` is computed from has its channels next to each other."""
    channel = x.output.position[1]
    return not isinstance(channel, Index) or all(
        typical_stride(plan.layout.offset(load.tensor, load.sizes), channel) == 1
        for load in x.loads
        if channel in load.indices
    )


def lies_channels_last(plan: SimdPlan, x: Step) -> bool:
    """Whether `x` is a view of such memory."""
    return isinstance(x.body, Load) and reads_channels_last(plan, x)
