"""Images lie channels last, so that lanes run along the channels."""

from mortise.compiler.schedule.layout import typical_stride
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.formula import Index
from mortise.providers.simd.planning.plan import Plan


def channels_last(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


def reads_channels_last(plan: Plan, x: Step) -> bool:
    """Whether all that `x` is computed from has its channels next to each other."""
    channel = x.output.position[1]
    return not isinstance(channel, Index) or all(
        typical_stride(plan.layout.offset(load.detail, load.sizes), channel) == 1
        for load in x.loads
        if channel in load.indices
    )


def lies_channels_last(plan: Plan, x: Step) -> bool:
    """Whether `x` is a view of such memory."""
    return x.body.operation == "load" and reads_channels_last(plan, x)
