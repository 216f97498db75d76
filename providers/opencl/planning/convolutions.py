"""Plans convolutions. Their results lie channels last, so that loads run along the channels."""

from mortise.compiler.ir.anchors import Conv, window_sources
from mortise.compiler.ir.quantised_anchors import QuantisedConv
from mortise.compiler.ir.scalar import Load, in_bounds, when
from mortise.compiler.routines.planner import origins_of
from mortise.compiler.schedule.layout import Binding, typical_stride
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.symbolic import Index, product
from mortise.providers.opencl.kernels.configs import Config, StripConfig
from mortise.providers.opencl.kernels.depthwise import StripDepthwiseConv
from mortise.providers.opencl.planning.operands import (
    factor_width,
    is_cheap,
    joined,
    left_factor,
    right_factors,
    widened,
)
from mortise.providers.opencl.planning.plan import OpenCLPlan
from mortise.providers.opencl.planning.products import Product, axes_of

_FEW_CHANNELS = 8
"""Up to this many would leave a panel mostly empty, so it takes several taps, in any layout."""
_LONGEST_DEPTHWISE_WINDOW = 16
"""The depthwise kernel unrolls the window's last axis."""


def _channels_last(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


def plan_convolution(plan: OpenCLPlan, step: Step, conv: Conv | QuantisedConv) -> None:
    x, weights = step.operands[:2]
    filters, channels, *window = weights.output.shape
    order = _channels_last(step.output.rank)
    plan.layout.store(step.output, order, half=True)
    few = estimate(x.output.shape[1]) <= _FEW_CHANNELS
    if not is_cheap(x) or not (few or _lies_channels_last(plan, x)):
        x = plan.stored(x, order)
    short = isinstance(window[-1], int) and window[-1] <= _LONGEST_DEPTHWISE_WINDOW
    if isinstance(conv, Conv) and channels == 1 and filters == conv.groups > 1 and short:
        _plan_depthwise(plan, step, conv, x)
    else:
        _plan_dense(plan, step, conv, x)


def _lies_channels_last(plan: OpenCLPlan, x: Step) -> bool:
    channel, largest = x.output.position[1], max(x.loads, key=_extent, default=None)
    if largest is None or not isinstance(channel, Index):
        return True
    return typical_stride(plan.layout.offset(largest.tensor, largest.sizes), channel) == 1


def _extent(load: Load) -> int:
    return estimate(load.tensor.size)


def _plan_dense(plan: OpenCLPlan, step: Step, conv: Conv | QuantisedConv, x: Step) -> None:
    weights = step.operands[1]
    batch, _, *lengths = step.output.shape
    filters, channels, *window = weights.output.shape
    per_group = filters // conv.groups
    matrix = weights.rearranged(
        (conv.groups, *window, channels, per_group),
        lambda at: weights.at((at[0] * per_group + at[-1], at[-2], *at[1:-2])),
    )
    width = factor_width(x.output.dtype, channels)
    terms = (*window, channels // width)
    cut = 0 if estimate(terms[-1]) <= _FEW_CHANNELS else len(window)
    axes, ((group,), row, (column,), tap, depth) = axes_of(
        (conv.groups,), (batch, *lengths), (per_group,), terms[:cut], terms[cut:]
    )
    *taps, channel = (*tap, *depth)
    sources = window_sources(conv.windows, row[1:], tuple(taps))
    inside = left_factor(
        plan, lambda term: x.at((row[0], group * channels + term, *sources)), channel, width
    )
    outside = (
        widened(joined([step.operands[2].body] * width)) if isinstance(conv, QuantisedConv) else 0
    )
    left = when(in_bounds(sources, x.output.shape[2:]), inside, outside)
    right = widened(right_factors(plan, matrix, width).at((group, *taps, channel, column)))
    Product(plan, step, axes, left, right, (row[0], group * per_group + column, *row[1:])).add()


def _plan_depthwise(plan: OpenCLPlan, step: Step, conv: Conv, x: Step) -> None:
    weights, shape = step.operands[1], step.output.shape
    channels, _, *window = weights.output.shape
    matrix = weights.rearranged((*window, channels), lambda at: weights.at((at[-1], 0, *at[:-1])))
    matrix = right_factors(plan, matrix, 1)
    indices = [Index(n, extent) for n, extent in enumerate((*shape, *window, x.output.shape[-1]))]
    at, taps, source = indices[: len(shape)], tuple(indices[len(shape) : -1]), indices[-1]
    lines = window_sources(conv.windows[:-1], tuple(at[2:-1]), taps[:-1])

    def describe(bind: Binding, strip: Config) -> StripDepthwiseConv:
        assert isinstance(strip, StripConfig)
        return StripDepthwiseConv(
            strip,
            rows=(at[0], *at[2:-1]),
            pixel=at[-1],
            channel=at[1],
            taps=taps,
            window=conv.windows[-1],
            source=source,
            row_exists=bind(in_bounds(lines, x.output.shape[2:-1])),
            element=bind(x.at((*at[:2], *lines, source))),
            weight=bind(matrix.at((*taps, at[1]))),
            body=bind(step.at(at)),
            target=bind.element(step.output, at),
        )

    plan.add(
        "depthwise",
        lambda strip: [plan.launch(lambda bind: describe(bind, strip))],
        origins_of(step),
        2 * step.output.size * product(window),
        outputs=step.output.size,
        width=shape[-1],
        length=product(window),
    )
