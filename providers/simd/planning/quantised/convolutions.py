"""Plans convolutions of bytes."""

from mortise.compiler.ir.anchors import window_sources
from mortise.compiler.ir.quantised_anchors import QuantisedConv
from mortise.compiler.ir.scalar import Expr, in_bounds, when
from mortise.compiler.schedule.layout import Binding
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.indexing import Shape, unflatten
from mortise.compiler.sizes.symbolic import (
    Index,
    Size,
    ceil_div,
    maximum,
    minimum,
    nonnegative,
    product,
)
from mortise.providers.simd.kernels.quantised.byte_depthwise import Line, QuantisedDepthwiseConv
from mortise.providers.simd.kernels.quantised.dots import WORD
from mortise.providers.simd.planning.channels import channels_last, lies_channels_last
from mortise.providers.simd.planning.packing import pack_panels
from mortise.providers.simd.planning.plan import SimdPlan
from mortise.providers.simd.planning.quantised.products import (
    in_words,
    lies_along,
    plan_byte_gemm,
    word_of,
)

_MOST_COLUMNS = 64
"""The depthwise kernel keeps a vector for each four lines of each column that a window spans."""


def plan_byte_convolution(plan: SimdPlan, step: Step, conv: QuantisedConv) -> None:
    filters, channels, *window = step.operands[1].output.shape
    plan.layout.place(step.output, channels_last(step.output.rank))
    columns = ceil_div(product(window[:-1]), WORD) * conv.windows[-1].reach
    short = isinstance(columns, int) and columns <= _MOST_COLUMNS
    if channels == 1 and filters == conv.groups > 1 and short:
        _plan_depthwise(plan, step, conv)
    else:
        _plan_dense(plan, step, conv)


def _plan_dense(plan: SimdPlan, step: Step, conv: QuantisedConv) -> None:
    x, weights, padding = step.operands
    batch, _, *lengths = step.output.shape
    filters, channels, *window = weights.output.shape
    per_group, words = filters // conv.groups, ceil_div(channels, WORD)
    matrix = weights.rearranged(
        (conv.groups, *window, channels, per_group),
        lambda at: weights.at((at[0] * per_group + at[-1], at[-2], *at[1:-2])),
    )
    right = in_words(matrix, 1 + len(window))
    befores = [w.before for w in conv.windows]

    def attempt(padded: Step) -> bool:
        size = WORD // padded.output.dtype.itemsize

        def left(group: Shape, row: Shape, depth: Shape) -> Expr:
            sources = window_sources(conv.windows, row[1:], depth[:-1])
            moved = [source + before for source, before in zip(sources, befores, strict=True)]
            return padded.at((row[0], (group[0] * words + depth[-1]) * size, *moved))

        return plan_byte_gemm(
            *(plan, step, right, 1, (batch, *lengths), left),
            position=lambda group, row, column: (row[0], group[0] * per_group + column, *row[1:]),
        )

    reached = [(n - 1) * w.stride + w.reach for n, w in zip(lengths, conv.windows, strict=True)]
    unpadded = all(
        w.before == 0 and (nonnegative(have - need) or n == (have - w.reach) // w.stride + 1)
        for n, w, have, need in zip(lengths, conv.windows, x.output.shape[2:], reached, strict=True)
    )
    whole_words = channels % WORD == 0
    if unpadded and whole_words and lies_along(plan, x, 1) and attempt(x):
        return

    def padded(at: Shape, element: Expr, outside: Expr) -> Expr:
        return when(in_bounds(unmoved(at), x.output.shape[2:]), element, outside)

    def unmoved(at: Shape) -> Shape:
        return tuple(index - before for index, before in zip(at[2:], befores, strict=True))

    def byte(at: Shape) -> Expr:
        return padded(at, x.at((*at[:2], *unmoved(at))), padding.body)

    def word(at: Shape) -> Expr:
        group, number = unflatten(at[1], (conv.groups, words))

        def source(channel: Size) -> Expr:
            return x.at((at[0], group * channels + channel, *unmoved(at)))

        outside = word_of(lambda _: padding.body, 0, WORD)
        return padded(at, word_of(source, number, channels), outside)

    if whole_words:
        copy = x.rearranged((*x.output.shape[:2], *reached), byte)
    else:
        copy = x.rearranged((batch, conv.groups * words, *reached), word)
    stored = attempt(plan.stored(copy, channels_last(copy.output.rank)))
    assert stored


def _plan_depthwise(plan: SimdPlan, step: Step, conv: QuantisedConv) -> None:
    x, weights, padding = step.operands
    if not lies_channels_last(plan, x):
        x = plan.stored(x, channels_last(x.output.rank))
    channels, _, *leading, length = weights.output.shape
    count = product(leading)
    assert isinstance(count, int)
    matrix = weights.rearranged(
        (count, length, channels),
        lambda at: weights.at((at[2], 0, *unflatten(at[0], leading), at[1])),
    )
    packed = pack_panels(plan, in_words(matrix, 0), 0, plan.target.lanes)
    *at, source = (Index(n, x) for n, x in enumerate((*step.output.shape, x.output.shape[-1])))

    def line(bind: Binding, number: int) -> Line:
        lengths = x.output.shape[2:-1]
        place = window_sources(conv.windows[:-1], tuple(at[2:-1]), unflatten(number, leading))
        near = (minimum(maximum(i, 0), n - 1) for i, n in zip(place, lengths, strict=True))
        return Line(in_bounds(place, lengths), bind(x.at((*at[:2], *near, source))))

    def describe(bind: Binding) -> QuantisedDepthwiseConv:
        return QuantisedDepthwiseConv(
            rows=(at[0], *at[2:-1]),
            pixel=at[-1],
            channel=at[1],
            window=conv.windows[-1],
            source=source,
            lines=tuple(line(bind, number) for number in range(count)),
            padding=bind(padding.body),
            weights_slot=bind.slot(packed),
            body=bind(step.at(at)),
            target=bind.element(step.output, at),
            lanes=plan.target.lanes,
        )

    plan.launch(describe, step.origins, 2 * step.output.size * count * length)
