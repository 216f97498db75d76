"""A plan under construction: the launches so far, and what they need kept alive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mortise.compiler.ir.tensor import Form, Tensor
from mortise.compiler.schedule.layout import Binding, Buffer, Layout
from mortise.compiler.schedule.loops import loop_nest
from mortise.compiler.schedule.partial_sums import split_reductions
from mortise.compiler.schedule.steps import FusedGraph, Step
from mortise.compiler.schedule.tables import with_tables
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size
from mortise.providers.simd.kernels.loops import VectorLoops
from mortise.providers.simd.kernels.task import SimdKernel
from mortise.providers.simd.kernels.tile import Tile, tile_functions
from mortise.providers.simd.kernels.transposing import BlockTranspose
from mortise.providers.simd.microkernels.table import MicroKernelTable
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.memory import Slabs
from mortise.providers.simd.native.target import Target


@dataclass(frozen=True)
class SimdLaunch:
    kernel: SimdKernel
    buffers: list[Buffer]
    check_messages: list[str]
    origins: tuple[str, ...]
    flops: Size = 0


@dataclass(frozen=True)
class Choices:
    """What the planner may do, beyond the plainest kernels."""

    fusion: bool
    winograd: bool
    bfloat16: bool
    exact_nodes: frozenset[str]
    """The nodes that may not use Winograd's transforms, as a step's origins name them."""


class SimdPlan:
    def __init__(
        self,
        fused: FusedGraph,
        target: Target,
        slabs: Slabs,
        choices: Choices,
        pitches: Sequence[Shape | None] = (),
    ) -> None:
        self.target = target
        self.slabs = slabs
        self.choices = choices
        self.layout = Layout(fused, pitches)
        self.launches: list[SimdLaunch] = []

    def launch(
        self, describe: Callable[[Binding], SimdKernel], origins: Sequence[str], flops: Size = 0
    ) -> None:
        bind = Binding(self.layout)
        kernel = describe(bind)
        names = tuple(dict.fromkeys(origins))
        self.launches.append(SimdLaunch(kernel, bind.buffers, bind.check_messages, names, flops))

    def compute(self, step: Step, order: Sequence[int] | None = None) -> Tensor:
        """Launch a step that has no anchor. Its axes lie in `order`, or as its source's do."""
        self.layout.place(step.output, self.layout.natural_order(step) if order is None else order)
        bind = Binding(self.layout)
        whole = loop_nest(with_tables(step, self.stored), bind)
        origins = tuple(dict.fromkeys(step.origins))
        for nest in split_reductions(whole, bind):
            kernel = BlockTranspose.of(nest, self.target.lanes) or VectorLoops(
                nest, self.target.lanes
            )
            self.launches.append(SimdLaunch(kernel, bind.buffers, bind.check_messages, origins))
        return step.output

    def stored(self, step: Step, order: Sequence[int] | None = None) -> Step:
        """Launch an anchor's operand, and give the step that merely reads it."""
        # The operand's own tensor is a view, and reading that would reach past the copy.
        tensor = Tensor(step.output.shape, step.output.dtype, Form())
        self.compute(replace(step, output=tensor), order)
        return step.rearranged(tensor.shape, tensor.__getitem__)

    def tile_functions(self, tile: Tile) -> Buffer:
        return _TileTable(self.target, tile)


@dataclass(frozen=True)
class _TileTable(MicroKernelTable):
    target: Target
    tile: Tile

    @property
    def name(self) -> str:
        tile = self.tile
        kind = "pairs" if tile.paired else tile.weights.name
        return f"{kind}-{tile.rows}x{tile.width}{'-indirect' * tile.indirect}"

    def functions(self) -> list[NativeFunction]:
        return tile_functions(self.target, self.tile)
