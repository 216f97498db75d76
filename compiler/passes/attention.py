"""Finds attention that a model spells out, whatever the form of its scale, mask and softmax."""

from collections import defaultdict

from mortise.compiler.compilation import attributed_to
from mortise.compiler.dtypes import F32
from mortise.compiler.ir import scalar
from mortise.compiler.ir.anchors import MatMul
from mortise.compiler.ir.attention import Attention, per_head_operands
from mortise.compiler.ir.quantisation import definition
from mortise.compiler.ir.rewriting import rewritten
from mortise.compiler.ir.scalar import Const, Expr, Load, Result, Rewriter
from mortise.compiler.ir.tensor import Map, Reduce, Tensor, ancestry
from mortise.compiler.passes.options import PassOptions
from mortise.compiler.schedule.steps import StageIR

_LONGEST_SCORE_CHAIN = 8
"""Scale, soft cap, bias and mask fit; anything longer is not worth the search."""


def recognise_attention(ir: StageIR, options: PassOptions) -> StageIR:
    """Makes one anchor of each `matmul(softmax(f(matmul(q, k))), v)`.

    One whose scores or weights something else reads stays as it is.
    """
    users: dict[Tensor, set[Tensor | None]] = defaultdict(set)
    for tensor in ancestry(ir.outputs):
        for source in tensor.form.sources():
            users[source].add(tensor)
    for output in ir.outputs:
        users[output].add(None)

    def rule(tensor: Tensor) -> Tensor | None:
        inside: set[Tensor] = set()
        with attributed_to(""):  # The anchor names all the nodes, in order.
            form = _match(tensor.form, inside) if isinstance(tensor.form, MatMul) else None
        if form is None or not all(users[member] <= inside | {tensor} for member in inside):
            return None
        anchor = Tensor(tensor.shape, F32, form)
        parts = sorted(inside, key=lambda member: member.serial)
        anchor.origin = "\n".join(part.origin for part in (*parts, tensor))
        return anchor

    return StageIR(rewritten(ir.outputs, rule, as_found=True))


def _match(last: MatMul, inside: set[Tensor]) -> Attention | None:
    """`inside` collects the tensors that the anchor would replace."""
    weights, values = last.operands
    unguarded = _without_nan_guard(weights, inside)
    scores = _softmax_input(weights if unguarded is None else unguarded, inside)
    chain = [] if scores is None else _chain_from_product(scores, _LONGEST_SCORE_CHAIN)
    products = {tensor for tensor in chain if isinstance(tensor.form, MatMul)}
    if scores is None or len(products) != 1:
        return None
    inside.update(chain)
    own = Result(0, F32, scores.position)

    def visit(expr: Expr) -> Expr:
        match expr:
            # The reciprocal of such a constant is as precise as the constant itself.
            case Expr(operation="divide", operands=(x, Const(value=by))) if 1e-30 < abs(by) < 1e30:
                return x * float(1 / by) if expr.dtype == F32 else expr
        if not isinstance(expr, Load) or expr.tensor not in inside or expr.sizes != scores.position:
            return expr
        return own if expr.tensor in products else inline(definition(expr))

    inline = Rewriter(visit=visit)
    modified = Tensor(scores.shape, F32, Map(inline(scores[scores.position])))
    if not inside.isdisjoint(modified.form.sources()):
        return None
    queries, keys = products.pop().form.sources()
    operands = queries, keys, values, modified, *per_head_operands(modified)
    return Attention(operands, nan_is_zero=unguarded is not None)


def _operation(tensor: Tensor | None, name: str) -> tuple[Expr, ...]:
    """The operands, if the tensor is a map of just that operation."""
    if tensor is not None and isinstance(tensor.form, Map) and tensor.form.body.operation == name:
        return tensor.form.body.operands
    return ()


def _aligned(expr: Expr, like: Tensor) -> Tensor | None:
    """The tensor that `expr` loads, if it has `like`'s shape and is read at the same position."""
    if isinstance(expr, Load) and expr.sizes == like.position and expr.tensor.shape == like.shape:
        source: Tensor = expr.tensor
        return source
    return None


def _without_nan_guard(guarded: Tensor, inside: set[Tensor]) -> Tensor | None:
    match _operation(guarded, "select"):
        case (condition, zero, kept) if zero is scalar.constant(0, F32):
            test = _aligned(condition, guarded)
            if test is not None and _operation(test, "not_equal") == (kept, kept):
                inside.update((guarded, test))
                return _aligned(kept, guarded)
    return None


def _softmax_input(weights: Tensor, inside: set[Tensor]) -> Tensor | None:
    def row_statistic(operands: tuple[Expr, ...], combine: str) -> Tensor | None:
        """For `(x, combine(x))` along the last axis, `x`."""
        x = _aligned(operands[0], weights) if operands else None
        if x is None or not isinstance(operands[1], Load):
            return None
        reduced = operands[1].tensor
        form, rows = reduced.form, weights.position[:-1]
        if not isinstance(form, Reduce) or form.combine != combine or len(form.inner) != 1:
            return None
        whole_row = form.inner[0].extent == x.shape[-1] and form.body is x[*rows, *form.inner]
        if not whole_row or [i for i in operands[1].sizes if i != 0] != [i for i in rows if i != 0]:
            return None
        inside.add(reduced)
        return x if reduced.shape == (*x.shape[:-1], 1) else None

    powers = row_statistic(_operation(weights, "divide"), "add")
    exponent = _operation(powers, "exp")
    shifted = _aligned(exponent[0], weights) if exponent else None
    if powers is None or shifted is None or weights.dtype != F32:
        return None
    inside.update((weights, powers, shifted))
    return row_statistic(_operation(shifted, "subtract"), "maximum")


def _chain_from_product(tensor: Tensor, depth: int) -> list[Tensor]:
    """The elementwise maps that lead from matrix products to `tensor`, and those products."""
    if isinstance(tensor.form, MatMul):
        return [tensor]
    if not isinstance(tensor.form, Map) or depth == 0:
        return []
    sources = [x for load in tensor.form.loads if (x := _aligned(load, tensor)) is not None]
    chain = [member for source in sources for member in _chain_from_product(source, depth - 1)]
    return [*chain, tensor] if chain else []
