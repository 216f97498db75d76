"""Turns the times at which a run's launches began into events."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise

from mortise.compiler.sizes.evaluation import evaluator
from mortise.compiler.sizes.symbolic import Size
from mortise.providers.compiled.program import StageGraph
from mortise.providers.compiled.traffic import traffic
from mortise.providers.run_state import Event
from mortise.providers.simd.kernels.loops import VectorLoops
from mortise.providers.simd.planning.plan import SimdLaunch

PROVIDER = "SimdExecutionProvider"


class Profiler:
    def __init__(self, launches: Sequence[SimdLaunch], graph: StageGraph) -> None:
        self._launches = launches
        self._symbols = list(graph.symbols)
        self._graph = graph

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

    def _traffic(self, launch: SimdLaunch) -> Size:
        nest = launch.kernel.nest if isinstance(launch.kernel, VectorLoops) else None
        return traffic(launch.buffers, self._graph, nest)
