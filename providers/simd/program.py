"""A planned stage, ready to run at any sizes in one native call."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from mortise.compiler.dtypes import BF16, I64, U16, Array
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.schedule import layout
from mortise.compiler.schedule.memory import plan_memory
from mortise.compiler.sizes.evaluation import evaluator
from mortise.compiler.sizes.formula import Size, Symbol, ceil_div, maximum, minimum, total
from mortise.providers.contract import raise_if_cancelled
from mortise.providers.simd.kernels.task import COMPLAINT, THREADS, Check, Description, Slot, Task
from mortise.providers.simd.native import dispatch, jit
from mortise.providers.simd.native.dispatch import LINE, Action, Job
from mortise.providers.simd.native.function import CACHE_LINE
from mortise.providers.simd.native.memory import address_of, allocate
from mortise.providers.simd.native.pool import ffi, shared_pool
from mortise.providers.simd.native.target import Target
from mortise.providers.simd.planning.plan import Launch

_SHORTEST_TASK = 8_000
"""In cycles. Handing a task to another core, with its data, costs a good part of this."""
_LONGEST_TASK = 20_000_000
"""In cycles: a run can be interrupted only between tasks."""
_TASKS_PER_THREAD = 16
"""More tasks even out the finish; fewer repeat less set-up."""
_WORTH_WAKING = 60_000
"""A run of fewer cycles than this stays on the calling thread."""

_START, _RESUME, _ABANDON = map(int, Action)
_COMPLETE = int(Job.COMPLETE)


class _Kernel:
    def __init__(self, description: Description, target: Target) -> None:
        task = Task(target)
        description.emit(task)
        self.code = jit.load(task)
        self.parameters = list(task.parameters)
        self.scratch_bytes = task.scratch_bytes
        self.units, cost = description.units, maximum(description.unit_cost, 1)
        self.cost = self.units * cost
        even = minimum(ceil_div(self.units, THREADS * _TASKS_PER_THREAD), _LONGEST_TASK // cost)
        shortest = maximum(
            ceil_div(_SHORTEST_TASK, cost), ceil_div(self.units, dispatch.MOST_TASKS)
        )
        self.grain = maximum(even, shortest)
        self.tasks = ceil_div(self.units, self.grain)


_kernels: WeakValueDictionary[tuple[Description, Target], _Kernel] = WeakValueDictionary()


class Workspace:
    """The arenas of one session. Its stages take turns with one; concurrent runs get their own."""

    def __init__(self) -> None:
        self.idle: list[tuple[Array, int]] = []


@dataclass(slots=True)
class _Frame:
    """What one run writes. It is kept, since the next run often has the same sizes."""

    values: Array
    job: Array
    job_address: int
    words: Any
    pointers: Any
    job_words: Any
    symbols: tuple[int, ...] | None = None
    shapes: Sequence[tuple[int, ...]] = ()
    offsets: tuple[int, ...] = ()
    workers: int = 0
    arena_bytes: int = 0
    arena_address: int = 0


class SimdProgram:
    """A run's *values* are: the complaint, input and output addresses, constants, the addresses of
    the arena's bays, and sizes. Launches refer to them by place."""

    def __init__(
        self,
        launches: Sequence[Launch],
        symbols: Sequence[Symbol],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        target: Target,
        threads: int,
        workspace: Workspace,
    ) -> None:
        self.launches = launches
        self._threads = threads
        self._workspace = workspace
        self._pool = shared_pool()
        self._frames: list[_Frame] = []
        self._dtypes = [tensor.dtype for tensor in outputs]
        self._has_buffers = all(tensor.dtype != BF16 for tensor in (*inputs, *outputs))
        self._complaints = ["", *(text for launch in launches for text in launch.complaints)]
        self._kernels = [_kernel(launch.kernel, target) for launch in launches]
        self._kept: list[Array] = []
        memory = plan_memory([launch.buffers for launch in launches], CACHE_LINE)

        self._first_bay = 1 + len(inputs) + len(outputs)
        self._first_size = self._first_bay + len(memory.bays)
        sizes: dict[Size, int] = {}

        def place_of_size(size: Size) -> int:
            return sizes.setdefault(size, self._first_size + len(sizes))

        def place_of(buffer: layout.Buffer) -> int:
            match buffer:
                case layout.InputBuffer(number):
                    return 1 + number
                case layout.OutputBuffer(number):
                    return 1 + len(inputs) + number
                case layout.ArenaBuffer():
                    return self._first_bay + memory.bay_of[buffer]
            return place_of_size(self._keep(buffer))

        rows, checks = [], 1
        for launch, kernel in zip(launches, self._kernels, strict=True):
            places = [
                place_of(launch.buffers[parameter.number])
                if isinstance(parameter, Slot)
                else place_of_size(
                    checks + parameter.number if isinstance(parameter, Check) else parameter
                )
                for parameter in kernel.parameters
            ]
            checks += len(launch.complaints)
            self._kept.append(np.array(places, np.int32))
            geometry = map(place_of_size, (kernel.units, kernel.grain, kernel.tasks))
            rows.append([kernel.code.address, address_of(self._kept[-1]), *geometry])
        self._table = np.array(rows, np.int64)

        self._template = np.zeros(self._first_size + len(sizes), np.int64)
        for size, place in sizes.items():
            if isinstance(size, int):
                self._template[place] = size
        changing = [size for size in sizes if not isinstance(size, int)]
        self._changing = np.array([sizes[size] for size in changing], np.intp)
        distinct = list(dict.fromkeys(self._kernels))
        self._evaluate = evaluator(
            [THREADS, *symbols],
            [
                changing,
                memory.bays,
                [kernel.scratch_bytes for kernel in distinct] + [0],
                [total(kernel.cost for kernel in self._kernels if kernel.units != 1)],
                *(tensor.shape for tensor in outputs),
            ],
        )

    def _keep(self, buffer: layout.Buffer) -> int:
        if isinstance(buffer, layout.WeightBuffer):
            array = buffer.weight.derived("host", buffer.weight.array)
        else:
            assert isinstance(buffer, layout.PreparedBuffer)
            array = buffer.memory
        self._kept.append(array)
        return address_of(array)

    def _new_frame(self) -> _Frame:
        values = self._template.copy()
        job = allocate(8 * (Job.FIRST_SEAT + LINE * self._threads)).view(I64)
        job[Job.POOL], job[Job.VALUES] = self._pool.address, address_of(values)
        job[Job.LAUNCHES], job[Job.LAUNCH_COUNT] = address_of(self._table), len(self._table)
        job[Job.COMPLETE] = 1
        words, pointers = (ffi.cast(kind, address_of(values)) for kind in ("int64_t *", "void **"))
        return _Frame(
            values, job, address_of(job), words, pointers, ffi.cast("int64_t *", address_of(job))
        )

    def _resize(self, frame: _Frame, symbols: tuple[int, ...]) -> None:
        frame.symbols = None
        sizes, bays, scratch, (cost,), *frame.shapes = self._evaluate(self._threads, *symbols)
        frame.values[self._changing] = sizes
        seats = self._threads if cost >= _WORTH_WAKING else 1
        frame.workers = seats - 1
        frame.job[Job.SEATS] = seats
        frame.job[Job.SCRATCH_STRIDE] = stride = max(scratch) + 8 * LINE
        frame.offsets = tuple(accumulate(bays, initial=seats * stride))
        frame.arena_bytes, frame.arena_address = frame.offsets[-1], 0
        frame.symbols = symbols

    def _move(self, frame: _Frame, address: int) -> None:
        frame.job[Job.SCRATCH] = frame.arena_address = address
        frame.values[self._first_bay : self._first_size] = [address + n for n in frame.offsets[:-1]]

    def run(self, symbols: tuple[int, ...], inputs: Sequence[Array]) -> list[Array]:
        idle, pool = self._workspace.idle, self._pool
        try:
            frame = self._frames.pop()
        except IndexError:
            frame = self._new_frame()
        if frame.symbols != symbols:
            self._resize(frame, symbols)
        if pool.workers < frame.workers:
            pool.grow(frame.workers)
        try:
            arena = idle.pop()
        except IndexError:
            arena = _new_arena(frame.arena_bytes)
        if len(arena[0]) < frame.arena_bytes:
            del arena  # Before its successor exists.
            arena = _new_arena(frame.arena_bytes)
        if arena[1] != frame.arena_address:
            self._move(frame, arena[1])

        outputs = list(map(np.empty, frame.shapes, self._dtypes))
        arrays = [*inputs, *outputs]
        if not self._has_buffers:
            arrays = [array.view(U16) if array.dtype == BF16 else array for array in arrays]
        frame.pointers[1 : self._first_bay] = list(map(ffi.from_buffer, arrays))  # type: ignore[arg-type]
        job, job_words = frame.job_address, frame.job_words
        try:
            pool.run(job, _START)
            while not job_words[_COMPLETE]:
                raise_if_cancelled()
                pool.run(job, _RESUME)
        except BaseException:
            pool.run(job, _ABANDON)  # The workers must let go of the memory before we do.
            raise
        complaint = frame.words[COMPLAINT]
        frame.words[COMPLAINT] = 0
        idle.append(arena)
        self._frames.append(frame)
        if complaint:
            raise InvalidArgument(self._complaints[complaint])
        return outputs


def _new_arena(nbytes: int) -> tuple[Array, int]:
    # Untouched pages cost nothing, and room to grow saves faulting in a new arena for each size.
    memory = allocate(nbytes + min(3 * nbytes, 1 << 30))
    return memory, address_of(memory)


def _kernel(description: Description, target: Target) -> _Kernel:
    kernel = _kernels.get((description, target))
    if kernel is None:
        kernel = _kernels[description, target] = _Kernel(description, target)
    return kernel
