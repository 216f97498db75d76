"""Steps over constants, which are computed once instead of in every run."""

from mortise.compiler.ir.interpreter import is_static
from mortise.compiler.ir.scalar import Expr, Load, Rewriter
from mortise.compiler.ir.tensor import Constant, from_weight
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.indexing import unflatten
from mortise.compiler.sizes.symbolic import Size
from mortise.compiler.weights import Weight


def constant_key(step: Step) -> tuple[Weight, object] | None:
    """For a step over constants: its largest weight, and a key that is the same in every trace."""
    forms = [load.tensor.form for load in step.loads]
    weights = [form.weight for form in forms if isinstance(form, Constant)]
    if not weights or len(weights) < len(forms) or not is_static(step.output):
        return None

    def by_weight(expr: Expr) -> Expr:
        if not isinstance(expr, Load) or not isinstance(expr.tensor.form, Constant):
            return expr
        token = expr.tensor.form.weight.token
        return Expr.interned("weight", expr.dtype, (), expr.sizes, token=token)

    key = step.output.shape, Rewriter(visit=by_weight)(step.body)
    return max(weights, key=lambda weight: weight.size), key


def stored_element(weight: Weight, offset: Size) -> Expr:
    """The element at a row-major offset, read from the weight's packed copy if it has one."""
    if weight.packed_element:
        return weight.packed_element(offset)
    return from_weight(weight)[unflatten(offset, weight.shape)]
