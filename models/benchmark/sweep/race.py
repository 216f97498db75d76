"""Runs the sweep's cases in this process, checks each result, and reports the worst ratios."""

import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnxruntime

import mortise
from models.benchmark.page import machine
from models.benchmark.sweep import classical, control_flow, elementwise, images, movement, products
from models.benchmark.sweep.cases import Case
from models.benchmark.tables import Cell, Table
from models.benchmark.track import Track
from mortise.cli.shared.display import progress
from mortise.cli.shared.timing import PAUSE_SECONDS, timed

FAMILIES: list[Callable[[], Iterator[Case]]] = [
    *(elementwise.functions, elementwise.arithmetic, elementwise.reductions, elementwise.norms),
    *(movement.copies, movement.lookups, movement.searches),
    *(images.convolutions, images.pools, images.resampling),
    *(products.matrices, products.attention, products.sequences),
    *(control_flow.loops, control_flow.branches),
    *(classical.encoders, classical.machines, classical.quantised_layers),
]
ALLOWED_RATIO, ALLOWED_SECONDS = 1.2, 5e-6
"""A case is too slow if it takes longer than this multiple of onnxruntime's time plus this."""
_MOST_ROWS = 25
_TURN_SECONDS = 0.004
_SETTLING_SECONDS = 0.04
"""The system may take this long to give a woken worker a core of its own."""


def all_cases() -> list[Case]:
    return [case for family in FAMILIES for case in family()]


def sweep(track: Track) -> Table:
    threads = track.ours.threads
    table = Table(
        f"Single operators on {threads} thread{'s' * (threads > 1)}",
        "The median run of single operators and small patterns, each with symbolic and with static "
        "sizes. Both runtimes are in one process, and take turns of 4 ms, with a pause in which "
        "the other's workers stop spinning. The table has the cases in which Mortise does worst. "
        f"They were measured on {machine()}",
    )
    cases = [case for case in all_cases() if re.search(track.pattern, case.name)]
    times: dict[str, list[float]] = {}
    for case in progress(cases, "sweep", len(cases)):
        try:
            times[case.name] = time_case(case, track)
        except (mortise.MortiseError, AssertionError) as error:
            track.note(track.ours, case.name, " ".join(str(error).split()))
    rows: list[dict[str, Cell]] = [
        {
            "case": name,
            "Mortise µs": ours * 1e6,
            "onnxruntime µs": theirs * 1e6,
            "vs onnxruntime": theirs / ours,
        }
        for name, (ours, theirs) in sorted(times.items(), key=lambda item: -_excess(*item[1]))
    ]
    table.rows = rows
    table.summarise("vs onnxruntime")
    slow = sum(_excess(*pair) > 1 for pair in times.values())
    table.findings.append(
        f"{slow} of {len(times)} cases take more than {ALLOWED_RATIO} times onnxruntime's time "
        f"plus {ALLOWED_SECONDS * 1e6:.0f} µs."
    )
    table.rows = rows if track.pattern else rows[:_MOST_ROWS]
    return table


def _excess(ours: float, theirs: float) -> float:
    return ours / (ALLOWED_RATIO * theirs + ALLOWED_SECONDS)


def time_case(case: Case, track: Track) -> list[float]:
    """Our seconds and onnxruntime's. Raises `AssertionError` if our result differs."""
    (model, feeds), ours = case.build(), track.ours
    own, peer = mortise.SessionOptions(), onnxruntime.SessionOptions()
    own.intra_op_num_threads = peer.intra_op_num_threads = ours.threads
    own.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    peer.log_severity_level = 3
    sessions = (
        mortise.InferenceSession(model, own, [(ours.provider, dict(ours.options))]),
        onnxruntime.InferenceSession(model, peer, ["CPUExecutionProvider"]),
    )
    runs = [partial(session.run, None, feeds) for session in sessions]
    require_agreement(*(run() for run in runs))
    times: list[list[float]] = [[], []]
    for _ in range(max(track.turns // 4, 2)):
        for run, found in zip(runs, times, strict=True):
            time.sleep(PAUSE_SECONDS * (ours.threads > 1))
            settled = time.perf_counter() + _SETTLING_SECONDS * (ours.threads > 1)
            run()
            while time.perf_counter() < settled:
                run()
            end = time.perf_counter() + _TURN_SECONDS
            found.append(timed(run))
            while time.perf_counter() < end:
                found.append(timed(run))
    return list(map(statistics.median, times))


def require_agreement(found: Sequence[Any], wanted: Sequence[Any]) -> None:
    """Each float is held to 1e-4 of itself and of its tensor's typical size. Integers are equal."""
    for ours, theirs in zip(found, wanted, strict=True):
        share = 1e-4 * (theirs.dtype.kind == "f")
        typical = np.abs(theirs.astype(float)).mean() if theirs.size else 0
        np.testing.assert_allclose(ours, theirs, share, share * typical, strict=True)
