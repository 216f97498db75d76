"""From the start of a process to its first result, and the memory that this takes."""

import json
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

from models import catalog
from models.benchmark import first_result
from models.benchmark.runtimes import Contender
from models.benchmark.tables import Table
from models.benchmark.track import Track
from mortise.cli.shared.display import say


def start_up(track: Track) -> Table:
    table = Table(
        "Start-up and memory",
        "Seconds from the start of a process to its first result, with an empty (cold) and a "
        "filled (warm) code cache. Memory is the process's peak resident set over two runs, in the "
        "worse of the two cases.",
    )
    # A model with several workloads is measured on its last and largest.
    chosen = {catalog.WORKLOADS[n].model: n for n in track.workloads("fp32", "int8", "decoder")}
    for name in chosen.values():
        say(f"  {name}", err=True)
        contenders = (track.peers()[0], track.ours, track.ours)
        peer, cold, warm = (_measure(track, contender, name) for contender in contenders)
        if peer and cold and warm:
            memory = max(cold[1], warm[1])
            table.rows.append(
                {
                    "workload": name,
                    "cold s": cold[0],
                    "warm s": warm[0],
                    "onnxruntime s": peer[0],
                    "warm, more s": warm[0] - peer[0],
                    "Mortise MB": round(memory / 1e6),
                    "onnxruntime MB": round(peer[1] / 1e6),
                    "more MB": round((memory - peer[1]) / 1e6),
                }
            )
    return table


def _measure(track: Track, contender: Contender, name: str) -> tuple[float, int] | None:
    workload = catalog.WORKLOADS[name]
    order = pickle.dumps((contender, catalog.fetch(workload.model), workload.feeds()))
    start = time.time()
    process = subprocess.run(
        [sys.executable, "-m", first_result.__name__],
        input=order,
        capture_output=True,
        cwd=Path(catalog.__file__).parents[1],
        env={**os.environ, "MORTISE_CACHE_DIR": str(track.folder / name)},
    )
    if process.returncode:
        track.note(contender, name, process.stderr.decode() or f"status {process.returncode}")
        return None
    finished, peak = json.loads(process.stdout)
    return finished - start, peak
