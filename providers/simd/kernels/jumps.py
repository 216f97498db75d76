"""The launches that steer the launch table through loops and branches."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce

from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.scalar import Expr, Read
from mortise.compiler.kernel.builder import Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.sizes.bounds import wrapped
from mortise.compiler.sizes.symbolic import (
    Atom,
    Iteration,
    Max,
    Min,
    Quotient,
    Size,
    iterations_in,
    terms_of,
)
from mortise.providers.simd.kernels.task import TaskBuilder

_TO_THE_END = 1 << 40
_RELATIONS = {"==": Value.equals, "!=": Value.differs, "<": operator.lt, ">=": operator.ge}


class _LoneTask:
    units = unit_cost = 1


@dataclass(frozen=True)
class Jump(_LoneTask):
    distance: int
    unless: Expr | None = None
    restarts: Iteration | None = None
    """The loop that begins. The jump leads to its `NextIteration`."""

    def emit(self, k: TaskBuilder) -> None:
        if self.restarts is not None:
            k.set_size(self.restarts, -1)
        if self.unless is None:
            k.jump(self.distance)
        else:
            with k.when(~Emitter(k).value(self.unless)):
                k.jump(self.distance)


@dataclass(frozen=True)
class NextIteration(_LoneTask):
    """Follows a loop's body, and goes back to its start with the next iteration's sizes."""

    body_length: int
    iteration: Iteration
    limit: Expr
    goes_on: Expr
    count: Read
    first_check: int
    """This one of the launch's checks means that a guard failed, and the next that room ran out."""
    room: Size | None
    """None if no memory depends on the iteration."""
    grows: bool
    """Whether a state's does."""
    guards: tuple[tuple[Size, str], ...] = ()
    sizes: tuple[Size, ...] = ()

    def emit(self, k: TaskBuilder) -> None:
        emitter, number = Emitter(k), k.value(k.size(self.iteration)) + 1
        emitter.store(self.count, number)
        may_go_on = (number < emitter.value(self.limit)) & (
            number.equals(0) | emitter.value(self.goes_on)
        )
        with k.when(may_go_on & ~k.has_failed()):
            k.jump(-self.body_length - 1)
            evaluate = _evaluator(k, self.iteration, number)
            for size in dict.fromkeys((self.iteration, *self.sizes)):
                k.set_size(size, evaluate(size))
            if self.room is not None:
                with k.when(number >= k.size(self.room)):
                    k.set_error_flag(self.first_check + 1)
            for size, relation in self.guards:
                with k.when(~_RELATIONS[relation](evaluate(size), 0)):
                    k.set_error_flag(self.first_check)
        with k.when(k.has_failed()):
            k.jump(_TO_THE_END)


def _evaluator(k: TaskBuilder, iteration: Iteration, number: Value) -> Callable[[Size], Value]:
    """Computes sizes as `compiler/sizes/evaluation.py` does, where a divisor of 0 counts as 1."""

    @cache
    def evaluate(size: Size) -> Value:
        if size is iteration:
            return number
        if isinstance(size, int):
            return k.value(wrapped(size))
        if iteration not in iterations_in(size):
            return k.value(k.size(size))
        if not isinstance(size, Atom):
            terms = (map(evaluate, (factor, *atoms)) for atoms, factor in terms_of(size))
            return reduce(operator.add, (reduce(operator.mul, term) for term in terms))
        a, b = map(evaluate, size.operands)
        if isinstance(size, Min | Max):
            return a.minimum(b) if isinstance(size, Min) else a.maximum(b)
        b = b.maximum(1)
        quotient: Value = where(a < 0, ~(~a // b), a // b)
        return quotient if isinstance(size, Quotient) else a - quotient * b

    return evaluate
