"""Copies a step's operands into forms that its loops can read a vector at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from mortise.compiler.ir.scalar import Expr, Load, Rewriter, children, substitute
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.schedule.layout import Layout
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import only_indices
from mortise.compiler.sizes.symbolic import (
    Quotient,
    Size,
    all_atoms,
    has_lookups,
    indices_of,
    product,
    total,
    within,
)

_LEAST_REUSE = 64

_FEWEST_CHANNELS, _LEAST_VISITS = 12, 0.5
"""Transposing an element costs about half as much as gathering it."""


def with_tables(step: Step, store: Callable[[Step], Step]) -> Step:
    """A group norm's `mean[channel // 4]`, say, becomes `table[channel]`. `store` fills it."""

    def visit(expr: Expr) -> Expr:
        if not isinstance(expr, Load) or not any(map(_divides_an_index, expr.sizes)):
            return expr
        indices = [index for index in only_indices(step.output.position) if index in expr.indices]
        shape = tuple(index.extent for index in indices)
        reused = estimate(product(shape)) * _LEAST_REUSE <= estimate(step.output.size)
        # Under a condition, a position may be out of range.
        safe = not list(children(expr)) and all(map(within, expr.sizes, expr.tensor.shape))
        if not (reused and safe):
            return expr
        return store(step.rearranged(shape, lambda at: substitute(expr, indices, at))).at(indices)

    if step.reductions or not any(_divides_an_index(size) for x in step.loads for size in x.sizes):
        return step
    return replace(step, body=Rewriter(visit=visit)(step.body))


def with_channels_last(
    step: Step, layout: Layout, store: Callable[[Step, Sequence[int]], Step]
) -> Step:
    """Transposes a source that is sampled at positions from data, which all its channels share."""
    visits = estimate(step.output.size * product(index.extent for index in step.inner))
    copies: dict[Tensor, Step] = {}

    def visit(expr: Expr) -> Expr:
        if not isinstance(expr, Load) or not any(map(has_lookups, expr.sizes[-1:])):
            return expr
        source, sampled = expr.tensor, indices_of(total(filter(has_lookups, expr.sizes)))
        free = set(only_indices(step.output.position)) - sampled
        axes = [n for n, index in enumerate(expr.sizes) if index in free]
        axis = max(axes, key=lambda n: estimate(source.shape[n]), default=None)
        if axis is None:
            return expr
        if layout.place(source).strides[axis] == 1 or visits < _LEAST_VISITS * estimate(
            source.size
        ):
            return expr
        if guards.is_less(source.shape[axis], _FEWEST_CHANNELS):
            return expr
        if source not in copies:
            order = [*(n for n in range(source.rank) if n != axis), axis]
            copies[source] = store(step.rearranged(source.shape, source.__getitem__), order)
        return copies[source].at(expr.sizes)

    if not step.reductions:
        return step
    rewrite = Rewriter(visit=visit)
    return replace(
        step, reductions=tuple(x._replace(body=rewrite(x.body)) for x in step.reductions)
    )


def _divides_an_index(size: Size) -> bool:
    return any(isinstance(atom, Quotient) and atom.indices for atom in all_atoms(size))
