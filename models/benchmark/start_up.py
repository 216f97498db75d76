"""From the start of a process to its first result, and the memory that this takes."""

import json
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from models import catalog
from models.benchmark import first_result
from models.benchmark.runtimes import Contender
from models.benchmark.tables import Cell, Table
from models.benchmark.track import Track
from mortise.cli.shared.display import say

_ROUNDS = 3
_MODES = ("warm", "shipped", "background", "cold")


class _Start(NamedTuple):
    seconds: float
    peak_mb: int
    private_mb: int


class _Failed(Exception):
    pass


def start_up(track: Track) -> Table:
    table = Table(
        "Start-up and memory",
        "The time from the start of a process to its first result, as a multiple of onnxruntime's, "
        "so less is better. *Warm* has the session in the cache. The others have an empty cache: "
        "*shipped* with a file from `compile_model`, and *background* with onnxruntime answering "
        f"first. Cold is one start, and the others are medians of {_ROUNDS} in turns. Memory is "
        "that of a warm process after two runs: its peak resident set, and the private part that "
        "each further worker would add.",
    )
    # A model with several workloads is measured on its last, leaving out its variations.
    groups = dict.fromkeys(["other", *(x.group for x in catalog.WORKLOADS.values())])
    chosen = {catalog.WORKLOADS[n].model: n for group in groups for n in track.workloads(group)}
    for name in sorted(chosen.values(), key=list(catalog.WORKLOADS).index):
        say(f"  {name}", err=True)
        try:
            table.rows.append(_row(track, name))
        except _Failed:
            continue
        finally:
            shutil.rmtree(track.folder / name, ignore_errors=True)
    for mode in _MODES if table.rows else ():
        ratios = {row["workload"]: x for row in table.rows if isinstance(x := row[mode], float)}
        worst = max(ratios, key=ratios.__getitem__)
        table.findings.append(
            f"{mode.capitalize()}: geometric mean {statistics.geometric_mean(ratios.values()):.2f} "
            f"over {len(ratios)}, highest {ratios[worst]:.2f} ({worst})."
        )
    return table


def _row(track: Track, name: str) -> dict[str, Cell]:
    folder, ours, peer = track.folder / name, track.ours, track.peers()[0]
    (shipped := folder / "shipped").mkdir(parents=True)
    workload = catalog.WORKLOADS[name]
    model, feeds = catalog.fetch(workload.model), workload.feeds()

    def start(
        who: Contender, *, is_warm: bool = False, output: Path | None = None, **more: str
    ) -> _Start:
        cache = folder / ("warm" if is_warm else "empty")
        variables = {**os.environ, "MORTISE_CACHE_DIR": str(cache), **more}
        for unusual in ("PYTHONDONTWRITEBYTECODE", "MORTISE_CACHE_SESSIONS", "MORTISE_VERIFY"):
            variables.pop(unusual, None)  # An installed package has its bytecode.
        try:
            return _measure(pickle.dumps((who, model, feeds, output)), variables)
        except subprocess.CalledProcessError as error:
            track.note(who, name, error.stderr.decode() or f"status {error.returncode}")
            raise _Failed from None
        finally:
            shutil.rmtree(folder / "empty", ignore_errors=True)

    start(peer)  # It brings the model into the system's cache of files.
    found = {mode: list[_Start]() for mode in (*_MODES, "peer")}
    found["cold"].append(start(ours, is_warm=True))
    start(ours, is_warm=True, output=shipped / "model.mortise")
    for _ in range(_ROUNDS):
        found["peer"].append(start(peer))
        found["warm"].append(start(ours, is_warm=True))
        found["shipped"].append(start(ours, MORTISE_COMPILED_DIR=str(shipped)))
        lenient = replace(ours, may_fall_back=True)
        found["background"].append(start(lenient, MORTISE_COMPILE_IN_BACKGROUND="1"))
    seconds = {mode: statistics.median(x.seconds for x in each) for mode, each in found.items()}
    return {
        "workload": name,
        "onnxruntime s": seconds["peer"],
        **{mode: seconds[mode] / seconds["peer"] for mode in _MODES},
        "cold s": seconds["cold"],
        "peak MB": max(x.peak_mb for x in found["warm"]),
        "onnxruntime's peak MB": min(x.peak_mb for x in found["peer"]),
        "private MB": max(x.private_mb for x in found["warm"]),
    }


def _measure(order: bytes, variables: dict[str, str]) -> _Start:
    began = time.time()
    process = subprocess.run(
        [sys.executable, "-m", first_result.__name__],
        input=order,
        capture_output=True,
        check=True,
        cwd=Path(catalog.__file__).parents[1],
        env=variables,
    )
    finished, peak, private = json.loads(process.stdout)
    return _Start(finished - began, round(peak / 1e6), round(private / 1e6))
