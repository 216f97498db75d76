"""Packs the left operand of a GEMM whose micro-kernel cannot read it in place."""

from dataclasses import dataclass

from mortise.compiler.dtypes import U8, working_type
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Expr
from mortise.compiler.kernel.builder import Int
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.sizes.symbolic import Index, Size, ceil_div
from mortise.providers.simd.kernels.loops import split
from mortise.providers.simd.kernels.task import TaskBuilder, cost_of
from mortise.providers.simd.microkernels.interface import MicroKernel

_PACKING_COST = 16


@dataclass(frozen=True)
class PackA:
    """A unit is a row. Its last step is filled up with zeros."""

    micro: MicroKernel
    batch: Index
    row: Index
    depth: Index
    element: Expr
    out_slot: int

    @property
    def units(self) -> Size:
        return self.batch.extent * self.row.extent

    @property
    def unit_cost(self) -> Size:
        vectors = ceil_div(self.depth.extent, self.micro.lanes)
        return vectors * (cost_of(self.element) + _PACKING_COST)

    def emit(self, k: TaskBuilder) -> None:
        with k.loop(k.first, k.last) as unit:
            batch, row = split(unit, k.size(self.row.extent))
            self.pack_row(k, Emitter(k).at({self.batch: batch, self.row: row}), batch, row)

    def pack_row(self, k: TaskBuilder, at: Emitter, batch: Int, row: Int) -> None:
        """Packs the row that `at` points to, into the place of the given one."""
        micro, steps = self.micro, ceil_div(self.depth.extent, self.micro.k_group)
        lanes, dtype = min(k.lanes, micro.k_group), working_type(self.element.dtype)
        elements = k.scratch(dtype, steps * micro.k_group + k.lanes)

        def evaluate(at: Emitter, done: Int) -> None:
            value = at.value(self.element).splat(k.lanes)
            elements.store(done, value if at.mask is None else where(at.mask, value, 0))

        last_step = elements.at(k.size((steps - 1) * micro.k_group))
        with k.loop(0, micro.k_group, lanes) as done:
            last_step.store(done, k.value(0, dtype, lanes))
        k.each_vector(at, self.depth, 0, k.size(self.depth.extent), evaluate)
        tile, within = split(k.value(row), micro.mr)
        tile += batch * k.size(ceil_div(self.row.extent, micro.mr))
        with k.loop(0, k.size(steps)) as step:
            number = (tile * k.size(steps) + step) * micro.mr + within
            to = k.buffer(self.out_slot, U8).at(number * micro.a_step_bytes)
            micro.pack_a(k, elements.at(step * micro.k_group), to, within)
