"""Schedules matrix products, and convolutions as implicit GEMMs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_
from typing import NamedTuple

from mortise.compiler.dtypes import F16, F32, U32
from mortise.compiler.ir.scalar import Expr, Result, size_value, substitute, when
from mortise.compiler.problems.convolution import FEW_CHANNELS, ConvProblem
from mortise.compiler.problems.gemm import GemmProblem, MatMulProblem
from mortise.compiler.problems.k_groups import word_of
from mortise.compiler.schedule.layout import ArenaBuffer, Binding
from mortise.compiler.schedule.loops import LoopNest
from mortise.compiler.schedule.steps import Reduction
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import Shape, dense_strides, flatten, unflatten
from mortise.compiler.sizes.symbolic import Index, Size, minimum, product
from mortise.providers.opencl.driver.features import HALF_ARITHMETIC, IMAGES, INTEGER_DOT
from mortise.providers.opencl.kernels import configs
from mortise.providers.opencl.kernels.configs import (
    Config,
    ImageConfig,
    RegisterConfig,
    TeamConfig,
    TileConfig,
)
from mortise.providers.opencl.kernels.gemm import Axes, Product, TiledGemm
from mortise.providers.opencl.kernels.group import LANES, reads_of, step_along
from mortise.providers.opencl.kernels.packed_bytes import Multiplier
from mortise.providers.opencl.kernels.register_gemm import RegisterGemm
from mortise.providers.opencl.planning.binding import DeviceBinding, OpenCLLaunch
from mortise.providers.opencl.planning.operands import (
    factor_width,
    left_factor,
    operand,
    right_factors,
    widened,
)
from mortise.providers.opencl.planning.plan import OpenCLPlan, nest_launches

_SMALL_GROUP = 64
"""For the launches around a product. They have few outputs, which small groups spread best."""
_MOST_MASKED_TAPS = 16
_FEWEST_TURNS = 1.5
"""A slice with fewer chunks than this would spend more on adding the parts than it saves."""


def axes_of(problem: GemmProblem, taps: Shape, depth: Shape) -> Axes:
    extents = problem.widths[0], product(taps), product(depth)
    return Axes(problem.batch, problem.row, *(Index(n, x) for n, x in enumerate(extents, 2)))


class Factors(NamedTuple):
    """One way to write a product's sum."""

    axes: Axes
    left: Expr
    right: Expr
    scales: tuple[Expr, Expr] | None = None
    """As in `Product`. They change every `block` steps of the depth."""
    block: int = 0
    prepare: Callable[[int], list[OpenCLLaunch]] = lambda group: []
    """The launches that have to come first, for a size of work-group."""


@dataclass(frozen=True)
class GemmSchedule:
    """The launches for a product, in each of the ways that the tuner can choose."""

    plan: OpenCLPlan
    problem: GemmProblem
    factors: Factors
    direct: tuple[tuple[Index, ...], Expr] | None = None
    """The indices and the term of the same sum in a form that is better for teams."""
    in_bytes: Factors | None = None
    """A form that is better for tiles in local memory."""

    @property
    def axes(self) -> Axes:
        return self.factors.axes

    def add(self) -> None:
        axes = self.axes
        reads = reads_of(Binding(self.plan.layout)(self.factors.right))
        strided = any(step_along(x, axes.column) < step_along(x, axes.depth) for x in reads[:1])
        self.plan.add(
            "product",
            self.launches,
            self.problem.step.all_origins,
            self.problem.flops,
            rows=axes.row.extent,
            columns=axes.column.extent,
            length=product(self.problem.tap_shape) * self.problem.depth,
            outputs=self._outputs,
            strided=int(strided),
        )

    @property
    def _outer(self) -> tuple[Index, ...]:
        return self.axes.batch, self.axes.row, self.axes.column

    @property
    def _outputs(self) -> Size:
        return product(index.extent for index in self._outer)

    def launches(self, config: Config) -> list[OpenCLLaunch]:
        bind = DeviceBinding(self.plan.layout)
        if isinstance(config, TileConfig):
            # A product that has to share out its sums is too small to pay for more launches.
            is_whole = config.splits == config.slices == 1
            factors = self.in_bytes if self.in_bytes and is_whole else self.factors
            tile = replace(config, depth=min(config.depth, factors.block or config.depth))
            first = factors.prepare(min(_SMALL_GROUP, config.group))
            return first + self._tiled(tile, self._bound(factors, bind), bind)
        bound, axes = self._bound(self.factors, bind), self.axes
        if isinstance(config, RegisterConfig):
            images = self._images(bound, bind) if isinstance(config, ImageConfig) else frozenset()
            return [bind.launch(RegisterGemm(config, bound), images)]
        # With a row or two, nothing is worth sharing.
        plain = (axes.tap, axes.depth), bound.multiplier.term(bound.left, bound.right)
        inner, term = self.direct or plain
        total = Reduction("add", bind(term) if self.direct else term)
        nest = LoopNest(self._outer, inner, (total,), bound.body, bound.target)
        return nest_launches(nest.normalised(), bind, config)

    def _bound(self, factors: Factors, bind: DeviceBinding) -> Product:
        axes, left, right, scales = factors[:4]
        uploads, features = self.plan.uploads, self.plan.uploads.context.info.feature_names
        step, position = self.problem.step, self.problem.output_position(axes.column)
        body, target = bind(step.at(position)), bind.element(step.output, position)
        multiplier = Multiplier(left.dtype == U32, INTEGER_DOT in features, bool(scales))
        in_halves = uploads.multiplies_fp16 and HALF_ARITHMETIC in features and left.dtype == F32
        units = scales and (bind(scales[0]), bind(scales[1]))
        return Product(axes, bind(left), bind(right), multiplier, body, target, in_halves, units)

    def _images(self, bound: Product, bind: DeviceBinding) -> frozenset[int]:
        """The slot of the right side, if that is float weights which fill an image's pixels."""
        info, right = self.plan.uploads.context.info, bound.operands[1]
        reads = reads_of(right.element)
        # The caller's allocator may give sub-buffers, over which drivers make no images.
        has_images = IMAGES in info.feature_names and self.plan.uploads.allocator is None
        if not has_images or len(reads) != 1 or reads[0].dtype != F32:
            return frozenset()
        block = self.plan.uploads.block_of(buffer := bind.buffers[reads[0].slot])
        pixel = LANES * (F16 if buffer in self.plan.layout.fp16_buffers else F32).itemsize
        fits = block and block.nbytes % pixel == 0 and block.nbytes // pixel <= info.largest_image
        return frozenset([reads[0].slot] if fits and right.lanes == LANES else [])

    def _tiled(self, tile: TileConfig, bound: Product, bind: DeviceBinding) -> list[OpenCLLaunch]:
        if isinstance(chunks := TiledGemm(tile, bound).chunks, int):
            most = max(int(chunks / (tile.splits * _FEWEST_TURNS)), 1)
            tile = replace(tile, slices=min(tile.slices, 1 << most.bit_length() - 1))
        if tile.splits == 1:
            return [bind.launch(TiledGemm(tile, bound))]

        # The parts meet in a second launch, in a fixed order, which atomic adds would not keep.
        split, dtype, outer = bound.axes.split(tile.splits), bound.sum_type, self._outer
        indices = (split, *outer)
        room = dtype.itemsize * minimum(tile.splits * self._outputs, configs.MOST_PARTIAL_SUMS)
        offset = flatten(indices, dense_strides([index.extent for index in indices]))
        part = bind.read(ArenaBuffer(room), dtype, offset)
        first = TiledGemm(tile, replace(bound, body=Result(0, dtype, indices), target=part))
        total = LoopNest(outer, (split,), (Reduction("add", part),), bound.body, bound.target)
        teams = TeamConfig(min(_SMALL_GROUP, tile.group))
        return [bind.launch(first), *nest_launches(total.normalised(), bind, teams)]


def plan_matmul(plan: OpenCLPlan, problem: MatMulProblem) -> None:
    """Siblings of one width run as a batch, which fills more of a GPU than each would alone."""
    problem = replace(problem, left=operand(plan, problem.left))
    for group in problem.split_by(lambda step: (step.output.shape, step.output.dtype)):
        outputs = [step.output for step in group.steps]
        if len(outputs) > 1 and plan.layout.can_stack(outputs):
            plan.layout.stack(outputs, (batched := group.as_batch()).step.output)
            plan_gemm(plan, batched)
            continue
        for single in group.split_by(lambda step: step.output):
            plan_gemm(plan, single)


def _by_mask(is_inside: Expr, axes: Axes) -> Expr:
    """The test for padding, as a mask with a bit for each tap. A row needs one register for it."""
    taps = axes.tap.extent
    if not isinstance(taps, int) or taps > _MOST_MASKED_TAPS:
        return is_inside
    if axes.tap not in is_inside.indices or axes.depth in is_inside.indices:
        return is_inside
    bits = (substitute(is_inside, [axes.tap], [n]).cast(U32) << n for n in range(taps))
    mask: Expr = reduce(or_, bits)
    return ((mask >> size_value(axes.tap).cast(U32)) & 1).differs(0)


def plan_gemm(plan: OpenCLPlan, problem: GemmProblem) -> None:
    plan.layout.store(problem.step.output, problem.axis_order, half=True)
    width = factor_width(problem.dtype, problem.depth)
    terms = *problem.tap_shape, problem.depth // width
    # A few channels would leave a panel mostly empty, so it then takes several taps.
    cut = 0 if estimate(terms[-1]) <= FEW_CHANNELS else len(problem.tap_shape)
    axes = axes_of(problem, terms[:cut], terms[cut:])
    place = *unflatten(axes.tap, terms[:cut]), *unflatten(axes.depth, terms[cut:])
    left = left_factor(plan, partial(problem.left_at, place[:-1]), place[-1], width)
    if isinstance(problem, ConvProblem):
        padding = widened(word_of([problem.padding] * width))
        left = when(_by_mask(problem.is_inside(place[:-1]), axes), left, padding)
    (matrix,) = problem.rights
    # Only a plain matrix is read as the file has it. Stacked siblings are a `when`.
    is_rearranged = width > 1 or problem.tap_shape or matrix.body.operation == "when"
    matrix = right_factors(plan, matrix, width) if is_rearranged else operand(plan, matrix)
    right = widened(matrix.at((*problem.batch_position, *place, axes.column)))
    GemmSchedule(plan, problem, Factors(axes, left, right)).add()
