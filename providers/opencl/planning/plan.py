"""A plan under construction: for each step, the launches that each variant of its kernel needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from mortise.compiler.dtypes import F32, I32
from mortise.compiler.ir.scalar import Result, constant
from mortise.compiler.ir.tensor import Form, Tensor, identity_of
from mortise.compiler.schedule.layout import Binding, Buffer, View
from mortise.compiler.schedule.loops import LoopNest, loop_nest
from mortise.compiler.schedule.partial_sums import split_reductions
from mortise.compiler.schedule.plan import LaunchPlan
from mortise.compiler.schedule.steps import StageIR, Step
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import Shape, dense_strides
from mortise.compiler.sizes.symbolic import Size, product
from mortise.providers.opencl.kernels.configs import Config, TeamConfig, TransposeConfig
from mortise.providers.opencl.kernels.group import OpenCLKernel
from mortise.providers.opencl.kernels.loops import GridLoops, has_strided_rows, passes_of
from mortise.providers.opencl.kernels.transpose import LocalTranspose, transposed_axis
from mortise.providers.opencl.planning.binding import DeviceBinding, DeviceLayout, OpenCLLaunch
from mortise.providers.opencl.planning.weights import Uploads

_SHORTEST_ATOMIC = 1 << 13
"""One work-group is soon done with fewer terms."""
_MOST_ATOMIC_RESULTS = 4
_PAGE = 256
"""One launch prepares this many integers for the atomic reductions that follow."""


@dataclass(frozen=True, eq=False)
class TunableOp:
    """One piece of work, and the ways to do it."""

    operation: str
    launches: Callable[[Config], list[OpenCLLaunch]]
    origins: tuple[str, ...]
    problem: Mapping[str, Size] = field(default_factory=dict)
    """The sizes that the choice of a variant depends on."""
    flops: Size = 0
    is_needed: Size = 1
    """It is 0 in the runs that skip the work, and otherwise 1."""


class OpenCLPlan(LaunchPlan):
    def __init__(self, ir: StageIR, uploads: Uploads, pitches: Sequence[Shape | None] = ()) -> None:
        self.uploads = uploads
        self.layout = DeviceLayout(ir, pitches, uploads.stores_fp16)
        self.ops: list[TunableOp] = []
        self._page: tuple[Buffer | None, int] = None, 0
        """The latest memory for atomic reductions, and how much of it is taken."""

    def launch(self, describe: Callable[[Binding], OpenCLKernel]) -> OpenCLLaunch:
        bind = DeviceBinding(self.layout)
        return bind.launch(describe(bind))

    def add(
        self,
        operation: str,
        launches: Callable[[Config], list[OpenCLLaunch]],
        origins: Sequence[str],
        flops: Size = 0,
        **problem: Size,
    ) -> None:
        nodes = tuple(dict.fromkeys(origins))
        self.ops.append(TunableOp(operation, launches, nodes, problem, flops))

    def compute(self, step: Step, order: Sequence[int] | None = None) -> Tensor:
        layout = self.layout
        if _suits_atomics(step) and layout.is_free(step.output):
            self._reduce_atomically(step)
            return step.output
        sources = [x.tensor for x in step.loads if x.tensor.size == step.output.size]
        half = step.output.dtype == F32 and any(map(layout.is_fp16, sources))
        layout.store(step.output, layout.natural_order(step) if order is None else order, half=half)
        bind = DeviceBinding(layout)
        for nest in split_reductions(loop_nest(step, bind), bind):
            self._add_nest(nest, bind, step.origins)
        return step.output

    def _reduce_atomically(self, step: Step) -> None:
        """Work-groups combine their results in memory that holds the identity beforehand."""
        count, buffer, used = estimate(step.output.size), *self._page
        if buffer is None or used + count > _PAGE:
            page = Tensor((_PAGE,), I32, Form())
            self.compute(Step(page, constant(identity_of("maximum", I32), I32)))
            buffer, used = self.layout.place(page).buffer, 0
        self._page = buffer, used + count
        self.layout.lay(step.output, View(buffer, dense_strides(step.output.shape), used))
        bind = DeviceBinding(self.layout)
        nest = loop_nest(step, bind)

        def launches(config: Config) -> list[OpenCLLaunch]:
            teams = TeamConfig(config.group, config.group)
            return [bind.launch(GridLoops(nest, teams, is_atomic=True))]

        # Like a map, it has only the size of its groups to choose.
        terms = product(index.extent for index in nest.outer + nest.inner)
        self.add("map", launches, step.origins, outputs=terms, strided=0)

    def _add_nest(self, nest: LoopNest, bind: DeviceBinding, origins: Sequence[str]) -> None:
        launches = partial(nest_launches, nest, bind)
        rows, length = (product(i.extent for i in indices) for indices in (nest.outer, nest.inner))
        if nest.inner:
            shape = {"strided": int(has_strided_rows(nest)), "passes": passes_of(nest)}
            self.add("reduction", launches, origins, outputs=rows, length=length, **shape)
        else:
            strided = int(transposed_axis(nest) is not None)
            self.add("map", launches, origins, outputs=rows, strided=strided)


def _suits_atomics(step: Step) -> bool:
    """Whether it is the maximum of many integers, which the order cannot change."""
    is_bare = len(step.reductions) == 1 and isinstance(step.body, Result)
    if not is_bare or step.output.dtype != I32 or not isinstance(step.output.size, int):
        return False
    is_long = estimate(product(index.extent for index in step.inner)) >= _SHORTEST_ATOMIC
    return (
        step.reductions[0].combine == "maximum"
        and is_long
        and step.output.size <= _MOST_ATOMIC_RESULTS
    )


def nest_launches(nest: LoopNest, bind: DeviceBinding, config: Config) -> list[OpenCLLaunch]:
    """Choices that make no difference to this nest are dropped, so that equal kernels are one."""
    if isinstance(config, TransposeConfig) and (read := transposed_axis(nest)):
        return [bind.launch(LocalTranspose(nest, read, config))]
    if not isinstance(config, TeamConfig) or not nest.inner:
        return [bind.launch(GridLoops(nest, TeamConfig(config.group)))]
    held = config.held if passes_of(nest) > 1 else 1
    return [bind.launch(GridLoops(nest, TeamConfig(config.group, config.team, held)))]
