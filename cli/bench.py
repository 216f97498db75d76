"""`mortise bench`."""

import json
import statistics
import time
from functools import partial
from typing import Annotated, Any

import typer

from mortise.cli.shared import inputs, options, timing
from mortise.cli.shared.display import milliseconds, say, show_table


def bench(
    model: options.Model,
    files: inputs.InputFiles = None,
    dimensions: inputs.Dimensions = None,
    providers: options.Providers = None,
    provider_options: options.ProviderOptions = None,
    threads: options.Threads = 0,
    no_fallback: options.NoFallback = False,
    turns: Annotated[int, typer.Option(min=1, help="Turns of 0.1 s for each session.")] = 20,
    as_json: options.Json = False,
) -> None:
    """Time a model. Each --providers makes one session, and the sessions take turns.

    \b
    Examples:
      mortise bench resnet50.onnx
      mortise bench resnet50.onnx -p cpu -p simd -t 2
      mortise bench minilm.onnx -d batch_size=8 -d sequence_length=128 -o isa=avx2
    """
    requests = dict(options.provider_requests(providers, provider_options))
    line_ups = [options.provider_names([entry]) for entry in providers or ()] or [list(requests)]
    results: list[dict[str, Any]] = []
    contenders = []
    feeds = None
    for names in line_ups:
        start = time.perf_counter()
        chosen = [(name, requests[name]) for name in names]
        session = options.open_session(model, chosen, threads, no_fallback=no_fallback)
        load = time.perf_counter() - start
        feeds = inputs.gather_feeds(session, files, dimensions) if feeds is None else feeds
        call = partial(session.run, None, feeds)
        first = timing.timed(call)
        nodes = session.get_placement().node_counts()
        results.append({"providers": names, "nodes": nodes, "load_s": load, "first_run_s": first})
        contenders.append(partial(timing.take_turn, call))
    for result, times in zip(results, timing.alternate(contenders, turns), strict=True):
        result.update(best_s=min(times), median_s=statistics.median(times), runs=len(times))
    if as_json:
        say(json.dumps(results, indent=2))
    else:
        _show(results)


def _show(results: list[dict[str, Any]]) -> None:
    header = ["providers", "nodes", "load ms", "first ms", "best ms", "median ms", "speed"]
    rows = [
        (
            ",".join(map(options.short_name, result["providers"])),
            ", ".join(f"{n} {options.short_name(name)}" for name, n in result["nodes"].items()),
            *(milliseconds(result[key]) for key in ("load_s", "first_run_s", "best_s", "median_s")),
            f"{results[0]['median_s'] / result['median_s']:.2f}",
        )
        for result in results
    ]
    show_table(header, rows, labels=2)
