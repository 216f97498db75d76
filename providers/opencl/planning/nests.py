"""The launches for a loop nest, in each variant."""

from collections.abc import Sequence
from dataclasses import replace

from mortise.compiler.dtypes import DType, working_type
from mortise.compiler.ir import scalar
from mortise.compiler.ir.scalar import Expr, Rewriter, at_least, walk, when
from mortise.compiler.ir.tensor import identity_of
from mortise.compiler.schedule.layout import ArenaBuffer
from mortise.compiler.schedule.loops import LoopNest
from mortise.compiler.schedule.steps import Reduction
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.formula import Index, ceil_div, minimum, product
from mortise.compiler.sizes.indexing import dense_strides, flatten
from mortise.providers.opencl.kernels.configs import MOST_PARTIAL_SUMS, Config, Square, Teams
from mortise.providers.opencl.kernels.loops import Loops, passes_of
from mortise.providers.opencl.kernels.transpose import Transpose, turned_axis
from mortise.providers.opencl.planning.binding import DeviceBinding, Launch

_FINISHING_GROUP = 64
"""What is split has few outputs, so small groups spread them best."""


def nest_launches(nest: LoopNest, bind: DeviceBinding, config: Config) -> list[Launch]:
    """Choices that make no difference to this nest are dropped, so that equal kernels are one."""
    if isinstance(config, Square) and (read := turned_axis(nest)):
        return [bind.launch(Transpose(nest, read, config))]
    if not isinstance(config, Teams) or not nest.inner:
        return [bind.launch(Loops(nest, Teams(config.group)))]
    if config.splits > 1 and _can_be_split(nest):
        return _split(nest, bind.copy(), config)
    held = config.held if passes_of(nest) > 1 else 1
    return [bind.launch(Loops(nest, Teams(config.group, config.team, held)))]


def partial_results(bind: DeviceBinding, dtype: DType, indices: Sequence[Index]) -> Expr:
    """Room for a split sum's parts. They meet in a second launch, in a fixed order, which atomic
    additions would not keep. A variant's limits see to it that they fit."""
    shape = [index.extent for index in indices]
    scratch = ArenaBuffer(dtype.itemsize * minimum(product(shape), MOST_PARTIAL_SUMS))
    return bind.read(scratch, dtype, flatten(indices, dense_strides(shape)))


def finishing(nest: LoopNest, bind: DeviceBinding, largest_group: int) -> Launch:
    return bind.launch(Loops(nest.normalised(), Teams(min(_FINISHING_GROUP, largest_group))))


def _can_be_split(nest: LoopNest) -> bool:
    """Whether the reductions are independent, and each row gives a single element."""
    bodies = walk(*(reduction.body for reduction in nest.reductions))
    chained = any(expr.operation == "result" for expr in bodies)
    return not chained and nest.target.indices.isdisjoint(nest.inner)


def _split(nest: LoopNest, bind: DeviceBinding, teams: Teams) -> list[Launch]:
    longest = max(nest.inner, key=lambda index: estimate(index.extent))
    number = len(nest.outer + nest.inner)
    part = Index(number, teams.splits)
    within = Index(number + 1, ceil_div(longest.extent, teams.splits))
    position = part * within.extent + within
    inner = tuple(within if index is longest else index for index in nest.inner)
    launches, totals, outer = [], [], (part, *nest.outer)
    for combine, body in nest.reductions:
        dtype = working_type(body.dtype)
        term = Rewriter({longest: position})(body).cast(dtype)
        term = when(at_least(longest.extent - 1, position), term, identity_of(combine, dtype))
        place = partial_results(bind, dtype, outer)
        first = LoopNest(
            outer, inner, (Reduction(combine, term),), scalar.result(0, dtype, outer), place
        )
        launches.append(bind.launch(Loops(first, Teams(teams.group, teams.team))))
        totals.append(Reduction(combine, place))
    return [
        *launches,
        finishing(replace(nest, inner=(part,), reductions=tuple(totals)), bind, teams.group),
    ]
