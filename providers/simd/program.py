"""A planned stage, ready to run at any sizes in one native call."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from mortise.compiler.dtypes import Array, DType
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.schedule import layout
from mortise.compiler.schedule.memory import plan_memory
from mortise.compiler.sizes.bounds import require_exact, wrapped
from mortise.compiler.sizes.evaluation import evaluator
from mortise.compiler.sizes.symbolic import Size, total
from mortise.providers.compiled.program import StageGraph
from mortise.providers.compiled.workspace import Arena, Workspace
from mortise.providers.run_state import current_run, raise_if_cancelled
from mortise.providers.simd.kernel import kernel_of
from mortise.providers.simd.kernels.task import ERROR_FLAG, THREADS, BufferAddress, CheckNumber
from mortise.providers.simd.native.dispatch import RECORD_WORDS, JobAction, JobField
from mortise.providers.simd.native.function import CACHE_LINE
from mortise.providers.simd.native.memory import address_of
from mortise.providers.simd.native.pool import ffi, shared_pool
from mortise.providers.simd.native.target import Target
from mortise.providers.simd.planning.plan import SimdLaunch
from mortise.providers.simd.profiler import Profiler
from mortise.providers.tensors import HOST, Tensor
from mortise.providers.tensors.bound import block_of, fit
from mortise.providers.tensors.host import bytes_of

_WORTH_WAKING = 60_000
"""A run of fewer cycles than this stays on the calling thread."""

_START, _RESUME, _ABANDON = map(int, JobAction)
_COMPLETE = int(JobField.COMPLETE)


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
    needs: tuple[int, ...] = ()
    arena_serial: int = 0


class SimdProgram:
    """A run's *values* are: the complaint, input and output addresses, constants, the addresses of
    the arena's arena_slots, and sizes. Launches refer to them by place."""

    def __init__(
        self,
        launches: Sequence[SimdLaunch],
        graph: StageGraph,
        target: Target,
        threads: int,
        workspace: Workspace,
    ) -> None:
        inputs, outputs = graph.inputs, graph.outputs
        self.launches = launches
        self._profiler = Profiler(launches, graph)
        self._output_names = graph.output_names
        self._threads = threads
        self._workspace = workspace
        self._pool = shared_pool()
        self._frames: list[_Frame] = []
        self._dtypes = [tensor.dtype for tensor in outputs]
        self._check_messages = [
            "",
            *(text for launch in launches for text in launch.check_messages),
        ]
        self._kernels = [kernel_of(launch.kernel, target) for launch in launches]
        distinct = list(dict.fromkeys(self._kernels))
        require_exact(bound for kernel in distinct for bound in kernel.exact_magnitudes)
        self._kept: list[Array] = []
        memory = plan_memory([launch.buffers for launch in launches], CACHE_LINE)

        self._first_arena_slot = 1 + len(inputs) + len(outputs)
        self._first_size = self._first_arena_slot + len(memory.slot_bytes)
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
                    return self._first_arena_slot + memory.slot_of[buffer]
            return place_of_size(self._keep(buffer))

        rows, checks = [], 1
        for launch, kernel in zip(launches, self._kernels, strict=True):
            places = [
                place_of(launch.buffers[parameter.number])
                if isinstance(parameter, BufferAddress)
                else place_of_size(
                    checks + parameter.number if isinstance(parameter, CheckNumber) else parameter
                )
                for parameter in kernel.parameters
            ]
            checks += len(launch.check_messages)
            self._kept.append(np.array(places, np.int32))
            geometry = map(place_of_size, (kernel.units, kernel.grain, kernel.tasks))
            rows.append([kernel.code.address, address_of(self._kept[-1]), *geometry])
        self._table = np.array(rows, np.int64)

        self._template = np.zeros(self._first_size + len(sizes), np.int64)
        for size, place in sizes.items():
            if isinstance(size, int):
                self._template[place] = wrapped(size)
        changing = [size for size in sizes if not isinstance(size, int)]
        self._changing = np.array([sizes[size] for size in changing], np.intp)
        self._evaluate = evaluator(
            [THREADS, *graph.symbols],
            [
                changing,
                memory.slot_bytes,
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
        job = self._pool.new_job(self._table, values, self._threads)
        words, pointers = (ffi.cast(kind, address_of(values)) for kind in ("int64_t *", "void **"))
        return _Frame(
            values, job, address_of(job), words, pointers, ffi.cast("int64_t *", address_of(job))
        )

    def _resize(self, frame: _Frame, symbols: tuple[int, ...]) -> None:
        frame.symbols = None
        sizes, arena_slots, scratch, (cost,), *frame.shapes = self._evaluate(
            self._threads, *symbols
        )
        try:
            frame.values[self._changing] = sizes
        except OverflowError:
            frame.values[self._changing] = list(map(wrapped, sizes))
        threads = self._threads if cost >= _WORTH_WAKING else 1
        frame.workers = threads - 1
        frame.job[JobField.SLOT_COUNT] = threads
        frame.job[JobField.SCRATCH_STRIDE] = stride = max(scratch) + 8 * RECORD_WORDS
        frame.offsets = tuple(accumulate(arena_slots, initial=threads * stride))
        frame.needs, frame.arena_serial = frame.offsets[-1:], 0
        frame.symbols = symbols

    def _move(self, frame: _Frame, arena: Arena) -> None:
        frame.arena_serial = arena.serial
        frame.job[JobField.SCRATCH] = address = arena.blocks[0].position
        frame.values[self._first_arena_slot : self._first_size] = [
            address + n for n in frame.offsets[:-1]
        ]

    def run(
        self, symbols: tuple[int, ...], inputs: Sequence[Any], targets: Sequence[Tensor | None]
    ) -> list[Any]:
        pool = self._pool
        try:
            frame = self._frames.pop()
        except IndexError:
            frame = self._new_frame()
        if frame.symbols != symbols:
            self._resize(frame, symbols)
        if pool.workers < frame.workers:
            pool.grow(frame.workers)
        run = current_run.get()
        arena = self._workspace.lease(frame.needs, run)
        if arena.serial != frame.arena_serial:
            self._move(frame, arena)

        outputs: list[Any]
        if any(targets):
            outputs = list(map(_output, frame.shapes, self._dtypes, targets, self._output_names))
        else:
            outputs = list(map(np.empty, frame.shapes, self._dtypes))
        operands = [*inputs, *outputs]
        try:
            memories = list(map(ffi.from_buffer, operands))
        except (TypeError, ValueError):
            memories = list(map(_memory_of, operands))
        frame.pointers[1 : self._first_arena_slot] = memories
        job, job_words = frame.job_address, frame.job_words
        events = run.events if run else None
        if events is not None:
            starts = np.zeros(len(self.launches) + 1, np.int64)
            job_words[JobField.TIMESTAMPS] = address_of(starts)
        try:
            pool.run(job, _START)
            while not job_words[_COMPLETE]:
                raise_if_cancelled()
                pool.run(job, _RESUME)
        except BaseException:
            pool.run(job, _ABANDON)  # The workers must let go of the memory before we do.
            raise
        if events is not None:
            job_words[JobField.TIMESTAMPS] = 0
            events += self._profiler.events(symbols, starts.tolist())
        complaint = frame.words[ERROR_FLAG]
        frame.words[ERROR_FLAG] = 0
        self._workspace.release(arena)
        self._frames.append(frame)
        if complaint:
            raise InvalidArgument(self._check_messages[complaint])
        return outputs


def _output(shape: tuple[int, ...], dtype: DType, target: Tensor | None, name: str) -> Any:
    if target is None:
        return np.empty(shape, dtype)
    fit(target, shape, name)
    return target


def _memory_of(value: Array | Tensor) -> Any:
    """Also for handles, and for the element types that Python's buffer protocol lacks."""
    memory: Any = block_of(value, HOST).host if isinstance(value, Tensor) else bytes_of(value)
    return ffi.from_buffer(memory)
