"""Convolutions whose result has few channels, or has to lie channels-first as an output does.

The usual kernels have channels in their lanes, and would pay for a transposition on each side. If
the input lies channels-first too, the lanes can be pixels instead.
"""

from dataclasses import dataclass

from mortise.compiler.dtypes import F32
from mortise.compiler.ir.anchors import window_sources
from mortise.compiler.ir.scalar import Expr, in_bounds, when
from mortise.compiler.problems.convolution import FEW_CHANNELS, ConvProblem
from mortise.compiler.problems.gemm import GemmProblem
from mortise.compiler.schedule.layout import typical_stride
from mortise.compiler.schedule.steps import Reduction, Step
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import Shape, loop_indices, only_indices, unflatten
from mortise.compiler.sizes.symbolic import Index, Size, nonnegative, product
from mortise.providers.simd.planning.gemm import plan_gemm
from mortise.providers.simd.planning.plan import SimdPlan

_SHORTEST_ROW = 24
"""In pixels. Shorter rows would leave too many lanes idle."""

_MOST_DEPTHWISE_TAPS = 32
"""With more, the depthwise kernel's reuse of its loads outweighs two transpositions."""

_MOST_UNFOLDED = 2
"""The unfolded input may be this many times the size of the input and the result together."""


def plan_planar(plan: SimdPlan, conv: ConvProblem) -> bool:
    """Launches the convolution with pixels in the lanes, and gives True, if that is faster."""
    output, filters, taps = conv.step.output, conv.widths[0], product(conv.tap_shape)
    if conv.dtype != F32 or conv.depth * taps == 1:
        return False
    if filters == 1:
        is_cheap = conv.groups == 1 or nonnegative(_MOST_DEPTHWISE_TAPS - taps)
    else:
        is_cheap = estimate(conv.depth * taps) <= _MOST_UNFOLDED * estimate(filters + conv.depth)
    view = plan.layout.view_of(output)
    is_planar = view.strides[-1] == 1 if view else nonnegative(FEW_CHANNELS - output.shape[1])
    if not (is_cheap and is_planar and _reads_rows(plan, conv)):
        return False
    if guards.is_less(output.shape[-1], _SHORTEST_ROW):
        return False
    plan.layout.place(output)
    if filters == 1:
        plan.compute(_as_reduction(conv))
    else:
        plan_gemm(plan, _Unfolded.of(plan, conv))
    return True


def _reads_rows(plan: SimdPlan, conv: ConvProblem) -> bool:
    pixel = conv.left.output.position[-1]
    loads = [load for load in conv.left.loads if pixel in load.indices]
    offsets = [plan.layout.offset(load.tensor, load.sizes) for load in loads]
    return isinstance(pixel, Index) and all(typical_stride(x, pixel) == 1 for x in offsets)


def _input(conv: ConvProblem, image: Size, channel: Size, pixel: Shape, taps: Shape) -> Expr:
    sources = window_sources(conv.windows, pixel, taps)
    element = conv.left.at((image, channel, *sources))
    is_inside = in_bounds(sources, conv.left.output.shape[2:])
    return when(is_inside, element, 0) if conv.is_padded else element


def _as_reduction(conv: ConvProblem) -> Step:
    """For one filter in each group."""
    step = conv.step
    image, group, *pixel = step.output.position
    inner = channel, *taps = loop_indices((conv.depth, *conv.tap_shape), first=step.output.rank)
    element = _input(conv, image, group * conv.depth + channel, tuple(pixel), tuple(taps))
    term = Reduction("add", element * conv.rights[0].at((group, *taps, channel, 0)))
    return Step(step.output, step.body, tuple(step.all_origins), only_indices(inner), (term,))


@dataclass(frozen=True)
class _Unfolded(GemmProblem):
    """The filters times the unfolded input: a row is a filter, and a column is a pixel."""

    @classmethod
    def of(cls, plan: SimdPlan, conv: ConvProblem) -> "_Unfolded":
        (images, _, *image), weights = conv.step.output.shape, conv.rights[0]
        window, rank = (conv.depth, *conv.tap_shape), len(image)

        def weight(at: Shape) -> Expr:
            channel, *taps = unflatten(at[2], window)
            return weights.at((at[0], *taps, channel, at[1]))

        def element(at: Shape) -> Expr:
            channel, *taps = unflatten(at[2], window)
            return _input(conv, at[0], at[1] * conv.depth + channel, at[3:], tuple(taps))

        batch, terms = (images, conv.groups), product(window)
        unfolded = conv.left.rearranged((*batch, terms, *image), element)
        is_plain = all(w.reach == w.stride == 1 for w in conv.windows) and not conv.is_padded
        if rank > 1 and not is_plain:  # Packing would have to gather across the ends of the rows.
            unfolded = plan.stored(unfolded, range(3 + rank))
        right = unfolded.rearranged(
            (*batch, terms, product(image)),
            lambda at: unfolded.at((*at[:3], *unflatten(at[3], image))),
        )
        left = weights.rearranged((conv.groups, conv.widths[0], terms), weight)
        return cls(conv.steps, left, (right,), batch, (conv.widths[0],))

    @property
    def depth_axis(self) -> int:
        return 2

    def left_at(self, taps: Shape, k: Size) -> Expr:
        return self.left.at((self.batch_position[1], *self.row_position, k))

    def output_position(self, column: Size) -> Shape:
        image, group = self.batch_position
        channel = group * self.row_shape[0] + self.row_position[0]
        return image, channel, *unflatten(column, self.step.output.shape[2:])
