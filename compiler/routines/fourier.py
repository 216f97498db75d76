"""Stockham's FFT, which needs no reordering. Each lane has a line; factors are found as it runs.

while some of the length is left, take the first radix that divides it
    for each butterfly, shared by the group
        read `radix` elements spread evenly over one side of the work space
        write their transform, turned by roots of unity, to the other side
"""

import cmath
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.fourier import RADICES, Complex, Fourier
from mortise.compiler.kernel.builder import Int, Value
from mortise.compiler.routines.planner import Routine, RoutinePlanner, temporary
from mortise.compiler.routines.work_group import Access, Span, WorkGroup, unravel
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.symbolic import ceil_div, minimum


def plan_fourier(planner: RoutinePlanner, step: Step, form: Fourier) -> None:
    lines, length, _ = step.output.shape
    lanes = 1 if lines == 1 else planner.lanes
    roots = planner.stored(step.operands[1])
    shape = ceil_div(lines, lanes), 2, length, 2, minimum(lines, lanes)
    sides = temporary(shape, step.output.dtype)

    places, cost = (step.operands[0], roots, sides, step.output), (40 + 6 * lanes) * length
    routine = partial(_Stockham, lanes=lanes, items=shape[0], item_cost=cost)
    planner.launch(step, lambda of: routine(*map(of, places)))


@dataclass(frozen=True)
class _Stockham(Routine):
    source: Access
    roots: Access
    sides: Access
    target: Access
    lanes: int

    def emit(self, group: WorkGroup, item: Value) -> None:
        k = group.k
        length = k.size(self.target.shape[1])
        lines = Span(item) if self.lanes == 1 else group.span(item, k.size(self.target.shape[0]))
        own = lines._replace(first=0)
        with group.distribute(length) as number:
            for part in range(2):
                value = self.source.load(k, lines, number, part)
                self.sides.store(k, (item, 0, number, part, own), value)
        group.barrier()
        stride, side = k.variable(1), k.variable(0)
        # One loop for all radices, since each loop with a barrier multiplies PoCL's compile time.
        with k.forever():
            k.leave_if(stride.value >= length)
            left, chosen = length // stride.value, k.value(RADICES[-1])
            for radix in reversed(RADICES[:-1]):
                chosen = where((left // radix * radix).equals(left), k.value(radix), chosen)
            for radix in RADICES:
                butterflies = where(chosen.equals(radix), k.value(length // radix), 0)
                with group.distribute(butterflies) as number:
                    self._butterfly(group, item, own, side.value, number, radix, stride.value)
            group.barrier()
            stride.value *= chosen
            side.value ^= 1
        with group.distribute(length) as number:
            for part in range(2):
                value = self.sides.load(k, item, side.value, number, part, own)
                self.target.store(k, (lines, number, part), value)

    def _butterfly(
        self,
        group: WorkGroup,
        item: Value,
        own: Span,
        side: Value,
        number: Value,
        radix: int,
        stride: Int,
    ) -> None:
        k = group.k
        apart = k.size(self.target.shape[1]) // radix
        block, offset = unravel(number, (apart, stride))
        values = [
            Complex(*(self.sides.load(k, item, side, number + apart * n, p, own) for p in range(2)))
            for n in range(radix)
        ]
        for n, value in enumerate(_transform(values)):
            if n:
                power = block * stride * n
                value = value.times(Complex(*(self.roots.load(k, power, p) for p in range(2))))
            place = (block * radix + n) * stride + offset
            for part in range(2):
                self.sides.store(k, (item, side ^ 1, place, part, own), value[part])


def _transform(values: Sequence[Complex[Value]]) -> list[Complex[Value]]:
    """Of two, four or an odd number of values."""
    count = len(values)
    if count == 2:
        return [values[0].plus(values[1]), values[0].minus(values[1])]
    if count == 4:
        even, odd = _transform(values[::2]), _transform(values[1::2])
        first, third = _transform([even[0], odd[0]])
        second, fourth = _transform([even[1], _clockwise(odd[1])])
        return [first, second, third, fourth]
    # Opposite elements share a cosine and, but for its sign, a sine; so do opposite results.
    half = range(1, count // 2 + 1)
    sums = [values[n].plus(values[-n]) for n in half]
    differences = [values[n].minus(values[-n]) for n in half]
    results = [reduce(Complex.plus, sums, values[0])] * count
    for frequency in half:
        roots = [cmath.rect(1, cmath.tau * n * frequency / count) for n in half]
        cosines = [x.scaled(root.real) for x, root in zip(sums, roots, strict=True)]
        sines = [x.scaled(root.imag) for x, root in zip(differences, roots, strict=True)]
        shared, turned = reduce(Complex.plus, cosines, values[0]), reduce(Complex.plus, sines)
        results[frequency], results[-frequency] = _transform([shared, _clockwise(turned)])
    return results


def _clockwise(value: Complex[Value]) -> Complex[Value]:
    """Times -i."""
    return Complex(value.imaginary, -value.real)
