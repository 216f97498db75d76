"""Loads a stage's image, and runs it at any sizes in one native call."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from mortise.compiler.arrays import Array, DType
from mortise.compiler.errors import Declined, OutOfRoom, Unsupported, failed_check
from mortise.providers.compiled.workspace import Arena, Workspace
from mortise.providers.run_state import current_run, raise_if_cancelled
from mortise.providers.simd.image import ProgramImage
from mortise.providers.simd.native.loader import Code, MachineCode
from mortise.providers.simd.native.memory import address_of
from mortise.providers.simd.native.pool import ffi, shared_pool
from mortise.providers.simd.native.records import (
    ERROR_FLAG,
    FIRST_FAILURE,
    FIRST_OPERAND,
    RECORD_WORDS,
    JobAction,
    JobField,
    LaunchField,
    TimeField,
)
from mortise.providers.tensors import HOST, Tensor
from mortise.providers.tensors.bound import block_of, fit
from mortise.providers.tensors.host import bytes_of
from mortise.providers.tensors.steady import SteadyTargets

_WORTH_WAKING = 45_000
"""A run wakes a worker for every so many cycles."""

_START, _RESUME, _ABANDON = map(int, JobAction)
_COMPLETE = int(JobField.COMPLETE)


class _SimdFrame:
    """The values and the job of one run. It is reused, since the next often has the same sizes."""

    def __init__(self, values: Array, job: Array) -> None:
        self.values, self.job, self.job_address = values, job, address_of(job)
        # A run reads and writes the two arrays through cffi, which is quicker than NumPy.
        self.words: Any = ffi.cast("int64_t *", address_of(values))
        self.pointers: Any = ffi.cast("void **", address_of(values))
        self.job_words: Any = ffi.cast("int64_t *", self.job_address)
        self.symbols: tuple[int, ...] | None = None
        self.shapes: Sequence[tuple[int, ...]] = ()
        self.offsets: tuple[int, ...] = ()
        self.needs: tuple[int, ...] = ()
        self.workers = self.arena_serial = 0
        self.steady = 0
        """The serial of the `SteadyTargets` whose addresses it holds, if any."""


class ProgramHost(Protocol):
    """What the programs of one session share."""

    threads: int
    workspace: Workspace


class SimdProgram:
    def __init__(self, image: ProgramImage, host: ProgramHost) -> None:
        self.image, self._host = image, host
        self._threads, self._workspace = host.threads, host.workspace
        self._pool = shared_pool(image.scheduler)
        self._frames: list[_SimdFrame] = []
        self._dtypes, self._output_names = image.output_dtypes, image.output_names
        self._changing, self._arena_slots = image.changing, image.arena_slots
        self._operands = slice(FIRST_OPERAND, image.arena_slots.start)

        self._code, self._table = Code(image.kernels), image.launches.copy()
        self._tasks = self._table[:, LaunchField.TASKS]
        functions, parameters = self._table.T[[LaunchField.FUNCTION, LaunchField.PARAMETERS]]
        self._table[:, LaunchField.FUNCTION] = np.take(self._code.addresses, functions)
        places = image.parameter_places
        self._table[:, LaunchField.PARAMETERS] = address_of(places) + places.itemsize * parameters

        self._template = image.values.copy()
        for place, array in image.constants.items():
            self._template[place] = address_of(array)
        for place, codes in image.microkernels.items():
            self._template[place] = address_of(_loaded_table(codes)[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return SimdProgram, (self.image, self._host)

    def _resize(self, frame: _SimdFrame, symbols: tuple[int, ...]) -> None:
        frame.symbols = None
        values = self.image.sizes(self._threads, *symbols)
        sizes, arena_slots, scratch, (cost,), *frame.shapes = values
        try:
            frame.values[self._changing] = sizes
        except OverflowError:
            frame.values.view(np.uint64)[self._changing] = [size % (1 << 64) for size in sizes]
        threads = min(self._threads, cost // _WORTH_WAKING + 1)
        if threads > 2:  # No launch could use more workers than it has tasks.
            threads = min(threads, max(int(frame.values[self._tasks].max()), 1))
        frame.workers = threads - 1
        frame.job[JobField.SLOT_COUNT] = threads
        frame.job[JobField.SCRATCH_STRIDE] = stride = max(scratch) + 8 * RECORD_WORDS
        frame.offsets = tuple(accumulate(arena_slots, initial=threads * stride))
        frame.needs, frame.arena_serial = frame.offsets[-1:], 0
        frame.symbols = symbols

    def _use_arena(self, frame: _SimdFrame, arena: Arena) -> None:
        frame.arena_serial = arena.serial
        frame.job[JobField.SCRATCH] = address = arena.blocks[0].position
        frame.values[self._arena_slots] = [address + n for n in frame.offsets[:-1]]

    def run(
        self, symbols: tuple[int, ...], inputs: Sequence[Any], targets: Sequence[Tensor | None]
    ) -> list[Any]:
        pool = self._pool
        try:
            frame = self._frames.pop()
        except IndexError:
            values = self._template.copy()
            frame = _SimdFrame(values, pool.new_job(self._table, values, self._threads))
        if frame.symbols != symbols:
            self._resize(frame, symbols)
        if pool.workers < frame.workers:
            pool.grow(frame.workers)
        run = current_run.get()
        arena = self._workspace.lease(frame.needs, run)
        if arena.serial != frame.arena_serial:
            self._use_arena(frame, arena)

        outputs: list[Any]
        steady = targets if type(targets) is SteadyTargets else None
        if (
            steady is not None
            and steady.serial == frame.steady
            and steady.have_shapes(frame.shapes)
        ):
            outputs = list(steady)
            for number in steady.changing:
                frame.pointers[FIRST_OPERAND + number] = _memory_of(inputs[number])
            for number in steady.unbound:
                outputs[number] = np.empty(frame.shapes[number], self._dtypes[number])
                frame.pointers[FIRST_OPERAND + len(inputs) + number] = _memory_of(outputs[number])
        else:
            if any(targets):
                outputs = list(
                    map(_output, frame.shapes, self._dtypes, targets, self._output_names)
                )
            else:
                outputs = list(map(np.empty, frame.shapes, self._dtypes))
            operands = [*inputs, *outputs]
            try:
                memories = list(map(ffi.from_buffer, operands))
            except (TypeError, ValueError):
                memories = list(map(_memory_of, operands))
            frame.pointers[self._operands] = memories
            frame.steady = 0 if steady is None else steady.serial

        job, job_words = frame.job_address, frame.job_words
        events = run.events if run else None
        if events is not None:
            times = np.zeros((len(self._table), len(TimeField)), np.int64)
            job_words[JobField.TIMES] = address_of(times)
        try:
            pool.run(job, _START)
            while not job_words[_COMPLETE]:
                raise_if_cancelled()
                pool.run(job, _RESUME)
        except BaseException:
            pool.run(job, _ABANDON)  # The workers must let go of the memory before we do.
            raise
        if events is not None:
            job_words[JobField.TIMES] = 0
            rows = enumerate(times.tolist())
            visited = [(n, start, start + total, visits) for n, (start, total, visits) in rows]
            events += self.image.profiler.events(symbols, visited)
        failure = self._failure(frame) if frame.words[ERROR_FLAG] else None
        self._workspace.release(arena, run)
        self._frames.append(frame)
        if failure:
            raise failure
        return outputs

    def _failure(self, frame: _SimdFrame) -> Exception:
        check, (first, value, bound) = (
            frame.words[ERROR_FLAG],
            frame.words[FIRST_FAILURE:FIRST_OPERAND],
        )
        frame.words[ERROR_FLAG] = frame.words[FIRST_FAILURE] = 0
        message = self.image.check_messages[check]
        if check in self.image.loop_checks:
            return Declined(Unsupported("its iterations need different code"), message)
        if check - 1 in self.image.loop_checks:
            return OutOfRoom()
        return failed_check(self.image.check_messages[first], (value, bound))


@cache
def _loaded_table(functions: tuple[MachineCode, ...]) -> tuple[Array, Code]:
    """Micro-kernels serve all layers of all models, so they stay loaded for the process."""
    code = Code(functions)
    return np.array(code.addresses, np.int64), code


def _output(shape: tuple[int, ...], dtype: DType, target: Tensor | None, name: str) -> Any:
    if target is None:
        return np.empty(shape, dtype)
    fit(target, shape, name)
    return target


def _memory_of(value: Array | Tensor) -> Any:
    """Also for handles, and for the element types that Python's buffer protocol lacks."""
    memory: Any = block_of(value, HOST).host if isinstance(value, Tensor) else bytes_of(value)
    return ffi.from_buffer(memory)
