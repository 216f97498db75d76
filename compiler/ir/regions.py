"""Builds loops and branches from the functions that lower their bodies."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from mortise.compiler.compilation import current
from mortise.compiler.dtypes import BOOL, I64
from mortise.compiler.errors import Unsupported
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.control_flow import (
    Body,
    Branches,
    Loop,
    RegionResult,
    State,
    cut_out,
    iterations_of,
    unhoistable,
)
from mortise.compiler.ir.emptiness import unsafe_lengths
from mortise.compiler.ir.interpreter import interpret, is_static
from mortise.compiler.ir.movement import concatenate, reshape
from mortise.compiler.ir.scalar import Rewriter, size_value
from mortise.compiler.ir.shape_tensors import NeedsData
from mortise.compiler.ir.tensor import (
    Anchor,
    Reduce,
    Tensor,
    ancestry,
    from_sizes,
    full,
    settled,
    tabulate,
)
from mortise.compiler.pseudo_inputs import LOOP_ROOM, RUN_NUMBER
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, iterations_in, maximum, minimum

_STREAMS_PER_RUN = 1_000_003
"""Each iteration draws random numbers as a run of its own would."""


class _Unsteady(Unsupported):
    """One body cannot serve all iterations."""


class Iterated(NamedTuple):
    """What one iteration gives."""

    states: Sequence[Tensor]
    slices: Sequence[Tensor]
    """One for each of the loop's stacked results."""
    goes_on: Tensor


class Untrimmed(NamedTuple):
    """A result whose shape depends on the number of iterations, which only data can tell."""

    memory: Tensor
    """The result is its leading corner."""
    lengths: Tensor


class Looped(NamedTuple):
    iterations: Tensor
    states: Sequence[Tensor | Untrimmed]
    stacks: Sequence[Tensor | Untrimmed]


Iterate = Callable[[Size, Sequence[Tensor]], Iterated]


def branch(condition: Tensor, *sides: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
    """The results of the first side if the scalar is true, else of the second."""
    with _body() as first_serial:
        first, second = (side() for side in sides)
    for a, b in zip(first, second, strict=True):
        if a.rank != b.rank or not all(map(guards.is_equal, a.shape, b.shape)):
            raise Unsupported("its branches give different shapes")
    outputs, captures = cut_out([*first, *second], [], lambda x: x.serial >= first_serial)
    _require_elements(outputs)
    bodies = Body(tuple(outputs[: len(first)])), Body(tuple(outputs[len(first) :]))
    region = Tensor((), BOOL, Branches((condition, *captures), bodies))
    return [_result(region, n, x.shape, x) for n, x in enumerate(first)]


def repeat(
    iterate: Iterate, initial: Sequence[Tensor], limit: Tensor, most: Size | None, name: str
) -> Looped:
    """Up to `limit` iterations. `most` is that limit as a size, if it is known.

    A state may grow or shrink, by the same lengths in each iteration. A stack is such a state.
    """
    try:
        return _looped(_steady_trace(iterate, initial, most), initial, limit, most, name)
    except _Unsteady:
        if most is None or most == 0 or guards.is_iterated(most):
            raise
    # The first iteration is often the odd one, as when it broadcasts a sum that began as 0.
    with _body():
        states, slices, goes_on = iterate(0, initial)
    heads = [reshape(x, (1, *x.shape)) for x in slices]
    if not guards.is_less(1, most):
        return Looped(full((), 1, I64), states, heads)
    limit, most = where(goes_on, limit - 1, 0), most - 1 if _is_true(goes_on) else None
    traced = _steady_trace(lambda n, given: iterate(n + 1, given), states, most)
    rest = _looped(traced, states, limit, most, name)
    stacks = []
    for head, tail in zip(heads, rest.stacks, strict=True):
        if isinstance(tail, Untrimmed):
            raise Unsupported("its first iteration differs, and only data can end it")
        stacks.append(concatenate([head, tail], 0))
    return Looped(rest.iterations + 1, rest.states, stacks)


def _steady_trace(iterate: Iterate, initial: Sequence[Tensor], most: Size | None) -> "_Trace":
    """One whose guards are likely to hold in all iterations. The loop itself makes sure."""
    for clamps in (False, True):
        traced = _Trace(iterate, initial, [(0,) * x.rank for x in initial], clamps)
        if any(map(any, growths := traced.measure_growths())):
            traced = _Trace(iterate, initial, growths, clamps)
        traced.guard_shapes()
        known, iteration = current().guards, traced.iteration
        if "==" in known.failing_at(iteration, 1):
            break
        if most is None or most == 0 or not _is_true(traced.results.goes_on):
            return traced
        # As ordinary guards, these let a run that would fail them compile another variant.
        probes = minimum(most - 1, 1), most - 1
        if not any(known.failing_at(iteration, max(guards.hint(n), 0)) for n in probes):
            for probe in () if guards.is_iterated(most) else probes:
                for size, relation in list(known.loop_guards[iteration]):
                    known.record(Rewriter({iteration: probe}).size(size), relation)
            return traced
    raise _Unsteady("its iterations need different code")


def _is_true(flag: Tensor) -> bool:
    return is_static(flag) and bool(interpret([flag])[0])


def _looped(
    traced: "_Trace", initial: Sequence[Tensor], limit: Tensor, most: Size | None, name: str
) -> Looped:
    iteration, (nexts, slices, goes_on) = traced.iteration, traced.results
    firsts = [*initial, *(full((0, *x.shape), 0, x.dtype) for x in slices)]
    growths = [*traced.growths, *((1,) + (0,) * x.rank for x in slices)]
    if most == 0:
        return Looped(full((), 0, I64), initial, firsts[len(initial) :])
    stacks = [Tensor((iteration, *x.shape), x.dtype, State(())) for x in slices]
    for stack, x in zip(stacks, slices, strict=True):
        nexts = [*nexts, concatenate([stack, reshape(x, (1, *x.shape))], 0)]

    never_stops = _is_true(goes_on)
    trips = most if never_stops else None
    room = current().read_input(LOOP_ROOM, ()) if trips is None else trips
    room = room if most is None else minimum(room, most)
    capacities = tuple(
        _grown(x.shape, [maximum(n, 0) for n in growth], room)
        for x, growth in zip(firsts, growths, strict=True)
    )
    outputs = [*nexts, full((), True, BOOL) if never_stops else goes_on]
    states = [*traced.states, *stacks]
    inside = unhoistable(outputs, states, iteration, traced.first_serial)
    outputs, captures = cut_out(outputs, states, inside.__contains__)
    _require_elements(outputs)
    operands, bodies = (limit, *firsts, *captures), (Body(tuple(outputs)),)
    region = Tensor((), I64, Loop(operands, bodies, iteration, room, capacities, name))

    results: list[Tensor | Untrimmed] = []
    for number, (x, growth) in enumerate(zip(firsts, growths, strict=True)):
        memory = _result(region, number, capacities[number], x)
        if not any(growth):
            results.append(memory)
        elif trips is not None:
            results.append(tabulate(_grown(x.shape, growth, trips), memory.__getitem__))
        else:
            results.append(Untrimmed(memory, from_sizes(x.shape) + region * from_sizes(growth)))
    count = region if trips is None else tabulate((), lambda _: size_value(trips))
    return Looped(count, results[: len(initial)], results[len(initial) :])


class _Trace:
    """A loop's body, lowered for states that grow by the given lengths."""

    def __init__(
        self, iterate: Iterate, initial: Sequence[Tensor], growths: list[Shape], clamps: bool
    ) -> None:
        outer = current()
        self.iteration = iteration = outer.guards.add_iteration(clamps=clamps)
        self.growths = growths

        def read_input(number: int, position: tuple[int, ...]) -> Size:
            found = outer.read_input(number, position)
            return found * _STREAMS_PER_RUN + iteration if number == RUN_NUMBER else found

        with _body() as self.first_serial, replace(current(), read_input=read_input).active():
            self.states = [
                Tensor(_grown(x.shape, growth, iteration), x.dtype, State(()))
                for x, growth in zip(initial, growths, strict=True)
            ]
            self.results = iterate(iteration, self.states)

    def measure_growths(self) -> list[Shape]:
        found = []
        for old, new in zip(self.states, self.results.states, strict=True):
            if old.rank != new.rank:
                raise _Unsteady("a carried value changes its rank")
            changes = (b - a for a, b in zip(old.shape, new.shape, strict=True))
            found.append(tuple(n if guards.hint(n) else 0 for n in changes))
        if any(self.iteration in iterations_in(n) for growth in found for n in growth):
            raise _Unsteady("a carried value grows unevenly")
        return found

    def guard_shapes(self) -> None:
        nexts, slices, _ = self.results
        for old, new, growth in zip(self.states, nexts, self.growths, strict=True):
            lengths = zip(old.shape, new.shape, growth, strict=True)
            if old.rank != new.rank or not all(guards.is_equal(a + n, b) for a, b, n in lengths):
                raise _Unsteady("a carried value grows unevenly")
        if any(self.iteration in iterations_in(n) for x in slices for n in x.shape):
            raise Unsupported("the shape of a stacked value depends on the iteration")


@contextmanager
def _body() -> Iterator[int]:
    """Gives the first serial of a body's tensors. Only sizes from outside it can be waited for."""
    first_serial = full((), 0, I64).serial
    try:
        with current().for_node({}).active():
            yield first_serial
    except NeedsData as need:
        own = (x for x in ancestry([need.tensor]) if x.serial >= first_serial)
        if any(isinstance(x.form, Anchor | Reduce) or iterations_of(x) for x in own):
            raise Unsupported("a shape within it depends on data") from None
        raise


def _require_elements(outputs: Sequence[Tensor]) -> None:
    """Guard the lengths at whose 0 the body's code would be wrong."""
    is_relaxed = current().guards.relaxation.zeros
    for length in unsafe_lengths(outputs):
        if (is_relaxed or guards.is_iterated(length)) and not guards.is_less(0, length):
            raise Unsupported("a tensor within it is empty in some iterations only")


def _grown(shape: Shape, growth: Sequence[Size], iterations: Size) -> Shape:
    return settled(n + step * iterations for n, step in zip(shape, growth, strict=True))


def _result(region: Tensor, number: int, shape: Shape, like: Tensor) -> Tensor:
    if 0 in shape:
        return full(shape, 0, like.dtype)
    return Tensor(shape, like.dtype, RegionResult((region,), number))
