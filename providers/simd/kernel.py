"""From a kernel's description to its code, and to the tasks that threads share it in."""

import io
import pickle
from typing import Any
from weakref import WeakValueDictionary

from mortise.compiler import cache
from mortise.compiler.sizes.symbolic import (
    Atom,
    Size,
    SymInt,
    ceil_div,
    maximum,
    minimum,
    product,
    total,
)
from mortise.providers.simd.fingerprint import fingerprint, generator_version
from mortise.providers.simd.kernels.task import THREADS, Parameter, SimdKernel, TaskBuilder
from mortise.providers.simd.native import dispatch, jit
from mortise.providers.simd.native.target import Target

_SHORTEST_TASK = 8_000
"""In cycles. Handing a task to another core, with its data, costs a good part of this."""
_LONGEST_TASK = 20_000_000
"""In cycles: a run can be interrupted only between tasks."""
_TASKS_PER_THREAD = 16
"""More tasks even out the finish; fewer repeat less set-up."""


class CompiledKernel:
    parameters: list[Parameter]
    scratch_bytes: Size
    exact_magnitudes: list[Size]

    def __init__(self, description: SimdKernel, target: Target) -> None:
        # Writing a kernel's source takes longer than all else in a warm start, so the cache is
        # asked by description first.
        key = cache.key_of(fingerprint((description, target)), generator_version(), jit.toolchain())
        entry = cache.fetch(key, lambda: _generate(description, target))
        image, self.parameters, self.scratch_bytes, self.exact_magnitudes = pickle.loads(entry)
        self.code = jit.link(image)
        self.units, cost = description.units, maximum(description.unit_cost, 1)
        self.cost = self.units * cost
        even = minimum(ceil_div(self.units, THREADS * _TASKS_PER_THREAD), _LONGEST_TASK // cost)
        shortest = maximum(
            ceil_div(_SHORTEST_TASK, cost), ceil_div(self.units, dispatch.MOST_TASKS)
        )
        self.grain = maximum(even, shortest)
        self.tasks = ceil_div(self.units, self.grain)


_kernels: WeakValueDictionary[tuple[SimdKernel, Target], CompiledKernel] = WeakValueDictionary()


def kernel_of(description: SimdKernel, target: Target) -> CompiledKernel:
    kernel = _kernels.get((description, target))
    if kernel is None:
        kernel = _kernels[description, target] = CompiledKernel(description, target)
    return kernel


def _generate(description: SimdKernel, target: Target) -> bytes:
    task, entry = TaskBuilder(target), io.BytesIO()
    description.emit(task)
    needs = list(task.parameters), task.scratch_bytes, task.integers.exact_magnitudes()
    _FormulaPickler(entry).dump((jit.compiled(task), *needs))
    return entry.getvalue()


class _FormulaPickler(pickle.Pickler):
    """Formulas are interned, so they come back through their constructors."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Atom):
            return type(value), value.operands
        return (_polynomial, (value.terms,)) if isinstance(value, SymInt) else NotImplemented


def _polynomial(terms: Any) -> Size:
    return total(product(atoms) * factor for atoms, factor in terms)
