"""Schedules matrix products, and convolutions as implicit GEMMs."""

from dataclasses import dataclass, replace
from functools import partial

from mortise.compiler.ir.scalar import Expr, Result, when
from mortise.compiler.problems.convolution import FEW_CHANNELS, ConvProblem
from mortise.compiler.problems.gemm import GemmProblem, MatMulProblem
from mortise.compiler.problems.k_groups import word_of
from mortise.compiler.schedule.layout import ArenaBuffer, Binding
from mortise.compiler.schedule.loops import LoopNest
from mortise.compiler.schedule.steps import Reduction
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import Shape, dense_strides, flatten, unflatten
from mortise.compiler.sizes.symbolic import Index, Size, minimum, product
from mortise.providers.opencl.kernels import configs
from mortise.providers.opencl.kernels.configs import Config, TeamConfig, TileConfig
from mortise.providers.opencl.kernels.gemm import Axes, TiledGemm
from mortise.providers.opencl.kernels.group import reads_of, step_along
from mortise.providers.opencl.kernels.packed_bytes import dot, sum_type
from mortise.providers.opencl.planning.binding import DeviceBinding, OpenCLLaunch
from mortise.providers.opencl.planning.operands import (
    factor_width,
    left_factor,
    operand,
    right_factors,
    widened,
)
from mortise.providers.opencl.planning.plan import OpenCLPlan, nest_launches

_FINISHING_GROUP = 64
"""A split product has few outputs, so small groups spread them best."""


def axes_of(problem: GemmProblem, taps: Shape, depth: Shape) -> Axes:
    extents = problem.widths[0], product(taps), product(depth)
    return Axes(problem.batch, problem.row, *(Index(n, x) for n, x in enumerate(extents, 2)))


@dataclass(frozen=True)
class GemmSchedule:
    """The launches for the sum of `left * right`, in each of the ways that the tuner can choose."""

    plan: OpenCLPlan
    problem: GemmProblem
    axes: Axes
    left: Expr
    right: Expr
    direct: tuple[tuple[Index, ...], Expr] | None = None
    """The indices and the term of the same sum in a form that is better without tiles."""

    def add(self) -> None:
        axes = self.axes
        reads = reads_of(Binding(self.plan.layout)(self.right))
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
        axes, bind, outer = self.axes, DeviceBinding(self.plan.layout), self._outer
        step, position = self.problem.step, self.problem.output_position(axes.column)
        body, target = bind(step.at(position)), bind.element(step.output, position)
        if not isinstance(config, TileConfig):  # With a row or two, nothing is worth sharing.
            inner, term = self.direct or ((axes.tap, axes.depth), dot(self.left, self.right))
            nest = LoopNest(outer, inner, (Reduction("add", bind(term)),), body, target)
            return nest_launches(nest.normalised(), bind, config)
        factors = bind(self.left), bind(self.right)
        if config.splits == 1:
            return [bind.launch(TiledGemm(config, axes, *factors, body, target))]
        # The parts meet in a second launch, in a fixed order, which atomic adds would not keep.
        split, dtype = axes.split(config.splits), sum_type(self.left.dtype)
        indices = (split, *outer)
        room = dtype.itemsize * minimum(config.splits * self._outputs, configs.MOST_PARTIAL_SUMS)
        offset = flatten(indices, dense_strides([index.extent for index in indices]))
        part = bind.read(ArenaBuffer(room), dtype, offset)
        first = TiledGemm(config, axes, *factors, Result(0, dtype, indices), part)
        total = LoopNest(outer, (split,), (Reduction("add", part),), body, target).normalised()
        teams = TeamConfig(min(_FINISHING_GROUP, config.group))
        return [bind.launch(first), *nest_launches(total, bind, teams)]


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
        left = when(problem.is_inside(place[:-1]), left, padding)
    (matrix,) = problem.rights
    # Only a plain matrix is read as the file has it. Stacked siblings are a `when`.
    is_rearranged = width > 1 or problem.tap_shape or matrix.body.operation == "when"
    matrix = right_factors(plan, matrix, width) if is_rearranged else operand(plan, matrix)
    right = widened(matrix.at((*problem.batch_position, *place, axes.column)))
    GemmSchedule(plan, problem, axes, left, right).add()
