"""What all Simd kernels have in common: their calling convention, and loops over vectors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Protocol

from mortise.compiler.dtypes import I32, I64, U8, DType
from mortise.compiler.ir.arithmetic import LIBRARY_FUNCTIONS, where
from mortise.compiler.ir.scalar import Const, Expr, walk
from mortise.compiler.kernel.builder import Int, Memory, Value
from mortise.compiler.kernel.emitter import Emitter
from mortise.compiler.kernel.parameters import BufferAddress, CheckNumber, Parameter
from mortise.compiler.routines.work_group import unravel
from mortise.compiler.sizes.symbolic import Index, Size, Symbol, ceil_div, minimum, round_up
from mortise.providers.simd.native.caches import CACHE_LINE
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.records import ERROR_FLAG, FIRST_FAILURE, JUMP
from mortise.providers.simd.native.target import Target

THREADS = Symbol(-1)
"""How many threads share the run. It may shape tasks, but never the order of a sum."""

UNITS_PER_THREAD = 4
"""More units even out the threads' finish, and fewer repeat less work."""

_MOST_UNROLLED = 4


class TaskBuilder(NativeFunction):
    """`(values, parameters, first, last, scratch)`: computes the units from `first` to `last`.

    Parameter n is `values[parameters[n]]`, so a run fills in each distinct value only once.
    Scratch memory belongs to the calling thread until the launch ends.
    """

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._values = self.pointer_argument(I64)
        self._places = self.pointer_argument(I32)
        self.first = self.integer_argument()
        self.last = self.integer_argument()
        self._scratch = self.pointer_argument(U8)
        self.scratch_buffers: dict[int, Memory] = {}
        """Where the slot of each `ScratchBuffer` points at this place in the kernel."""
        self.parameters: dict[Parameter, Value] = {}
        self.scratch_bytes: Size = CACHE_LINE

    def _parameter(self, parameter: Parameter) -> Value:
        if parameter not in self.parameters:
            with self.at_entry():
                place = self._places.load(len(self.parameters)).cast(I64)
                self.parameters[parameter] = self._values.load(place)
        return self.parameters[parameter]

    def size(self, size: Size) -> Int:
        return size if isinstance(size, int) else self._parameter(size)

    def set_size(self, size: Size, value: Int) -> None:
        """Change the size for later launches."""
        self._parameter(size)
        self._values.store(self._places.load(list(self.parameters).index(size)).cast(I64), value)

    def jump(self, distance: int) -> None:
        """Skip that many of the next launches, or go back. The kernel has to be a lone task."""
        self._values.store(JUMP, distance)

    def has_failed(self) -> Value:
        return self._values.load(ERROR_FLAG) > 0

    def buffer(self, slot: int, dtype: DType) -> Memory:
        if slot < 0:
            return self.scratch_buffers[slot].viewed(dtype)
        return self.memory(self._parameter(BufferAddress(slot)), dtype)

    def fail_check(self, check: int, value: Value, bound: Value) -> None:
        self.set_error_flag(check)
        record = self._values.at(FIRST_FAILURE)
        with self.when(self.compare_and_swap(record, 0, self._parameter(CheckNumber(check)))):
            record.store(1, value)
            record.store(2, bound)

    def set_error_flag(self, check: int) -> None:
        self._values.store(ERROR_FLAG, self._parameter(CheckNumber(check)))

    def scratch(self, dtype: DType, count: Size) -> Memory:
        start = self.size(self.scratch_bytes)
        self.scratch_bytes += round_up(count * dtype.itemsize, CACHE_LINE)
        with self.at_entry():
            return self._scratch.at(start).viewed(dtype)

    @contextmanager
    def once_for(self, key: Int) -> Iterator[None]:
        """A block that fills scratch, skipped if this thread last ran it for the same key."""
        last = self._scratch.viewed(I64)
        with self.when(last.load().differs(key)):
            last.store(0, key)
            yield

    def follows(self, unit: Value) -> Value:
        """Whether this thread's last unit was the one before. Not to be used with `once_for`."""
        last = self._scratch.viewed(I64)
        previous = last.load()
        last.store(0, unit)
        return previous.equals(unit - 1)

    @contextmanager
    def loops(self, counts: Sequence[Int]) -> Iterator[list[Int]]:
        with ExitStack() as nest:
            yield [
                0 if isinstance(n, int) and n == 1 else nest.enter_context(self.loop(0, n))
                for n in counts
            ]

    @contextmanager
    def each_unit(self, counts: Sequence[Int]) -> Iterator[list[Int]]:
        """The task's units as positions in a grid. Counting them on spares the divisions."""
        starts = unravel(self.first, counts)
        digits = {n: self.variable(x) for n, x in enumerate(starts) if not isinstance(x, int)}
        with self.loop(self.first, self.last):
            yield [digits[n].value if n in digits else 0 for n in range(len(counts))]
            carry: Int = 1
            for number, digit in reversed(digits.items()):
                moved = digit.value + carry
                wraps = moved.equals(counts[number])
                digit.value, carry = where(wraps, 0, moved) if number else moved, wraps.cast(I64)

    def position(self, unit: Value, indices: Sequence[Index]) -> dict[Size, Int]:
        """The row-major position that a unit's number stands for, outermost index first."""
        counts = [self.size(index.extent) for index in indices]
        return dict(zip(indices, unravel(unit, counts), strict=True))

    def each_column(
        self,
        emitter: Emitter,
        column: Index,
        panel: Int,
        width: int,
        body: Callable[[Emitter, Int], None],
        *,
        unroll: bool = True,
    ) -> None:
        """`each_vector` over those columns of a panel that exist."""
        columns, first = column.extent, panel * width
        count = width if columns % width == 0 else self.min(width, self.size(columns) - first)
        ragged = columns % self.lanes != 0
        self.each_vector(emitter, column, first, count, body, ragged=ragged, unroll=unroll)

    def one_vector(
        self,
        emitter: Emitter,
        index: Size,
        first: Int,
        count: Int,
        body: Callable[[Emitter, Int], None],
        lanes: int = 0,
    ) -> None:
        """`each_vector` for a count from 1 to the lanes, which by default are the target's."""
        lanes = lanes or self.lanes
        with self.when(self.value(count).equals(lanes)):
            body(emitter.vector(index, first, lanes), 0)
        if not isinstance(count, int) or count < lanes:
            with self.otherwise():
                body(emitter.vector(index, first, lanes, self.first_lanes(count, lanes)), 0)

    def each_vector(
        self,
        emitter: Emitter,
        index: Size,
        first: Int,
        count: Int,
        body: Callable[[Emitter, Int], None],
        *,
        ragged: bool = True,
        unroll: bool = True,
    ) -> None:
        """Run `body(emitter, done)` over `count` steps of an index, a vector at a time.

        Turn `ragged` off where `count` is sure to be whole vectors.
        """
        lanes = self.lanes
        whole = count // lanes * lanes if ragged else count
        if isinstance(whole, int) and whole <= (_MOST_UNROLLED if unroll else 1) * lanes:
            for step in range(0, whole, lanes):
                body(emitter.vector(index, first + step, lanes), step)
        else:
            with self.loop(0, whole, lanes) as done:
                body(emitter.vector(index, first + done, lanes), done)
        if isinstance(count, int) and count % lanes == 0:
            return
        if ragged:
            with self.when(self.value(whole) < count):
                mask = self.first_lanes(count - whole, lanes)
                body(emitter.vector(index, first + whole, lanes, mask), whole)


class SimdKernel(Protocol):
    """A kernel, described by hashable data."""

    @property
    def units(self) -> Size:
        """How many independent pieces the work falls into."""

    @property
    def unit_cost(self) -> Size:
        """Roughly the cycles that one takes: this decides how finely threads share them."""

    def emit(self, k: TaskBuilder) -> None: ...

    def __hash__(self) -> int: ...


def blocks_for_threads(other_units: Size, per_thread: int = UNITS_PER_THREAD) -> Size:
    """How many blocks of rows give all threads enough units. One thread needs none."""
    return ceil_div(minimum(THREADS - 1, 1) * THREADS * per_thread, other_units)


def cost_of(*exprs: Expr) -> int:
    """Roughly the cycles for one vector of these expressions."""
    work = [expr for expr in walk(*exprs) if not isinstance(expr, Const)]
    return sum(12 if expr.operation in LIBRARY_FUNCTIONS else 1 for expr in work)
