"""A kernel as OpenCL C, written once for all the launches that share it."""

from weakref import WeakValueDictionary

from mortise.compiler.kernel.opencl import render
from mortise.compiler.sizes.symbolic import product
from mortise.providers.opencl.kernels.group import Dialect, OpenCLKernel, WorkGroupBuilder

PLACEHOLDER = "KERNEL"
"""A kernel's name until it has joined a program."""


class RenderedKernel:
    def __init__(self, description: OpenCLKernel, dialect: Dialect) -> None:
        size = description.config.group
        group = WorkGroupBuilder(size, dialect)
        description.emit(group)
        self.source = render(group, PLACEHOLDER, size, unroll=dialect.controls_unrolling)
        self.parameters, self.slots = list(group.parameters), group.slots
        self.groups, self.group_cost = product(description.grid), description.group_cost
        self.magnitudes = group.integers.magnitudes()
        self.exact_magnitudes = group.integers.exact_magnitudes()


_rendered = WeakValueDictionary[tuple[OpenCLKernel, Dialect], RenderedKernel]()


def rendered(description: OpenCLKernel, dialect: Dialect) -> RenderedKernel:
    key = description, dialect
    return _rendered.get(key) or _rendered.setdefault(key, RenderedKernel(*key))
