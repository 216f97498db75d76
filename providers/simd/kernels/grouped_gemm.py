"""The GEMM of a mixture of experts. Its batches are groups of rows, whose lengths are data.

A group is cut into blocks. A thread copies a block's rows into its scratch memory, and multiplies
them by that group's panels, so the weights of a group without rows are never read.

The number of units cannot depend on data, so each row counts as one unit for each panel. A block of
n rows does one panel at every n-th of its units, which makes equal ranges of units equal work.
"""

from dataclasses import dataclass
from functools import cached_property

from mortise.compiler.dtypes import F32, U8
from mortise.compiler.ir.scalar import Expr
from mortise.compiler.kernel.builder import Int, Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.problems.k_groups import WORD
from mortise.compiler.sizes.symbolic import Index, Size, maximum, minimum
from mortise.providers.simd.kernels.gemm import Gemm, RowBlock
from mortise.providers.simd.kernels.pack_a import PackA
from mortise.providers.simd.kernels.task import TaskBuilder

ROWS_SLOT = -1
"""The scratch buffer that holds a block's rows."""

_FEWEST_TILES, _MOST_TILES = 16, 48
"""A block is cut to fit into L2, within these limits. Each block fetches all its weights again."""


@dataclass(frozen=True, kw_only=True)
class GroupedGemm(Gemm):
    group: Expr
    """The batch of `row`."""
    depth: Index
    left: Expr
    """The element of A at `row` and `depth`."""

    @cached_property
    def _is_b_resident(self) -> bool:
        return False

    @property
    def _row_bytes(self) -> Size:
        return self.step.extent * self.micro.a_step_bytes

    @cached_property
    def _mc(self) -> Size:
        cached = self.micro.caches.operand_block // (self.micro.mr * self._row_bytes)
        return maximum(minimum(cached, _MOST_TILES), _FEWEST_TILES) * self.micro.mr

    @property
    def units(self) -> Size:
        return self.row.extent * self._panels

    @property
    def unit_cost(self) -> Size:
        return self.micro.vectors * self._row_bytes // WORD

    def emit(self, k: TaskBuilder) -> None:
        k.needs_loop_passes = False
        panels, unit = k.size(self._panels), k.variable(k.first)
        rows = k.scratch(U8, self._mc * self._row_bytes)
        with k.forever():
            k.leave_if(unit.value >= k.last)
            group, first, last = self._block_of(k, unit.value // panels)
            count, begin = last - first, first * panels
            end = k.last.minimum(last * panels)
            own = [(n - begin + count - 1) // count for n in (unit.value, end)]
            with k.loop(own[0], own[1]) as panel:
                k.scratch_buffers[ROWS_SLOT] = rows
                with k.once_for(first), k.loop(first, last) as row:
                    self._copy_row(k, row, row - first)
                k.scratch_buffers[ROWS_SLOT] = rows.at(-first * k.size(self._row_bytes))
                self._compute(k, RowBlock(group, panel, first, last), None)
            unit.value = end

    def _block_of(self, k: TaskBuilder, row: Value) -> tuple[Value, Value, Value]:
        """The row's group, and the first and the end of the rows of its block."""

        def group_of(number: Value) -> Value:
            return Emitter(k).at({self.row: number}).value(self.group)

        group, mc = group_of(row), k.size(self._mc)
        start, end = k.variable(row), k.variable(row)
        with k.forever():
            k.leave_if(start.value.equals(0))
            k.leave_if(group_of(start.value - 1).differs(group))
            start.value -= 1
        first = start.value + (row - start.value) // mc * mc
        with k.forever():
            end.value += 1
            k.leave_if(end.value >= k.min(first + mc, k.size(self.row.extent)))
            k.leave_if(group_of(end.value).differs(group))
        return group, first, end.value

    def _copy_row(self, k: TaskBuilder, row: Value, place: Value) -> None:
        at = Emitter(k).at({self.row: row})
        if self.micro.packs_a:
            packer = PackA(self.micro, self.batch, self.row, self.depth, self.left, ROWS_SLOT)
            packer.pack_row(k, at, 0, place)
            return
        depth = k.size(self.depth.extent)
        to = k.buffer(ROWS_SLOT, F32).at(place * depth)

        def copy(vector: Emitter, done: Int) -> None:
            to.store(done, vector.value(self.left).splat(k.lanes), vector.mask)

        k.each_vector(at, self.depth, 0, depth, copy)
