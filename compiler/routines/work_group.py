"""What a routine is written with: a work-group that shares loops, and arrays to load and store."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from mortise.compiler.dtypes import working_type
from mortise.compiler.ir.scalar import Expr, Read
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.kernel.builder import Int, KernelBuilder, Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.schedule.layout import Binding
from mortise.compiler.schedule.steps import Step
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, ceil_div


class Span(NamedTuple):
    """Neighbouring positions along an axis, one for each lane."""

    first: Int
    lanes: int = 1
    mask: Value | None = None

    def moved(self, distance: Int) -> Span:
        return self._replace(first=self.first + distance)


Coordinate = Int | Span


@dataclass(frozen=True)
class WorkGroup:
    """Those who work on one item: a work-group, or one thread with its vector lanes."""

    k: KernelBuilder
    lanes: int = 1
    size: int = 1
    local_id: Int = 0
    barrier: Callable[[], None] = lambda: None
    """Waits for all members, and shows each the others' stores. All have to reach it."""

    @contextmanager
    def distribute(self, count: Int) -> Iterator[Value]:
        """A loop whose rounds are dealt out to the members."""
        with self.k.loop(self.local_id, count, self.size) as number:
            yield number

    @contextmanager
    def distribute_spans(self, rows: Int, length: Int) -> Iterator[tuple[Int, Span]]:
        """The same over each row's positions, a vector at a time."""
        spans = (length + (self.lanes - 1)) // self.lanes
        if self.size == 1:  # Spares the division.
            with self.k.loop(0, rows) as row, self.k.loop(0, spans) as number:
                yield row, self.span(number, length)
        else:
            with self.distribute(rows * spans) as both:
                row_number, span_number = unravel(both, (rows, spans))
                yield row_number, self.span(span_number, length)

    def span(self, number: Int, length: Int) -> Span:
        """The n-th vector of an axis."""
        first = number * self.lanes
        whole = self.lanes == 1 or (isinstance(length, int) and length % self.lanes == 0)
        mask = None if whole else self.k.first_lanes(length - first, self.lanes)
        return Span(first, self.lanes, mask)


def unravel(number: Int, radices: Sequence[Int]) -> list[Int]:
    """The row-major position of a number in a grid."""
    found: list[Int] = []
    for radix in reversed(radices[1:]):
        leading = number // radix
        found.append(0 if isinstance(radix, int) and radix == 1 else number - leading * radix)
        number = leading
    return [number, *reversed(found)][: len(radices)]


def grid_of(shape: Shape, lanes: int, along: int | None) -> list[Size]:
    """How many positions each axis has, or for the axis `along`, how many vectors."""
    return [ceil_div(n, lanes) if axis == along else n for axis, n in enumerate(shape)]


def locate(group: WorkGroup, item: Value, shape: Shape, along: int | None) -> list[Coordinate]:
    """An item's position in `grid_of` the shape."""
    numbers = unravel(item, [group.k.size(n) for n in grid_of(shape, group.lanes, along)])
    return [
        group.span(number, group.k.size(shape[axis])) if axis == along else number
        for axis, number in enumerate(numbers)
    ]


@dataclass(frozen=True)
class Access:
    """An operand or a stored tensor, as one launch reaches it."""

    shape: Shape
    position: Shape
    element: Expr

    @classmethod
    def of(cls, bind: Binding, source: Step | Tensor) -> Access:
        if isinstance(source, Step):
            return cls(source.output.shape, source.output.position, bind(source.body))
        return cls(source.shape, source.position, bind.element(source, source.position))

    def emitter(self, k: KernelBuilder, at: Sequence[Coordinate]) -> Emitter:
        """At most one coordinate may be a span."""
        emitter = Emitter(k)
        for index, place in zip(self.position, at, strict=True):
            if isinstance(place, Span) and place.lanes > 1:
                emitter = emitter.vector(index, *place)
            else:
                emitter = emitter.at({index: place.first if isinstance(place, Span) else place})
        return emitter

    def load(self, k: KernelBuilder, *at: Coordinate) -> Value:
        """In the working type, and with a single lane if all lanes are alike."""
        return self.emitter(k, at).value(self.element)

    def store(self, k: KernelBuilder, at: Sequence[Coordinate], value: Value | float) -> None:
        number = k.value(value, working_type(self.element.dtype))
        assert isinstance(self.element, Read), "only a stored tensor can be written to"
        self.emitter(k, at).store(self.element, number)
