"""Turns the device's times for a run's launches into events."""

import time
from collections.abc import Sequence

from mortise.compiler.sizes.evaluation import evaluate
from mortise.providers.compiled.program import StageGraph
from mortise.providers.compiled.traffic import traffic
from mortise.providers.opencl.kernels.loops import GridLoops
from mortise.providers.opencl.table import Entry
from mortise.providers.run_state import Event


def events_of(
    provider: str,
    times: Sequence[tuple[Entry, int, int]],
    graph: StageGraph,
    symbols: Sequence[int],
) -> list[Event]:
    """Call this as soon as the run has ended: that ties the device's clock to the host's."""
    lag = time.perf_counter_ns() - (times[-1][2] if times else 0)
    values = dict(zip(graph.symbols, symbols, strict=True))
    events, counted = [], set()
    for entry, start, end in times:
        site, kernel = entry.site, entry.launch.kernel
        nest = kernel.nest if isinstance(kernel, GridLoops) else None
        work = 0 if site in counted else site.flops, traffic(entry.launch.buffers, graph, nest)
        counted.add(site)
        flops, nbytes = (int(evaluate(size, values.__getitem__)) for size in work)  # type: ignore[arg-type]
        name = type(kernel).__name__
        events.append(Event(provider, name, site.origins, start + lag, end - start, flops, nbytes))
    return events
