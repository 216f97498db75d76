"""The invariants that passes need and guarantee. Each yields a message for every violation."""

from collections.abc import Callable, Iterator, Sequence

from mortise.compiler.ir.tensor import (
    Concat,
    Constant,
    Input,
    Pointwise,
    Procedure,
    Reduce,
    Tensor,
    ancestry,
)
from mortise.compiler.passes.options import PassOptions
from mortise.compiler.schedule.steps import StageIR, Step

Invariant = Callable[[StageIR], Iterator[str]]
_Run = Callable[[StageIR, PassOptions], StageIR]


class VerificationError(AssertionError):
    """A pass has a bug."""


def well_formed(ir: StageIR) -> Iterator[str]:
    """Each expression has its tensor's type, uses only its indices, and loads from no view."""
    for tensor in ancestry(ir.outputs):
        if isinstance(form := tensor.form, Pointwise):
            inner = form.inner if isinstance(form, Reduce) else ()
            if form.body.dtype != tensor.dtype:
                yield f"{tensor} is {tensor.dtype}, but computes {form.body.dtype}"
            if strays := form.body.indices - {*tensor.position, *inner}:
                yield f"{tensor} uses the indices {set(strays)}, which are not its own"
            for load in form.loads:
                if len(load.sizes) != load.tensor.rank or load.tensor.is_view:
                    yield f"{tensor} has {load}, which reads a view or has the wrong rank"


def fused(ir: StageIR) -> Iterator[str]:
    """Steps read only inputs, constants and what earlier steps stored. All outputs are stored."""
    stored: set[Tensor] = set()

    def is_ready(tensor: Tensor) -> bool:
        if isinstance(tensor.form, Concat):
            own = [piece for piece, place in ir.pieces.items() if place.whole is tensor]
            return len(own) == len(tensor.form.pieces) and all(map(is_ready, own))
        return tensor in stored or 0 in tensor.shape or isinstance(tensor.form, Input | Constant)

    for step in ir.each_step():
        for source in {load.tensor for load in step.all_loads}:
            if not is_ready(source):
                yield f"the step for {step.output} reads {source} before it is stored"
        if step.output in stored:
            yield f"{step.output} is stored twice"
        stored.add(step.output)
    yield from (f"no step stores the output {x}" for x in ir.outputs if not is_ready(x))


def described(ir: StageIR) -> Iterator[str]:
    """Each anchor but a procedure is part of a problem."""
    for step in ir.steps:
        if isinstance(step, Step) and step.anchor and not isinstance(step.anchor, Procedure):
            yield f"{step.output} is in no problem"


def verifying(
    name: str, run: _Run, needs: Sequence[Invariant], guarantees: Sequence[Invariant]
) -> _Run:
    """The pass with its conditions checked. It must also keep its input and its outputs' types."""

    def check(ir: StageIR, invariants: Sequence[Invariant], when: str) -> None:
        for invariant in invariants:
            for violation in invariant(ir):
                raise VerificationError(f"{when} {name}, {invariant.__name__} fails: {violation}")

    def checked_run(ir: StageIR, options: PassOptions) -> StageIR:
        check(ir, needs, "before")
        before = _snapshot(ir)
        result = run(ir, options)
        if _snapshot(ir) != before:
            raise VerificationError(f"{name} changed the graph that it was given")
        old, new = ([(x.shape, x.dtype) for x in each.outputs] for each in (ir, result))
        if old != new:
            raise VerificationError(f"{name} changed the outputs from {old} to {new}")
        check(result, guarantees, "after")
        return result

    return checked_run


def _snapshot(ir: StageIR) -> list[object]:
    tensors = ancestry(ir.outputs)
    return [*map(id, ir.steps), *((x, x.form, x.origin, *x.form.sources()) for x in tensors)]
