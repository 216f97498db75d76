"""Sizes that change from run to run, as real callers' do."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from models import catalog, inputs
from models.agreement import Expectation, Outputs
from models.benchmark.runtimes import Runner
from models.benchmark.speed import comparison
from models.benchmark.tables import Table, ratio, scaled
from models.benchmark.track import ONNXRUNTIME, OURS, Entrant, Subject, Track
from models.benchmark.worker import calls
from models.inputs import Feeds
from mortise.cli.shared import timing

_SHAPES = {"minilm": 200, "piper": 24, "ocr-detector": 30, "ocr-recogniser": 60}
_SHAPES_IN_A_TURN = 4


@dataclass(frozen=True)
class _Run:
    outputs: Outputs
    seconds: float
    """For a shape that the session has never seen."""
    again: float
    compiled: bool


def ever_new(track: Track) -> Table:
    table = Table(
        "Ever-new shapes",
        "The mean run over a seeded series of distinct shapes, each checked against onnxruntime, "
        "after one run at the model's usual size. Runs that compile are counted, and are in the "
        "mean. The last columns are the median cost of a shape's first run over its second.",
    )
    for name, series in catalog.SERIES.items():
        if not track.wants(series.workload):
            continue
        subject = replace(Subject.of_workload(series.workload), name=name)
        feeds = [series.feeds(*sizes) for sizes in series.draw(_SHAPES[name])]
        contenders = [track.ours, *track.peers()]
        with track.line_up(contenders, subject, fixed_shapes=False) as entrants:
            runs = _alternate(entrants, feeds)
        truth = [Expectation(run.outputs, subject.expected.limit) for run in runs[ONNXRUNTIME]]
        means = {
            x.name: statistics.mean(run.seconds for run in runs[x.name])
            for x in contenders
            if x.name in runs
            and all(map(partial(track.agrees, x, name), truth, (r.outputs for r in runs[x.name])))
        }
        row = {"model": name, "shapes": len(feeds), **comparison(means, track.peers())}
        if own := runs.get(OURS):
            compiling = [number for number, run in enumerate(own, 1) if run.compiled]
            row["compiled at"] = " ".join(map(str, compiling)) or "none"
            row["unseen +ms"] = 1e3 * statistics.median(run.seconds - run.again for run in own)
            row["unseen +%"] = 100 * statistics.median(run.seconds / run.again - 1 for run in own)
        table.rows.append(row)
    table.summarise("vs faster peer")
    return table


def _alternate(entrants: Mapping[str, Entrant], feeds: Sequence[Feeds]) -> dict[str, list[_Run]]:
    runs: dict[str, list[_Run]] = {name: [] for name in entrants}
    for start in range(0, len(feeds), _SHAPES_IN_A_TURN):
        for name, entrant in entrants.items():
            time.sleep(timing.PAUSE_SECONDS)
            turn = feeds[start : start + _SHAPES_IN_A_TURN]
            runs[name] += entrant.worker.start(_run_each, turn, name == OURS).result()
    return runs


def _run_each(run: Runner, turn: Sequence[Feeds], twice: bool) -> list[_Run]:
    runs = []
    for feeds in turn:
        builds, start = calls["build"], time.perf_counter()
        outputs = run(feeds)
        seconds = time.perf_counter() - start
        again = timing.timed(partial(run, feeds)) if twice else seconds
        runs.append(_Run(list(map(np.asarray, outputs)), seconds, again, calls["build"] > builds))
    return runs


def warm_up(track: Track) -> Table:
    table = Table(
        "After a tiny first run",
        "MiniLM at 8x128, after a first run at that size, and after a first run at 1x1.",
    )
    if not track.wants("minilm-8x128"):
        return table
    large = Subject.of_workload("minilm-8x128")
    tiny = Subject.of_file(large.model, inputs.tokens(1, 1))
    with (
        track.line_up([track.ours], large) as fresh,
        track.line_up([track.ours_with("warmed")], tiny) as warmed,
    ):
        times = track.race(fresh | warmed, large.feeds)
    table.rows.append(
        {
            "workload": large.name,
            "fresh ms": scaled(times.get(OURS), 1e3),
            "after 1x1 ms": scaled(times.get("warmed"), 1e3),
            "time ratio": ratio(times.get("warmed"), times.get(OURS)),
        }
    )
    return table
