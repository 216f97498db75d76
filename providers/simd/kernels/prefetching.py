"""Software prefetches for accesses that come in bursts, which hardware prefetchers do not cover."""

from collections.abc import Sequence

from mortise.compiler.ir.scalar import Expr, walk
from mortise.compiler.kernel.conversions import storage_type
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.sizes.formula import Index, has_lookups
from mortise.compiler.sizes.indexing import stride_along
from mortise.providers.simd.kernels.task import Task
from mortise.providers.simd.native.function import CACHE_LINE


def streams(exprs: Sequence[Expr], row: Index, column: Index) -> list[Expr]:
    """The reads that meet new memory in every row, and go through it column by column."""
    return [
        expr
        for expr in walk(*exprs)
        if expr.operation == "read"
        and row in expr.indices
        and not has_lookups(expr.sizes[0])
        and stride_along(expr.sizes[0], column) == 1
    ]


def prefetch_columns(k: Task, at: Emitter, reads: Sequence[Expr], count: int) -> None:
    """Fetch `count` elements of each read, from where `at` stands."""
    for read in reads:
        first = k.buffer(read.detail, storage_type(read.dtype)).at(at.size(read.sizes[0]))
        for offset in range(0, count, CACHE_LINE // read.dtype.itemsize):
            k.prefetch(first.at(offset), level=1)
