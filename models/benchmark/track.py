"""Lines contenders up on a model, checks their answers, and lets them take turns."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from models import catalog
from models.agreement import Expectation, Outputs, expectation, onnxruntime_outputs
from models.benchmark.runtimes import Contender, Runner
from models.benchmark.worker import Worker, calls
from models.inputs import Feeds
from mortise.cli.shared import timing
from mortise.cli.shared.display import say

OURS, ONNXRUNTIME, OPENVINO = "Mortise", "onnxruntime", "OpenVINO"

Turn = Callable[[Runner], list[float]]
Summary = Callable[[list[float]], float]

_PEERS_SLACK = 10
"""A peer that is a little less exact than we have to be is still a rival."""


@dataclass(frozen=True)
class Subject:
    name: str
    model: Path
    feeds: Feeds
    expected: Expectation

    @classmethod
    def of_workload(cls, name: str) -> "Subject":
        workload = catalog.WORKLOADS[name]
        return cls(name, catalog.fetch(workload.model), workload.feeds(), expectation(workload))

    @classmethod
    def of_file(cls, model: Path, feeds: Feeds) -> "Subject":
        return cls(model.stem, model, feeds, Expectation(onnxruntime_outputs(model, feeds), 1e-4))


@dataclass(frozen=True)
class Entrant:
    """A contender that has the model open, and gave the right answer."""

    worker: Worker
    distance: float
    start_up: float
    """The seconds in which it loaded the model and ran it once."""


@dataclass
class Track:
    ours: Contender
    turns: int
    names: Sequence[str]
    """The workloads or models that were asked for; none means all."""
    folder: Path
    pattern: str = ""
    """The sweep runs only the cases whose names match this regular expression."""
    faults: list[str] = field(default_factory=list)
    """Where Mortise failed or was wrong."""
    remarks: list[str] = field(default_factory=list)
    """Where a peer did."""
    _workers: dict[str, Worker] = field(default_factory=dict)

    def peers(self, threads: int | None = None) -> list[Contender]:
        count = threads or self.ours.threads
        return [
            Contender(ONNXRUNTIME, "onnxruntime", count),
            Contender(OPENVINO, "openvino", count),
        ]

    def ours_with(self, name: str = OURS, **options: str) -> Contender:
        return replace(self.ours, name=name, options={**self.ours.options, **options})

    def wants(self, workload: str) -> bool:
        return not self.names or not {workload, catalog.WORKLOADS[workload].model}.isdisjoint(
            self.names
        )

    def workloads(self, *groups: str) -> list[str]:
        return [n for n, w in catalog.WORKLOADS.items() if w.group in groups and self.wants(n)]

    def note(self, contender: Contender, subject: str, problem: object) -> None:
        last_line = str(problem).strip().rpartition("\n")[2]
        text = f"{contender.name} on {subject}: {last_line[:200]}"
        (self.faults if contender.is_ours else self.remarks).append(text)
        say(f"  {text}", err=True)

    @contextmanager
    def line_up(
        self, contenders: Sequence[Contender], subject: Subject, *, fixed_shapes: bool = True
    ) -> Iterator[dict[str, Entrant]]:
        """By name, the contenders that run the subject correctly. The others are noted."""
        say(f"  {subject.name}", err=True)
        shapes = {name: x.shape for name, x in subject.feeds.items()} if fixed_shapes else None
        begun = []
        for contender in contenders:  # They all load and compile at once.
            if contender.name not in self._workers:
                self._workers[contender.name] = Worker()
            worker = self._workers[contender.name]
            opened = worker.open(contender, subject.model, shapes)
            begun.append((contender, worker, opened, worker.start(_first_run, subject.feeds)))
        entrants = {}
        for contender, worker, opened, ran in begun:
            try:
                loading = opened.result()
                outputs, seconds, compiled = ran.result()
            except Exception as error:
                self.note(contender, subject.name, f"{type(error).__name__}: {error}")
                self._workers.pop(contender.name).stop()
                continue
            if contender.is_ours and not (compiled or contender.may_fall_back):
                self.note(contender, subject.name, "none of our kernels ran")
            elif self.agrees(contender, subject.name, subject.expected, outputs):
                distance = subject.expected.distance(outputs)
                entrants[contender.name] = Entrant(worker, distance, loading + seconds)
        yield entrants
        for entrant in entrants.values():
            entrant.worker.close_model()

    def agrees(self, contender: Contender, subject: str, wanted: Expectation, got: Outputs) -> bool:
        distance = wanted.distance(got)
        limit = wanted.limit * (1 if contender.is_ours else _PEERS_SLACK)
        if distance > limit:
            self.note(contender, subject, f"its outputs are {distance:.1e} off, over {limit:.1e}")
        return distance <= limit

    def in_turns(
        self, turns: Mapping[str, tuple[Worker, Turn]], count: int = 0, summary: Summary = median
    ) -> dict[str, float]:
        """By name, a summary of the times that each worker's function gives."""
        takers = [partial(_wait_for, worker, function) for worker, function in turns.values()]
        times = timing.alternate(takers, count or self.turns)
        return dict(zip(turns, map(summary, times), strict=True))

    def race(
        self,
        entrants: Mapping[str, Entrant],
        feeds: Feeds,
        count: int = 0,
        summary: Summary = median,
    ) -> dict[str, float]:
        """By name, the seconds of a run."""
        turn = partial(take_turn, feeds=feeds)
        return self.in_turns({n: (x.worker, turn) for n, x in entrants.items()}, count, summary)

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].stop()


def take_turn(run: Runner, feeds: Feeds) -> list[float]:
    return timing.take_turn(partial(run, feeds))


def _wait_for(worker: Worker, function: Turn) -> list[float]:
    return worker.start(function).result()


def _first_run(run: Runner, feeds: Feeds) -> tuple[Outputs, float, int]:
    start = time.perf_counter()
    outputs = list(map(np.asarray, run(feeds)))
    return outputs, time.perf_counter() - start, calls["build"]
