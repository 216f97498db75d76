"""Splits long reductions into stretches, where one loop nest would use memory or threads badly.

That is when a reduction strides across rows which its neighbours share, as a global pool or a
group norm does over NHWC memory, or when there are too few results to share out.

    for each reduction:  partial[stretch, row] = combine over the stretch
                         total[row] = combine over the stretches
    then the nest's own assignment, with the totals read back
"""

from collections.abc import Sequence
from functools import partial

from mortise.compiler.dtypes import DType, working_type
from mortise.compiler.ir.scalar import Expr, Read, Result, Rewriter, at_least, size_value, when
from mortise.compiler.ir.tensor import identity_of
from mortise.compiler.schedule.layout import ArenaBuffer, Binding
from mortise.compiler.schedule.loops import LoopNest, first_stride
from mortise.compiler.schedule.steps import Reduction
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import dense_strides, flatten
from mortise.compiler.sizes.symbolic import Index, Size, ceil_div, minimum, product

_SHORTEST_STRIDED = 512
"""In rows. Fewer stay in cache from one vector's pass to the next."""
_STRETCH_ROWS = 32
_SHORTEST_ALONE = 1 << 16
_STRETCH_ELEMENTS = 4096
_ENOUGH_RESULTS = 8


def split_reductions(nest: LoopNest, bind: Binding) -> list[LoopNest]:
    """Nests that compute the same, one after the other."""
    offsets = [e.sizes[0] for e in nest.exprs if isinstance(e, Read) and e is not nest.target]
    stride = partial(first_stride, offsets)

    if not nest.reductions:
        return [nest]
    finest = min(filter(None, map(stride, nest.outer)), default=0)
    far = tuple(index for index in nest.inner if 0 < finest < stride(index))
    if far and _count(far) >= _SHORTEST_STRIDED:
        return _split(nest, bind, far, _STRETCH_ROWS)
    if _count(nest.outer) < _ENOUGH_RESULTS and _count(nest.inner) >= _SHORTEST_ALONE:
        return _split(nest, bind, nest.inner, _STRETCH_ELEMENTS)
    return [nest]


def _extent(indices: Sequence[Index]) -> Size:
    return product(index.extent for index in indices)


def _count(indices: Sequence[Index]) -> int:
    return estimate(_extent(indices))


def _split(nest: LoopNest, bind: Binding, far: tuple[Index, ...], length: int) -> list[LoopNest]:
    """The inner indices that are not `far` join the rows, so that those stay whole."""
    near = tuple(index for index in nest.inner if index not in far)
    row, (cut, *rest) = (*nest.outer, *near), far
    # A power of two, so that weighing a stretch's mean by it is exact.
    steps = 1 << max(length // max(_count(rest), 1), 1).bit_length() - 1
    unused = len(nest.outer + nest.inner)
    stretch, step = Index(unused, ceil_div(cut.extent, steps)), Index(unused + 1, steps)
    again = {index: Index(unused + 2 + n, index.extent) for n, index in enumerate(near)}
    totals: list[Read] = []

    def table(dtype: DType, indices: tuple[Index, ...]) -> Read:
        shape = [index.extent for index in indices]
        buffer = ArenaBuffer(product(shape) * dtype.itemsize)
        return bind.read(buffer, dtype, flatten(indices, dense_strides(shape)))

    def read_back(expr: Expr) -> Expr:
        return totals[expr.number].cast(expr.dtype) if isinstance(expr, Result) else expr

    def reduced(
        outer: tuple[Index, ...], inner: tuple[Index, ...], reduction: Reduction, to: Read
    ) -> LoopNest:
        return LoopNest(outer, inner, (reduction,), Result(0, to.dtype, outer), to)

    nests = []
    for combine, body, divisor in nest.reductions:
        place, dtype = stretch * steps + step, body.dtype
        term = Rewriter({cut: place})(Rewriter(visit=read_back)(body))
        term = when(at_least(cut.extent - 1, place), term, identity_of(combine, dtype))
        partials = table(working_type(dtype), (stretch, *row))
        totals.append(table(working_type(dtype), row))
        gathered = Rewriter(dict(again.items()))(partials)
        first, second = Reduction(combine, term), Reduction(combine, gathered)
        if divisor != 1:
            # Partial sums of equal terms would be rounded, but their partial means are exact.
            # A single stretch, which may be short, is the whole mean and has the weight 1.
            several = minimum(cut.extent // steps, 1)
            weight, weights = 1 + several * (steps - 1), 1 + several * (cut.extent - 1)
            first = Reduction(combine, term, minimum(cut.extent, steps) * _extent(rest))
            weighed = gathered * size_value(weight).cast(gathered.dtype)
            second = Reduction(combine, weighed, weights * _extent(near))
        nests.append(reduced((stretch, *row), (step, *rest), first, partials))
        nests.append(reduced(row, (stretch, *again.values()), second, totals[-1]))
    stored = tuple(index for index in nest.inner if index in nest.target.indices)
    body = Rewriter(visit=read_back)(nest.body)
    body = Rewriter({index: 0 for index in near if index not in stored})(body)
    nests.append(LoopNest(nest.outer + stored, (), (), body, nest.target))
    return [each.normalised() for each in nests]
