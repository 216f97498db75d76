"""The product of a mixture of experts, in which each row has its own matrix."""

from dataclasses import dataclass

from mortise.compiler.dtypes import F32
from mortise.compiler.ir.interpreter import is_static
from mortise.compiler.ir.quantised_anchors import WeightOnlyMatMul
from mortise.compiler.ir.scalar import Expr, trusted_position
from mortise.compiler.ir.tensor import Anchor, Tensor, fold
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size


@dataclass(eq=False)
class GroupedMatMul(Anchor):
    """Each row of `[rows, depth]` in float32, times the constant matrix of its group.

    The operands are the rows, their groups' numbers in ascending order, and then the matrices, one
    after the other. Those are either floats `[groups * columns, depth]`, or if there are `bits`,
    the last three operands of a `WeightOnlyMatMul`.
    """

    bits: int | None = None
    may_round_left: bool = False

    @property
    def weight_only(self) -> WeightOnlyMatMul | None:
        """The product with all groups' matrices, if they are quantised."""
        left, _, *weights = self.operands
        if self.bits is None:
            return None
        return WeightOnlyMatMul((left, *weights), self.bits, self.may_round_left)

    def weight(self, k: Size, column: Size) -> Expr:
        quantised = self.weight_only
        return quantised.weight(k, column) if quantised else self.operands[2][column, k].cast(F32)

    def expand(self, shape: Shape) -> Tensor:
        left, groups, weights, *_ = self.operands
        count = weights.shape[0] // (shape[1] or 1)

        def term(at: Shape, inner: Shape) -> Expr:
            column = trusted_position(groups[at[:1]], count or 1) * shape[1] + at[1]
            return left[at[0], inner[0]] * self.weight(inner[0], column)

        return fold("add", shape, left.shape[1:], term)


def grouped_matmul(form: GroupedMatMul, columns: Size) -> Tensor:
    """Matrices that are not constant cannot be packed ahead, and are read where they lie."""
    left, _, *weights = form.operands
    shape = left.shape[0], columns
    if 0 in (*shape, *left.shape) or not all(map(is_static, weights)):
        return form.expand(shape)
    return Tensor(shape, F32, form)
