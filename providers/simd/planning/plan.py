"""A plan under construction: the launches so far, and where their tensors lie."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.schedule.layout import Binding, Buffer, Layout
from mortise.compiler.schedule.loops import loop_nest
from mortise.compiler.schedule.partial_sums import split_reductions
from mortise.compiler.schedule.plan import LaunchPlan
from mortise.compiler.schedule.steps import Step
from mortise.compiler.schedule.tables import with_channels_last, with_tables
from mortise.compiler.sizes.symbolic import Size
from mortise.providers.simd.kernels.loops import VectorLoops
from mortise.providers.simd.kernels.task import SimdKernel
from mortise.providers.simd.kernels.transposing import BlockTranspose
from mortise.providers.simd.native.memory import Slabs
from mortise.providers.simd.native.target import Target


@dataclass(frozen=True)
class SimdLaunch:
    kernel: SimdKernel
    buffers: list[Buffer]
    check_messages: list[str]
    origins: tuple[str, ...]
    flops: Size = 0
    is_needed: Size = 1
    """It is 0 in the runs that skip the launch, and otherwise 1."""
    repeats: Size = 1
    """Roughly how often the loops around it run it."""
    keeps_alive: Sequence[Buffer] = ()
    """Buffers that it does not touch, but that no other may share memory with at this point."""
    starts: Mapping[Size, Size] = field(default_factory=dict)


@dataclass(frozen=True)
class SimdOptions:
    optimise: bool
    winograd: bool
    bfloat16: bool
    threads: int = 1
    """The plan suits so many best, but runs on any number, with the same bits."""

    @property
    def has_many_threads(self) -> bool:
        """Whether threads are likely to outnumber a layer's panels, and so to share weights."""
        return self.threads >= 4


class SimdPlan(LaunchPlan):
    def __init__(self, layout: Layout, target: Target, slabs: Slabs, options: SimdOptions) -> None:
        self.layout, self.target, self.slabs, self.options = layout, target, slabs, options
        self.launches: list[SimdLaunch] = []
        self.packed_lefts: dict[object, Buffer] = {}
        """What `PackA` has made so far, since several products may share a left operand."""

    def launch(
        self, describe: Callable[[Binding], SimdKernel], origins: Sequence[str], flops: Size = 0
    ) -> None:
        bind = Binding(self.layout)
        kernel = describe(bind)
        names = tuple(dict.fromkeys(origins))
        self.launches.append(
            SimdLaunch(
                kernel, bind.buffers, bind.check_messages, names, flops, starts=bind.starts.values
            )
        )

    @contextmanager
    def only_if(self, flag: Size) -> Iterator[None]:
        """The block's launches are skipped in the runs in which the flag is 0."""
        first = len(self.launches)
        yield
        if flag != 1:
            self.launches[first:] = (
                replace(x, is_needed=flag * x.is_needed) for x in self.launches[first:]
            )

    def compute(self, step: Step, order: Sequence[int] | None = None) -> Tensor:
        self.layout.place(step.output, self.layout.natural_order(step) if order is None else order)
        bind = Binding(self.layout)
        step = with_channels_last(step, self.layout, self.stored)
        whole = loop_nest(with_tables(step, self.stored), bind)
        origins, lanes = tuple(dict.fromkeys(step.origins)), self.target.lanes
        for nest in split_reductions(whole, bind):
            kernel = BlockTranspose.of(nest, lanes) or VectorLoops(nest, lanes)
            self.launches.append(
                SimdLaunch(
                    kernel, bind.buffers, bind.check_messages, origins, starts=bind.starts.values
                )
            )
        return step.output
