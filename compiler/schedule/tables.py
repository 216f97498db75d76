"""Spreads small operands out, where dividing an index would break a loop into short pieces."""

from collections.abc import Callable
from dataclasses import replace

from mortise.compiler.ir.scalar import Expr, Load, Rewriter, children, substitute
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.indexing import only_indices
from mortise.compiler.sizes.symbolic import Quotient, Size, all_atoms, product, within

_LEAST_REUSE = 64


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


def _divides_an_index(size: Size) -> bool:
    return any(isinstance(atom, Quotient) and atom.indices for atom in all_atoms(size))
