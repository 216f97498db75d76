"""Names a stage's launches, and turns their times in a run into events."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from mortise.compiler.ir.scalar import Read
from mortise.compiler.schedule.layout import Buffer
from mortise.compiler.sizes.evaluation import evaluator
from mortise.compiler.sizes.symbolic import Size, Symbol, minimum, product, total
from mortise.providers.compiled.program import StageGraph
from mortise.providers.run_state import Event


class LaunchSummary(NamedTuple):
    """What a profile says of a launch, apart from its time."""

    kernel: str
    folder: str
    name: str
    """Such as "003_Gemm". With `MORTISE_DUMP`, its files have this stem, and lie in `folder`."""
    nodes: tuple[str, ...]
    flops: Size
    nbytes: Size

    @property
    def title(self) -> str:
        return ", ".join(self.nodes) or "A copy in another layout"


def summarise(
    graph: StageGraph,
    number: int,
    kernel: object,
    buffers: Sequence[Buffer],
    nodes: tuple[str, ...],
    flops: Size,
) -> LaunchSummary:
    """Each buffer counts once. A loop nest may touch less: a gather reads little of its table."""
    sizes = [graph.bytes_in(buffer) for buffer in dict.fromkeys(buffers)]
    if nest := getattr(kernel, "nest", None):
        visits = product(index.extent for index in nest.outer + nest.inner)
        reads = [expr for expr in nest.exprs if isinstance(expr, Read)]
        for slot, size in enumerate(sizes):
            each = sum(read.dtype.itemsize for read in reads if read.slot == slot)
            sizes[slot] = minimum(size, visits * each)
    kind = type(kernel).__name__
    return LaunchSummary(kind, graph.dump.prefix, f"{number:03}_{kind}", nodes, flops, total(sizes))


@dataclass(frozen=True)
class Profiler:
    provider: str
    symbols: Sequence[Symbol]
    launches: Sequence[LaunchSummary]

    def events(self, symbols: Sequence[int], times: Iterable[tuple[int, int, int]]) -> list[Event]:
        """`times` has the number, the start and the end of each launch that ran."""
        work, events = self._work(*symbols), []
        for number, start, end in times:
            launch, (flops, nbytes) = self.launches[number], work[number]
            kernel, nodes, path = launch.kernel, launch.nodes, launch.folder + launch.name
            events += [Event(self.provider, kernel, nodes, start, end - start, flops, nbytes, path)]
        return events

    @cached_property
    def _work(self) -> Callable[..., tuple[tuple[int, ...], ...]]:
        return evaluator(self.symbols, [(one.flops, one.nbytes) for one in self.launches])
