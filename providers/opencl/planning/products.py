"""Plans matrix products."""

from dataclasses import dataclass

from mortise.compiler.dtypes import U32
from mortise.compiler.ir import anchors
from mortise.compiler.ir.quantised_anchors import QuantisedMatMul
from mortise.compiler.ir.scalar import Expr, Result
from mortise.compiler.routines.planner import origins_of
from mortise.compiler.schedule.layout import ArenaBuffer, Binding
from mortise.compiler.schedule.loops import LoopNest
from mortise.compiler.schedule.steps import Reduction, Step
from mortise.compiler.sizes.indexing import Shape, dense_strides, flatten, unflatten
from mortise.compiler.sizes.symbolic import Index, Size, minimum, product
from mortise.providers.opencl.kernels.configs import (
    MOST_PARTIAL_SUMS,
    Config,
    TeamConfig,
    TileConfig,
)
from mortise.providers.opencl.kernels.gemm import Axes, TiledGemm
from mortise.providers.opencl.kernels.group import reads_of, step_along
from mortise.providers.opencl.kernels.packed_bytes import WORD, dot, sum_type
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


def axes_of(*shapes: Shape) -> tuple[Axes, list[Shape]]:
    """One index for each group of axes, in the order of `Axes`, and the position in each group."""
    indices = [Index(number, product(shape)) for number, shape in enumerate(shapes)]
    return Axes(*indices), list(map(unflatten, indices, shapes))


@dataclass(frozen=True)
class Product:
    """`step` at `position`, with its anchor the sum of `left * right`."""

    plan: OpenCLPlan
    step: Step
    axes: Axes
    left: Expr
    right: Expr
    position: Shape
    direct: tuple[tuple[Index, ...], Expr] | None = None
    """The indices and the term of the same sum in a form that is better without tiles."""

    def add(self) -> None:
        axes = self.axes
        reads = reads_of(Binding(self.plan.layout)(self.right))
        strided = bool(reads) and step_along(reads[0], axes.column) < step_along(
            reads[0], axes.depth
        )
        length = axes.tap.extent * axes.depth.extent * (WORD if self.left.dtype == U32 else 1)
        self.plan.add(
            *("product", self.launches, origins_of(self.step), 2 * self._outputs * length),
            rows=axes.row.extent,
            columns=axes.column.extent,
            length=length,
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
        body = bind(self.step.at(self.position))
        target = bind.element(self.step.output, self.position)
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
        room = dtype.itemsize * minimum(config.splits * self._outputs, MOST_PARTIAL_SUMS)
        offset = flatten(indices, dense_strides([index.extent for index in indices]))
        part = bind.read(ArenaBuffer(room), dtype, offset)
        first = TiledGemm(config, axes, *factors, Result(0, dtype, indices), part)
        total = LoopNest(outer, (split,), (Reduction("add", part),), body, target).normalised()
        teams = TeamConfig(min(_FINISHING_GROUP, config.group))
        return [bind.launch(first), *nest_launches(total, bind, teams)]


def plan_matmul(plan: OpenCLPlan, step: Step, form: anchors.MatMul | QuantisedMatMul) -> None:
    shape = step.output.shape
    plan.layout.store(step.output, None, half=True)
    # Leading axes that the right side does not depend on are just more rows.
    right = step.operands[1]
    leading = range(len(shape) - 1)
    batch_axes = [n for n in leading[:-1] if right.output.position[n] in right.body.indices]
    row_axes = [axis for axis in leading if axis not in batch_axes]
    batch_shape, row_shape = (tuple(shape[n] for n in group) for group in (batch_axes, row_axes))

    def merged(batch: Shape, row: Shape) -> Shape:
        at = dict(zip(batch_axes + row_axes, batch + row, strict=True))
        return tuple(at[axis] for axis in leading)

    matrix = right.rearranged(
        (*batch_shape, *right.output.shape[-2:]),
        lambda at: right.at((*merged(at[:-2], (0,) * len(row_axes))[:-1], *at[-2:])),
    )
    left = operand(plan, step.operands[0])
    length = left.output.shape[-1]
    width = factor_width(left.output.dtype, length)
    right = right_factors(plan, matrix, width) if width > 1 else operand(plan, matrix)
    axes, (batch, row, (column,), _, (depth,)) = axes_of(
        batch_shape, row_shape, shape[-1:], (), (length // width,)
    )
    at = merged(batch, row)
    factor = left_factor(plan, lambda term: left.at((*at, term)), depth, width)
    Product(
        plan, step, axes, factor, widened(right.at((*batch, depth, column))), (*at, column)
    ).add()
