"""`mortise bench`."""

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Any

import typer

from mortise.cli.shared import inputs, options, timing
from mortise.cli.shared.display import milliseconds, say, show_json, show_table


def bench(
    model: options.Model,
    files: inputs.InputFiles = None,
    dimensions: inputs.Dimensions = None,
    providers: options.Providers = None,
    provider_options: options.ProviderOptions = None,
    threads: options.Threads = 0,
    no_fallback: options.NoFallback = False,
    turns: Annotated[int, typer.Option(min=1, help="Timing turns of 0.1 s per session.")] = 20,
    as_json: options.Json = False,
) -> None:
    """Time a model on several providers. By default, compare Mortise with onnxruntime.

    Each --providers makes one session, and the sessions take turns.
    If a --dim lists several sizes, every combination of sizes is timed.

    \b
    Examples:
      mortise bench resnet50.onnx
      mortise bench resnet50.onnx -p simd -p simd,isa=avx2 -p opencl -t 2
      mortise bench minilm.onnx -d batch_size=1,8 -d sequence_length=16,128
    """
    lists = options.requests_per_session(providers or options.cpu_and_default(), provider_options)
    sessions, loads = [], []
    for requests in lists:
        start = time.perf_counter()
        sessions.append(options.open_session(model, requests, threads, no_fallback=no_fallback))
        loads.append(time.perf_counter() - start)
    results: list[dict[str, Any]] = []
    cases = {x: inputs.gather_feeds(sessions[0], files, x) for x in _combinations(dimensions)}
    for sizes, feeds in cases.items():
        firsts = [timing.timed(partial(inputs.first_run, session, feeds)) for session in sessions]
        calls = [partial(timing.take_turn, partial(s.run, None, feeds)) for s in sessions]
        times = timing.alternate(calls, turns)
        results += [
            {
                "sizes": sizes,
                "providers": options.title_of(lists[number]),
                "nodes": session.get_placement().node_counts(),
                "load_s": loads[number],
                "first_run_s": firsts[number],
                "best_s": min(times[number]),
                "median_s": statistics.median(times[number]),
                "runs": len(times[number]),
                "speed": statistics.median(times[0]) / statistics.median(times[number]),
            }
            for number, session in enumerate(sessions)
        ]
    if as_json:
        show_json(results)
    else:
        _show(results)


def _combinations(dimensions: Sequence[str] | None) -> Iterator[tuple[str, ...]]:
    given = options.assignments(dimensions, "--dim").items()
    return itertools.product(*([f"{name}={n}" for n in text.split(",")] for name, text in given))


def _show(results: list[dict[str, Any]]) -> None:
    header = ["sizes", "providers", "nodes", "load ms", "first ms", "best ms", "median ms", "speed"]
    rows = [
        (
            " ".join(result["sizes"]),
            result["providers"],
            options.nodes_by_provider(result["nodes"]),
            *(milliseconds(result[key]) for key in ("load_s", "first_run_s", "best_s", "median_s")),
            f"{result['speed']:.2f}",
        )
        for result in results
    ]
    start = int(len({result["sizes"] for result in results}) == 1)
    show_table(header[start:], [row[start:] for row in rows], labels=3 - start)
    say("\n'first ms' is the first run, which includes compiling or reading the kernel cache.")
    say("'speed' is the first session's median time divided by this one's: higher is faster.")
