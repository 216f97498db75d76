"""What fusion produces: steps that each compute one stored tensor from other stored tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mortise.compiler.ir.scalar import Expr, Load, find, substitute
from mortise.compiler.ir.tensor import Anchor, Map, Tensor
from mortise.compiler.sizes.indexing import Shape, loop_indices
from mortise.compiler.sizes.symbolic import Index, Size


class Reduction(NamedTuple):
    combine: str
    body: Expr
    divisor: Size = 1
    """Makes a sum a mean. It is applied before the sum is rounded, so that the mean of equal
    terms is exactly that term."""


@dataclass(frozen=True)
class Step:
    output: Tensor
    body: Expr
    """The element at `output.position`. `result(n)` in it is the anchor's, or reduction n's."""
    origins: tuple[str, ...] = ()
    inner: tuple[Index, ...] = ()
    """What the reductions run over: axes of the output (as in a softmax), or further indices."""
    reductions: tuple[Reduction, ...] = ()
    anchor: Anchor | None = None
    operands: tuple[Step, ...] = ()
    """The anchor's operands. A provider either inlines such a step's body or runs it first."""

    def at(self, position: Sequence[Size]) -> Expr:
        return substitute(self.body, self.output.position, position)

    @property
    def loads(self) -> list[Load]:
        bodies = (*(reduction.body for reduction in self.reductions), self.body)
        return find(Load, *bodies)

    def rearranged(self, shape: Shape, element: Callable[[Shape], Expr]) -> Step:
        """A step for a packed or padded copy of this one's output."""
        body = element(loop_indices(shape))
        return Step(Tensor(shape, body.dtype, Map(body)), body, self.origins)


class ConcatPiece(NamedTuple):
    """Where a tensor lies inside a larger one."""

    whole: Tensor
    axis: int
    start: Size


@dataclass(frozen=True)
class FusedGraph:
    steps: list[Step]
    outputs: list[Tensor]
    parts: dict[Tensor, ConcatPiece]


def copy_of(tensor: Tensor) -> Tensor:
    copy = Tensor(tensor.shape, tensor.dtype, Map(tensor[tensor.position]))
    copy.origin = ""
    return copy
