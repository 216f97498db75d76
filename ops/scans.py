"""Running sums and products."""

from collections.abc import Callable
from functools import partial

from mortise.compiler.dtypes import BOOL, COMPUTABLE, FLOATS
from mortise.compiler.ir.movement import load_or, narrow, replaced
from mortise.compiler.ir.procedures import scan
from mortise.compiler.ir.tensor import Tensor, identity_of, tabulate
from mortise.compiler.sizes import guards
from mortise.ops.arguments import axis_of, size_of
from mortise.ops.checks import require_rank
from mortise.ops.table import op


def _flipped(x: Tensor, axis: int) -> Tensor:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def _lowering(combine: str) -> Callable[..., Tensor]:
    def lower(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        require_rank(axis, "the axis", 0, 1)
        along = axis_of(guards.pin(size_of(axis)), x.rank)
        ordered = terms = _flipped(x, along) if reverse else x
        if exclusive:
            first = identity_of(combine, x.dtype)
            previous = partial(load_or, ordered, outside=first)
            terms = tabulate(x.shape, lambda at: previous(replaced(at, along, at[along] - 1)))
        totals = scan(combine, terms, along)
        return _flipped(totals, along) if reverse else totals

    return lower


op("CumSum", dtypes=COMPUTABLE - {BOOL})(_lowering("add"))
op("CumProd", dtypes=COMPUTABLE - {BOOL})(_lowering("multiply"))


@op("LogCumSumExp", dtypes=FLOATS)
def log_cumulative_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return scan("log_add", x, axis_of(axis, x.rank))
