"""Names a stage's launches, and turns their times in a run into events."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from mortise.compiler.ir.scalar import Read, Rewriter
from mortise.compiler.schedule.layout import Buffer, OutputBuffer
from mortise.compiler.sizes.evaluation import evaluator
from mortise.compiler.sizes.guards import is_iterated
from mortise.compiler.sizes.symbolic import Size, Symbol, iterations_in, minimum, product, total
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
    if not nodes:  # A node such as Identity only renames a value, which is then copied out.
        written = (x.number for x in buffers if isinstance(x, OutputBuffer))
        nodes = tuple(filter(None, map(graph.output_origins.__getitem__, written)))
    kind = type(kernel).__name__
    work = map(_in_first_iteration, (flops, total(sizes)))
    return LaunchSummary(kind, graph.dump.prefix, f"{number:03}_{kind}", nodes, *work)


def _in_first_iteration(size: Size) -> Size:
    return Rewriter(dict.fromkeys(iterations_in(size), 0)).size(size) if is_iterated(size) else size


@dataclass(frozen=True)
class Profiler:
    provider: str
    symbols: Sequence[Symbol]
    launches: Sequence[LaunchSummary]

    def events(self, symbols: Sequence[int], times: Iterable[Sequence[int]]) -> list[Event]:
        """`times` has each launch's number, start and end, and how often it ran in that time."""
        work, events = self._work(*symbols), []
        for number, start, end, visits in times:
            launch, (flops, nbytes) = self.launches[number], (n * visits for n in work[number])
            what, path = (self.provider, launch.kernel, launch.nodes), launch.folder + launch.name
            if visits:
                events.append(Event(*what, start, end - start, flops, nbytes, path))
        return events

    @cached_property
    def _work(self) -> Callable[..., tuple[tuple[int, ...], ...]]:
        return evaluator(self.symbols, [(one.flops, one.nbytes) for one in self.launches])
