"""Compiles launches whose sizes may change between a loop's iterations."""

from collections.abc import Sequence
from dataclasses import replace

from mortise.compiler.compilation import current
from mortise.compiler.ir.scalar import Rewriter
from mortise.compiler.schedule.layout import ArenaBuffer
from mortise.compiler.sizes.bounds import magnitude, require_exact
from mortise.compiler.sizes.symbolic import (
    Index,
    Iteration,
    Size,
    SymInt,
    iterations_in,
    maximum,
    span_of,
)
from mortise.providers.simd.kernel import CompiledKernel, StageCode
from mortise.providers.simd.kernels.jumps import NextIteration
from mortise.providers.simd.planning.plan import SimdLaunch


class CompiledLaunches:
    """A loop's last launch is completed here, since it computes the sizes of its body's kernels."""

    def __init__(self, launches: Sequence[SimdLaunch], code: StageCode) -> None:
        self.launches: list[SimdLaunch] = []
        self.kernels: list[CompiledKernel] = []
        self._rooms: dict[Iteration, Size] = {}
        for launch in launches:
            if isinstance(launch.kernel, NextIteration):
                launch = replace(launch, kernel=self._completed(launch.kernel))
            self.launches.append(launch)
            code.prepare(launch)
            self.kernels.append(code.kernel(launch.kernel).at(launch.starts))
        _require_exact(self.kernels, ())

    def geometry(self, number: int) -> tuple[Size, Size]:
        """A launch's units and its tasks."""
        kernel = self.kernels[number]
        return kernel.units, kernel.tasks * self.launches[number].is_needed

    def largest(self, size: Size) -> Size:
        """What the size does not exceed in any iteration that there is room for."""
        while self._rooms and (iterations := iterations_in(size)):
            index = Index(0, maximum(self._rooms[iterations[0]], 1))
            size = Rewriter({iterations[0]: index}).size(size)
            span = span_of(size)
            size = span[1] if span else magnitude(size)
        return size

    def _completed(self, end: NextIteration) -> NextIteration:
        assert end.room is not None
        iteration, body = end.iteration, range(len(self.launches))[-end.body_length :]
        body = body if end.body_length else range(0)
        kernels = [self.kernels[number] for number in body]
        self._rooms[iteration] = end.room
        _require_exact(kernels, (iteration,))
        used = [size for number in body for size in self.geometry(number)]
        used += [x for kernel in kernels for x in kernel.parameters if isinstance(x, SymInt)]
        buffers = (x for number in body for x in self.launches[number].buffers)
        memory = [x.nbytes for x in buffers if isinstance(x, ArenaBuffer)]
        memory += [*(kernel.scratch_bytes for kernel in kernels), *self._rooms.values()]
        needs_room = end.grows or any(iteration in iterations_in(size) for size in memory)
        return replace(
            end,
            room=end.room if needs_room else None,
            guards=tuple(current().guards.loop_guards[iteration]),
            sizes=tuple(x for x in dict.fromkeys(used) if iterations_in(x)[:1] == (iteration,)),
        )


def _require_exact(kernels: Sequence[CompiledKernel], innermost: tuple[Iteration, ...]) -> None:
    """Of the magnitudes that one loop has to check, or that no loop changes."""
    bounds = dict.fromkeys(bound for kernel in kernels for bound in kernel.exact_magnitudes)
    require_exact(bound for bound in bounds if iterations_in(bound)[:1] == innermost)
