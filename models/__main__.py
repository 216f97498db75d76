"""`python -m models`: fetch the catalog, and race on it."""

import json
import os
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from models import catalog
from models.benchmark import decoding, limits, neon, page, shapes, speed, start_up
from models.benchmark.generation.decoders import DECODERS
from models.benchmark.generation.race import specialists
from models.benchmark.gpu import report
from models.benchmark.gpu.host_cost import host_cost
from models.benchmark.many_cores import many_cores
from models.benchmark.runtimes import Contender
from models.benchmark.sweep.race import sweep
from models.benchmark.tables import Table
from models.benchmark.track import OURS, Track
from mortise import InvalidArgument
from mortise.cli.shared import options
from mortise.cli.shared.display import run_app, say, show_table
from mortise.system import host

PARTS: dict[str, Callable[[Track], Table]] = {
    "fp32": speed.fp32,
    "one-thread": speed.one_thread,
    "int8": speed.int8,
    "bf16": speed.bf16,
    "trees": speed.trees,
    "decoding": decoding.decoding,
    "specialists": specialists,
    "shapes": shapes.ever_new,
    "warm-up": shapes.warm_up,
    "start-up": start_up.start_up,
    "scaling": limits.scaling,
    "many-cores": many_cores,
    "latency": limits.latency,
    "callers": limits.callers,
    "peak": limits.peak,
    "neon": neon.estimates,
    "sweep": sweep,
    "sweep-one-thread": lambda track: sweep(replace(track, ours=replace(track.ours, threads=1))),
    "plugin": speed.plugin,
    "gpu": speed.gpu,
    "gpu-compilers": report.compilers,
    "gpu-host": host_cost,
}

app = typer.Typer(help="The catalog of real models.", no_args_is_help=True, add_completion=False)
Names = Annotated[list[str] | None, typer.Argument(help="Only these; by default all.")]


@app.command()
def fetch(names: Names = None) -> None:
    """Download or export the models into MORTISE_MODELS_DIR, or the user's cache folder."""
    for name in _known(names, catalog.RECIPES, "model") or catalog.RECIPES:
        path = catalog.fetch(name)
        say(f"{path} ({path.stat().st_size / 1e6:.0f} MB)")


@app.command()
def race(
    names: Names = None,
    parts: Annotated[
        list[str] | None,
        typer.Option("--part", metavar="NAME,...", help=f"Only these: {', '.join(PARTS)}."),
    ] = None,
    provider: Annotated[str, typer.Option("--provider", "-p", help="Ours.")] = "simd",
    provider_options: options.ProviderOptions = None,
    threads: options.Threads = 0,
    turns: Annotated[int, typer.Option(min=3, help="Turns of 0.1 s for each runtime.")] = 12,
    cases: Annotated[
        str, typer.Option(metavar="REGEX", help="Sweep only these cases, and list them all.")
    ] = "",
    as_json: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Also write the figures here.")
    ] = None,
    write: Annotated[
        Path | None, typer.Option(metavar="FILE.md", help="Replace this page's tables and plot.")
    ] = None,
) -> None:
    """Race Mortise against onnxruntime and OpenVINO, and check every answer.

    \b
    Examples:
      python -m models race --write docs/performance.md
      python -m models race vit minilm --part fp32,bf16 --threads 2
      python -m models race resnet50 --part fp32 -o isa=avx2
      python -m models race --part sweep --cases 'TopK|Softmax'
    """
    os.environ["MORTISE_CACHE_SESSIONS"] = "0"  # Writing a session would disturb the timings.
    chosen = _known([x for entry in parts or () for x in entry.split(",")], PARTS, "part")
    wanted = _known(
        names, {**catalog.WORKLOADS, **catalog.RECIPES, **DECODERS}, "workload or model"
    )
    (name, own), *_ = options.provider_requests([provider], provider_options)
    ours = Contender(OURS, "mortise", threads or host.usable_cores(), name, own)
    options.ignore_preferred_providers()
    say(page.machine())
    tables: list[Table] = []
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Track(ours, turns, wanted, Path(folder), cases)) as track,
    ):
        for part in chosen or PARTS:
            table = _measure(part, track)
            if table.rows or table.findings:
                tables.append(table)
                # After every part, so that an interrupted race loses little.
                if as_json:
                    report = {"machine": page.machine(), "tables": list(map(asdict, tables))}
                    as_json.write_text(json.dumps(report, indent=1))
                if write:
                    page.write(write, [table], is_whole=not chosen)
    if track.faults:
        say("\n".join(["", "Mortise failed:", *track.faults]), err=True)
        raise typer.Exit(1)


def _measure(part: str, track: Track) -> Table:
    say(f"\n{part}:", err=True)
    start, faults, remarks = time.monotonic(), len(track.faults), len(track.remarks)
    try:
        table = PARTS[part](track)
    except Exception as error:  # The other parts still run, in new processes.
        track.note(track.ours, part, f"{type(error).__name__}: {error}")
        track.close()
        return Table(part, "")
    table.findings += [f"Not timed: {x}." for x in track.faults[faults:] + track.remarks[remarks:]]
    if table.rows or table.findings:
        say(f"\n{table.title} (measured in {time.monotonic() - start:.0f} s)\n")
        if table.rows:
            header, *rows = table.cells()
            show_table(header, rows)
        say("\n".join(table.findings))
    return table


def _known(names: Sequence[str] | None, known: Collection[str], kind: str) -> list[str]:
    for name in names or ():
        if name not in known:
            raise InvalidArgument(f"there is no {kind} {name!r}; known: {', '.join(known)}")
    return list(names or ())


if __name__ == "__main__":
    run_app(app, "python -m models")
