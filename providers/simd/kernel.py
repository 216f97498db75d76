"""From a kernel's description to its object code, and to the tasks that threads share it in."""

import copy
import pickle
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Self

from mortise.compiler import cache
from mortise.compiler.kernel.parameters import Parameter
from mortise.compiler.release import release
from mortise.compiler.schedule.starts import resolved
from mortise.compiler.sizes.symbolic import Size, ceil_div, maximum, minimum
from mortise.providers.simd.fingerprint import fingerprint
from mortise.providers.simd.kernels.jumps import NextIteration
from mortise.providers.simd.kernels.task import THREADS, SimdKernel, TaskBuilder
from mortise.providers.simd.microkernels.interface import MicroKernel
from mortise.providers.simd.native import dispatch, jit
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.llvm_module import TOOLCHAIN
from mortise.providers.simd.native.loader import MachineCode
from mortise.providers.simd.native.target import Target
from mortise.providers.simd.planning.plan import SimdLaunch

_SHORTEST_TASK = 8_000
"""In cycles. Handing a task to another core, with its data, costs a good part of this."""
_LONGEST_TASK = 20_000_000
"""In cycles: a run can be interrupted only between tasks."""
_TASKS_PER_THREAD = 16
"""More tasks even out the finish; fewer repeat less set-up."""


class CompiledKernel:
    """Plain data, which does not refer to the description that it was made from."""

    parameters: list[Parameter]
    scratch_bytes: Size
    exact_magnitudes: list[Size]

    def __init__(self, description: SimdKernel, target: Target, batch: jit.Batch) -> None:
        self._code: list[MachineCode] = []
        # Writing a kernel's source takes long, so the cache is asked by description first.
        key = cache.key_of(fingerprint((description, target)), release(), TOOLCHAIN)
        if (entry := cache.read(key)) is not None:
            code, self.parameters, self.scratch_bytes, self.exact_magnitudes = pickle.loads(entry)
            self._code.append(code)
        else:
            task = emitted(description, target)
            self.parameters, self.scratch_bytes = list(task.parameters), task.scratch_bytes
            self.exact_magnitudes = task.integers.exact_magnitudes()
            batch.add(task, partial(self._receive, key))
        self.units, cost = description.units, maximum(description.unit_cost, 1)
        self.cost = self.units * cost
        even = minimum(ceil_div(self.units, THREADS * _TASKS_PER_THREAD), _LONGEST_TASK // cost)
        fewest_units = ceil_div(self.units, dispatch.MOST_TASKS)
        shortest = maximum(ceil_div(_SHORTEST_TASK, cost), fewest_units)
        tasks = ceil_div(self.units, maximum(even, shortest))
        # A few tasks have to divide evenly among the threads that they suffice for.
        self.tasks = maximum(tasks // THREADS * THREADS, minimum(tasks, THREADS))

    @property
    def code(self) -> MachineCode:
        """It is there once the batch is finished."""
        return self._code[0]

    def at(self, starts: Mapping[Size, Size]) -> Self:
        """The kernel with the parameters of one launch."""
        own = copy.copy(self) if starts else self
        own.parameters = resolved(self.parameters, starts)
        own.exact_magnitudes = resolved(self.exact_magnitudes, starts)
        return own

    def _receive(self, key: str, code: MachineCode) -> None:
        self._code.append(code)
        entry = code, self.parameters, self.scratch_bytes, self.exact_magnitudes
        cache.write(key, pickle.dumps(entry))


_Table = tuple[MachineCode, ...]

_tables: dict[Hashable, _Table] = {}
"""The micro-kernels and the scheduler serve all models, so they are kept for the process."""


class StageCode:
    """The functions of one stage. Each is written when it is first asked for, and compiled while
    the next ones are planned and written."""

    def __init__(self, target: Target, batch: jit.Batch) -> None:
        self.target, self._batch = target, batch
        self._kernels: dict[SimdKernel, CompiledKernel] = {}
        self._unfinished: dict[Hashable, dict[int, MachineCode]] = {}
        self._scheduler = "scheduler", target.is_x86
        self._prepare_table(self._scheduler, partial(dispatch.functions, target.is_x86))

    def prepare(self, launch: SimdLaunch) -> None:
        if not isinstance(launch.kernel, NextIteration):  # It is completed after the planning.
            self.kernel(launch.kernel)
        for buffer in launch.buffers:
            if isinstance(buffer, MicroKernel):
                self._prepare_table(buffer, buffer.functions)

    def kernel(self, description: SimdKernel) -> CompiledKernel:
        if (kernel := self._kernels.get(description)) is None:
            kernel = CompiledKernel(description, self.target, self._batch)
            self._kernels[description] = kernel
        return kernel

    def finish(self) -> None:
        """From now on the kernels have their code, and the next two methods may be called."""
        self._batch.finish()
        for key, codes in self._unfinished.items():
            _tables[key] = tuple(codes[number] for number in range(len(codes)))

    def functions_of(self, table: MicroKernel) -> _Table:
        return _tables[table]

    def scheduler(self) -> _Table:
        return _tables[self._scheduler]

    def _prepare_table(self, key: Hashable, write: Callable[[], Iterable[NativeFunction]]) -> None:
        if key not in _tables and key not in self._unfinished:
            codes = self._unfinished[key] = {}
            for number, function in enumerate(write()):
                self._batch.add(function, partial(codes.__setitem__, number))


def emitted(description: SimdKernel, target: Target) -> TaskBuilder:
    task = TaskBuilder(target)
    description.emit(task)
    return task
