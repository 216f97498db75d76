"""Loops and branches in the IR. Each is a *region*, whose bodies are graphs of their own.

A body is lowered among the tensors around it, so that it sees their shapes and constants. It is
then cut out, and whatever it reads from outside becomes an operand of the region. `Input(n)` in a
body is the region's operand n + 1.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass

from mortise.compiler.ir.interpreter import is_static
from mortise.compiler.ir.rewriting import rewritten
from mortise.compiler.ir.scalar import Expr, RangeCheck, walk
from mortise.compiler.ir.tensor import Input, Map, Pointwise, Procedure, Tensor, ancestry
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Index, Iteration, Size, SymInt, iterations_in

_FEW_ELEMENTS = 16
"""Computing this many again in each iteration costs less than a kernel that stores them."""


@dataclass(frozen=True, repr=False)
class Body:
    outputs: tuple[Tensor, ...]

    def __repr__(self) -> str:
        return "body"


@dataclass(eq=False)
class Region(Procedure):
    """Its own tensor is a scalar, from which `RegionResult`s take what the bodies computed."""

    bodies: tuple[Body, ...]

    is_interpreted = False


class Branches(Region):
    """The results of the first body if the first operand is true, and else of the second."""


@dataclass(eq=False)
class Loop(Region):
    """Its tensor counts the iterations, and its results are the last values of its *states*.

    The operands are the most iterations, the states' first values, and what the body captures. The
    body gives the states' next values, and then whether to go on.
    """

    iteration: Iteration
    room: Size
    """For how many iterations there is memory."""
    capacities: tuple[Shape, ...]
    """The shape of each state's memory. A state that grows or shrinks is a corner of it."""
    name: str
    """The value that is blamed if a guard fails in some iteration."""


@dataclass(eq=False)
class RegionResult(Procedure):
    number: int

    is_interpreted = False


class State(Procedure):
    """Stands for a loop's state at the start of an iteration, until the body is cut out."""

    is_interpreted = False


def cut_out(
    outputs: Sequence[Tensor], states: Sequence[Tensor], is_inside: Callable[[Tensor], bool]
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs over `Input`s, and the tensors that those stand for after the states."""
    numbers = {state: number for number, state in enumerate(states)}
    pending, seen = list(outputs), set(states)
    while pending:
        tensor = pending.pop()
        if tensor not in seen:
            seen.add(tensor)
            if is_inside(tensor) or _needs_no_memory(tensor):
                pending += tensor.form.sources()
            else:
                numbers[tensor] = len(numbers)

    def as_input(x: Tensor) -> Tensor | None:
        return Tensor(x.shape, x.dtype, Input(numbers[x])) if x in numbers else None

    return rewritten(outputs, as_input, as_found=True), list(numbers)[len(states) :]


def _needs_no_memory(tensor: Tensor) -> bool:
    """Weights also have to stay what they are, so that a product in the body can pack them."""
    if tensor.is_view or is_static(tensor):
        return True
    is_small = isinstance(tensor.size, int) and tensor.size <= _FEW_ELEMENTS
    return is_small and all(isinstance(x.form, Map) or is_static(x) for x in ancestry([tensor]))


def unhoistable(
    outputs: Sequence[Tensor], states: Sequence[Tensor], iteration: Iteration, first_serial: int
) -> set[Tensor]:
    """What has to be computed within a loop whose tensors have serials from `first_serial` on.

    Work that could fail or never end stays there too, because the loop may not run at all.
    """
    found = set(states)
    for tensor in ancestry(outputs):
        form = tensor.form
        if tensor.serial >= first_serial and (
            isinstance(form, Region)
            or not found.isdisjoint(form.sources())
            or iteration in iterations_of(tensor)
            or (isinstance(form, Pointwise) and (form.has_result or _checks(form)))
        ):
            found.add(tensor)
    return found


def _checks(form: Pointwise) -> bool:
    return any(isinstance(expr, RangeCheck) for expr in form.exprs)


def iterations_of(tensor: Tensor) -> set[Iteration]:
    """Those in its own shape and form, apart from its sources."""
    return {x for size in _sizes_in((tensor.shape, tensor.form)) for x in iterations_in(size)}


def _sizes_in(value: object) -> Iterator[Size]:
    if isinstance(value, SymInt):
        yield value.extent if isinstance(value, Index) else value
    elif isinstance(value, Expr):
        yield from (size for expr in walk(value) for size in expr.sizes)
    elif isinstance(value, tuple | list):
        yield from (size for part in value for size in _sizes_in(part))
    elif is_dataclass(value):
        yield from _sizes_in([getattr(value, field.name) for field in fields(value)])
