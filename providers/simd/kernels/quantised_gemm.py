"""The GEMM of quantised models, whose sums take little time beside their epilogues.

Several tiles therefore share one pass of the epilogue, which loads its scales once for all rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mortise.compiler.dtypes import I32
from mortise.compiler.ir.quantisation import rounding_of
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.problems.k_groups import WORD
from mortise.compiler.sizes.indexing import stride_along
from mortise.providers.simd.kernels.gemm import Gemm, GemmOutput, RowBlock
from mortise.providers.simd.kernels.requantisation import saturated_bytes, simplified_epilogue
from mortise.providers.simd.kernels.task import TaskBuilder
from mortise.providers.simd.microkernels.broadcast import BroadcastMicroKernel

SHORT_SUM = 16
"""Up to this many steps, a call and the trip through scratch cost more than they save."""

_Sums = Callable[[Sequence[Int]], Callable[[Value], list[Value]]]
"""For the vectors at these columns of a panel, a function from a row to its sums."""


@dataclass(frozen=True)
class QuantisedGemm(Gemm):
    tiles_per_epilogue = 6

    def _compute(self, k: TaskBuilder, block: RowBlock, offsets: Memory | None) -> None:
        """In a short sum the panel stays in registers, and the sums go straight to the epilogue."""
        micro, steps = self.micro, self.step.extent
        dot = micro.dot if isinstance(micro, BroadcastMicroKernel) else None
        if not dot or dot.temporaries or not isinstance(steps, int) or steps > SHORT_SUM:
            super()._compute(k, block, offsets)
            return
        a, panel = k.buffer(self.a.slot, self.a.dtype), self._panel(k, block)[0].viewed(I32)
        adjacent = self.step * (WORD // self.a.dtype.itemsize)
        offset = self.a.offset + (adjacent if self.a_offset is None else self.a_offset)

        def for_columns(columns: Sequence[Int]) -> Callable[[Value], list[Value]]:
            bs = [
                [dot.prepare_b(panel.at(step * micro.nr).load(n, k.lanes)) for step in range(steps)]
                for n in columns
            ]
            initial = [dot.initial_sums(k.lanes, column) for column in bs]

            def of_row(row: Value) -> list[Value]:
                sums, at = initial, Emitter(k).at({self.batch: block.batch, self.row: row})
                for step in range(steps):
                    place = a.at(at.at({self.step: step}).size(offset))
                    word = dot.prepare_a(place.viewed(I32).load().splat(k.lanes))
                    sums = [dot.accumulate(x, word, b[step]) for x, b in zip(sums, bs, strict=True)]
                return sums

            return of_row

        for output, rows in self._by_output(k, block):
            self._requantise(k, output, rows, for_columns)

    def _finish(self, k: TaskBuilder, output: GemmOutput, rows: RowBlock, c: Memory) -> None:
        def load(row: Value, columns: Sequence[Int]) -> list[Value]:
            return [c.at((row - rows.first) * self.micro.nr).load(n, k.lanes) for n in columns]

        self._requantise(k, output, rows, lambda columns: lambda row: load(row, columns))

    def _requantise(self, k: TaskBuilder, output: GemmOutput, rows: RowBlock, sums: _Sums) -> None:
        nr, lanes, column, target = self.micro.nr, k.lanes, output.column, output.target
        at, first = Emitter(k).at({self.batch: rows.batch}), rows.panel * nr
        body = simplified_epilogue(output.body)
        is_dense = k.target.is_x86 and stride_along(target.offset, column) == 1
        rounding = rounding_of(body) if is_dense else None

        def store(vectors: list[tuple[Emitter, Int]], count: int = 0) -> None:
            for vector, _ in vectors if self.row.extent != 1 else ():
                vector.hoist(body, [self.row])
            sums_of = sums([done for _, done in vectors])
            with k.loop(rows.first, rows.last) as row:
                pairs = zip(vectors, sums_of(row), strict=True)
                places = [vector.at({self.row: row}).given(0, x) for (vector, _), x in pairs]
                if rounding is None or count <= lanes:
                    for place in places:
                        place.assign(target, body)
                    return
                steps = [place.value(rounding.steps).splat(lanes) for place in places]
                packed = saturated_bytes(steps, [x.value(rounding.zero) for x in places], count)
                offset = at.at({self.row: row, column: first}).size(target.offset)
                k.buffer(target.slot, target.dtype).store(offset, packed)

        def store_columns(count: int) -> None:
            vectors: list[tuple[Emitter, Int]] = []
            for done in range(0, count, lanes):
                mask = k.first_lanes(count - done, lanes) if count - done < lanes else None
                vectors.append((at.vector(column, first + done, lanes, mask), done))
            store(vectors, count)

        if not isinstance(columns := column.extent, int):
            k.each_column(at, column, rows.panel, nr, lambda *vector: store([vector]))
        elif columns <= nr or columns % nr == 0:
            store_columns(min(columns, nr))
        else:
            with k.when(k.value(first) + nr <= columns):
                store_columns(nr)
            with k.otherwise():
                store_columns(columns % nr)
