"""What fusion produces: steps that each compute one stored tensor from other stored tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from mortise.compiler.ir.emptiness import has_elements
from mortise.compiler.ir.scalar import Expr, Load, find, substitute
from mortise.compiler.ir.tensor import Anchor, Map, Tensor
from mortise.compiler.sizes.indexing import Shape, loop_indices
from mortise.compiler.sizes.symbolic import Index, Size, maximum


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
    """The element at `output.position`. `Result(n)` in it is the anchor's, or reduction n's."""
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

    @property
    def all_loads(self) -> list[Load]:
        """Those of the anchor's operands too."""
        return [load for step in (*self.operands, self) for load in step.loads]

    @property
    def all_origins(self) -> list[str]:
        return [name for step in (*self.operands, self) for name in step.origins]

    def rearranged(self, shape: Shape, element: Callable[[Shape], Expr]) -> Step:
        """A step for a packed or padded copy of this one's output."""
        body = element(loop_indices(shape))
        return Step(Tensor(shape, body.dtype, Map(body)), body, self.origins)


class ConcatPiece(NamedTuple):
    """Where a tensor lies inside a concatenation."""

    whole: Tensor
    axis: int
    start: Size


@dataclass(frozen=True)
class Problem:
    """Steps that a provider schedules together. The subclasses are in `compiler/problems/`."""

    steps: tuple[Step, ...]

    @property
    def step(self) -> Step:
        """The first one, which in most problems is the only one."""
        return self.steps[0]

    @property
    def origins(self) -> list[str]:
        return [name for step in self.steps for name in step.origins]


@dataclass(frozen=True)
class StageIR:
    """What each pass takes and returns. Until fusion it has only the outputs."""

    outputs: Sequence[Tensor]
    steps: Sequence[Step | Problem] = ()
    """In the order in which they run."""
    pieces: Mapping[Tensor, ConcatPiece] = field(default_factory=dict)
    """The stored tensors that are computed straight into their place in a concatenation."""

    def each_step(self) -> list[Step]:
        return [s for x in self.steps for s in (x.steps if isinstance(x, Problem) else [x])]


def copy_of(tensor: Tensor) -> Tensor:
    copy = Tensor(tensor.shape, tensor.dtype, Map(tensor[tensor.position]))
    copy.origin = ""
    return copy


def has_work(work: Step | Problem) -> Size:
    """1, or 0 in the runs in which the results are empty."""
    steps = work.steps if isinstance(work, Problem) else [work]
    return reduce(maximum, (has_elements(step.output) for step in steps))


def origins_of(work: Step | Problem) -> tuple[str, ...]:
    return tuple(dict.fromkeys(work.origins))
