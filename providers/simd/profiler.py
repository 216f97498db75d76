"""Turns the times at which a run's launches began into events."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise

from mortise.compiler.schedule import layout
from mortise.compiler.sizes.evaluation import evaluator
from mortise.compiler.sizes.formula import Size, minimum, product, total
from mortise.providers.compiled.program import Recipe
from mortise.providers.run_state import Event
from mortise.providers.simd.kernels.loops import Loops
from mortise.providers.simd.planning.plan import Launch

PROVIDER = "SimdExecutionProvider"


class Profiler:
    def __init__(self, launches: Sequence[Launch], recipe: Recipe) -> None:
        self._launches = launches
        self._symbols = list(recipe.symbols)
        self._inputs, self._outputs = (
            [x.size * x.dtype.itemsize for x in side] for side in (recipe.inputs, recipe.outputs)
        )

    def events(self, symbols: Sequence[int], starts: Sequence[int]) -> list[Event]:
        rows = zip(self._launches, pairwise(starts), *self._work(*symbols), strict=True)
        return [
            Event(PROVIDER, type(launch.kernel).__name__, launch.origins, start, end - start, *work)
            for launch, (start, end), *work in rows
        ]

    @cached_property
    def _work(self) -> Callable[..., tuple[tuple[int, ...], ...]]:
        flops = [launch.flops for launch in self._launches]
        return evaluator(self._symbols, [flops, list(map(self._traffic, self._launches))])

    def _traffic(self, launch: Launch) -> Size:
        sizes = list(map(self._bytes_in, launch.buffers))
        if isinstance(launch.kernel, Loops):  # A gather reads little of its table.
            nest = launch.kernel.nest
            visits = product(index.extent for index in nest.outer + nest.inner)
            reads = [expr for expr in nest.exprs if expr.operation == "read"]
            for slot, size in enumerate(sizes):
                each = sum(read.dtype.itemsize for read in reads if read.detail == slot)
                sizes[slot] = minimum(size, visits * each)
        return total(sizes)

    def _bytes_in(self, buffer: layout.Buffer) -> Size:
        match buffer:
            case layout.InputBuffer(number):
                return self._inputs[number]
            case layout.OutputBuffer(number):
                return self._outputs[number]
            case layout.ArenaBuffer(nbytes):
                return nbytes
            case layout.WeightBuffer(weight):
                return weight.nbytes
        assert isinstance(buffer, layout.PreparedBuffer)
        return int(buffer.memory.nbytes)
