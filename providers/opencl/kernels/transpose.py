"""A map that reads along one axis and writes along another. A square of it turns in local memory,
so that both its loads and its stores are coalesced."""

from dataclasses import dataclass

from mortise.compiler.dtypes import BOOL
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.routines.work_group import unravel
from mortise.compiler.schedule.loops import LoopNest
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.symbolic import Index, Size, ceil_div
from mortise.providers.opencl.kernels import group
from mortise.providers.opencl.kernels.configs import TransposeConfig
from mortise.providers.opencl.kernels.group import LANES, OpenCLKernel, WorkGroupBuilder
from mortise.providers.opencl.kernels.panels import Operand, Panel

_SHORTEST_SIDE = 16
"""A shorter axis would leave most of a square empty, and wastes little of a cache line anyway."""


def transposed_axis(nest: LoopNest) -> Index | None:
    """The index along which the largest source lies, if the target lies along another."""
    reads = group.reads_of(nest.body)
    if nest.inner or len(nest.outer) < 2 or not reads or nest.body.dtype == BOOL:
        return None
    written = nest.outer[-1]
    read = min(reversed(nest.outer), key=lambda index: group.step_along(reads[0], index))
    long = all(estimate(index.extent) >= _SHORTEST_SIDE for index in (read, written))
    return read if long and read is not written and written in reads[0].indices else None


@dataclass(frozen=True)
class LocalTranspose(OpenCLKernel):
    nest: LoopNest
    read: Index
    config: TransposeConfig

    @property
    def _others(self) -> list[Index]:
        return [index for index in self.nest.outer[:-1] if index is not self.read]

    @property
    def grid(self) -> list[Size]:
        squares = [ceil_div(i.extent, self.config.side) for i in (self.read, self.nest.outer[-1])]
        return [*(index.extent for index in self._others), *squares]

    @property
    def group_cost(self) -> Size:
        return self.config.side**2 * group.cost_of(self.nest.body, self.nest.target)

    def emit(self, k: WorkGroupBuilder) -> None:
        nest, side, written = self.nest, self.config.side, self.nest.outer[-1]
        *others, down, along = k.group_position(self.grid)
        emitter = Emitter(k).at(dict(zip(self._others, others, strict=True)))
        panel = Panel(k, Operand(nest.body, written, self.read), (side, side))
        panel.move(emitter, along * side)
        panel.fetch({}, down * side)
        panel.share()
        k.barrier()
        with k.loop(k.local_id, side * side) as number:
            line, place = unravel(number, (side, side))
            y, x = down * side + line, along * side + place
            with k.below(y, k.size(self.read.extent)), k.below(x, k.size(written.extent)):
                value = panel.shared.line(*unravel(line, (0, LANES))).load(place)
                emitter.at({self.read: y, written: x}).store(nest.target, value)
