"""Merges two nested reductions into one, where that cannot change the result."""

from collections import Counter

from mortise.compiler.dtypes import INTEGERS
from mortise.compiler.ir.rewriting import rewritten
from mortise.compiler.ir.scalar import Expr, Load, substitute
from mortise.compiler.ir.tensor import Reduce, Tensor, ancestry, fold
from mortise.compiler.passes.options import PassOptions
from mortise.compiler.schedule.steps import StageIR
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import product


def merge_reductions(ir: StageIR, options: PassOptions) -> StageIR:
    """Only integers are merged, since the order of their terms does not matter."""
    uses = Counter(x for tensor in ancestry(ir.outputs) for x in set(tensor.form.sources()))
    uses.update(ir.outputs)

    def rule(tensor: Tensor) -> Tensor | None:
        outer = tensor.form
        if not isinstance(outer, Reduce) or not isinstance(load := outer.body, Load):
            return None
        source, inner = load.tensor, load.tensor.form
        if not isinstance(inner, Reduce) or inner.combine != outer.combine or uses[source] > 1:
            return None
        if tensor.dtype not in INTEGERS or source.size != tensor.size * product(
            x.extent for x in outer.inner
        ):
            return None

        def term(at: Shape, within: Shape) -> Expr:
            first, second = within[: len(outer.inner)], within[len(outer.inner) :]
            place = substitute(load, (*tensor.position, *outer.inner), (*at, *first)).sizes
            return substitute(inner.body, (*source.position, *inner.inner), (*place, *second))

        extents = [index.extent for index in (*outer.inner, *inner.inner)]
        return fold(outer.combine, tensor.shape, extents, term)

    return StageIR(rewritten(ir.outputs, rule, as_found=True))
