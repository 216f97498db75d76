"""From a kernel's description to its object code, and to the tasks that threads share it in."""

import pickle
from weakref import WeakValueDictionary

from mortise.compiler import cache
from mortise.compiler.kernel.parameters import Parameter
from mortise.compiler.release import release
from mortise.compiler.sizes.symbolic import Size, ceil_div, maximum, minimum
from mortise.providers.simd.fingerprint import fingerprint
from mortise.providers.simd.kernels.task import THREADS, SimdKernel, TaskBuilder
from mortise.providers.simd.native import dispatch, jit
from mortise.providers.simd.native.loader import MachineCode
from mortise.providers.simd.native.target import Target

_SHORTEST_TASK = 8_000
"""In cycles. Handing a task to another core, with its data, costs a good part of this."""
_LONGEST_TASK = 20_000_000
"""In cycles: a run can be interrupted only between tasks."""
_TASKS_PER_THREAD = 16
"""More tasks even out the finish; fewer repeat less set-up."""


class CompiledKernel:
    """Plain data, which does not refer to the description that it was made from."""

    code: MachineCode
    parameters: list[Parameter]
    scratch_bytes: Size
    exact_magnitudes: list[Size]

    def __init__(self, description: SimdKernel, target: Target) -> None:
        # Writing a kernel's source takes longer than all else in a warm start, so the cache is
        # asked by description first.
        key = cache.key_of(fingerprint((description, target)), release(), jit.toolchain())
        entry = pickle.loads(cache.fetch(key, lambda: _cache_entry(emitted(description, target))))
        self.code, self.parameters, self.scratch_bytes, self.exact_magnitudes = entry
        self.units, cost = description.units, maximum(description.unit_cost, 1)
        self.cost = self.units * cost
        even = minimum(ceil_div(self.units, THREADS * _TASKS_PER_THREAD), _LONGEST_TASK // cost)
        fewest_units = ceil_div(self.units, dispatch.MOST_TASKS)
        shortest = maximum(ceil_div(_SHORTEST_TASK, cost), fewest_units)
        tasks = ceil_div(self.units, maximum(even, shortest))
        # A few tasks have to divide evenly among the threads that they suffice for.
        tasks = maximum(tasks // THREADS * THREADS, minimum(tasks, THREADS))
        self.grain = maximum(ceil_div(self.units, maximum(tasks, 1)), 1)
        self.tasks = ceil_div(self.units, self.grain)


_kernels: WeakValueDictionary[tuple[SimdKernel, Target], CompiledKernel] = WeakValueDictionary()


def kernel_of(description: SimdKernel, target: Target) -> CompiledKernel:
    kernel = _kernels.get((description, target))
    if kernel is None:
        kernel = _kernels[description, target] = CompiledKernel(description, target)
    return kernel


def emitted(description: SimdKernel, target: Target) -> TaskBuilder:
    task = TaskBuilder(target)
    description.emit(task)
    return task


def _cache_entry(task: TaskBuilder) -> bytes:
    needs = list(task.parameters), task.scratch_bytes, task.integers.exact_magnitudes()
    return pickle.dumps((jit.compiled(task), *needs))
