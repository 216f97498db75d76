"""The ends of the scale: the smallest run, the largest product, and ten times the work."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from models import catalog, inputs
from models.benchmark import synthetic
from models.benchmark.runtimes import Runner
from models.benchmark.tables import Table, ratio, scaled
from models.benchmark.track import ONNXRUNTIME, OURS, Subject, Track, Turn, take_turn
from models.inputs import Feeds
from mortise.providers.simd.native.target import host_targets
from mortise.providers.simd.peak import multiply_add_peak

_PRODUCT_SIZE = 2048
_LAYERS = 100
_CALLS_IN_A_TURN = 20
_BATCHES: dict[str, Callable[[int], Feeds]] = {
    "resnet50": inputs.images,
    "mobilenetv2": inputs.images,
    "minilm-8x128": lambda batch: inputs.tokens(batch, 128),
}


def latency(track: Track) -> Table:
    table = Table(
        "One node",
        "The median run of a Relu on 16 values, which is what any call costs, and of models as "
        "small that have a partition on the fallback.",
    )
    entries = {"Relu": (track.ours, synthetic.one_node(track.folder))}
    for name in synthetic.WITH_FALLBACK:
        lenient = replace(track.ours, may_fall_back=True)
        entries[name] = lenient, synthetic.with_fallback(track.folder, name)
    for name, (ours, model) in entries.items():
        subject = replace(Subject.of_file(*model), name=name)
        with track.line_up([ours, track.peers()[0]], subject) as entrants:
            times = track.race(entrants, subject.feeds, track.turns // 2)
        own, theirs = times.get(OURS), times.get(ONNXRUNTIME)
        table.rows.append(
            {
                "model": name,
                f"{OURS} µs": scaled(own, 1e6),
                f"{ONNXRUNTIME} µs": scaled(theirs, 1e6),
                "more µs": (own - theirs) * 1e6 if own and theirs else None,
                "time ratio": ratio(own, theirs),
            }
        )
    return table


def callers(track: Track) -> Table:
    table = Table("Two callers", "Python threads that share a session of one thread.")
    for subject in map(Subject.of_workload, filter(track.wants, ["mobilenetv2"])):
        with track.line_up([replace(track.ours, threads=1)], subject) as entrants:
            times = track.in_turns(
                {
                    str(count): (x.worker, partial(_share, feeds=subject.feeds, callers=count))
                    for x in entrants.values()
                    for count in (1, 2)
                }
            )
        table.rows.append(
            {
                "workload": subject.name,
                "one caller, runs/s": ratio(1, times.get("1")),
                "two callers, runs/s": ratio(1, times.get("2")),
                "gain": ratio(times.get("1"), times.get("2")),
            }
        )
    return table


def _share(run: Runner, feeds: Feeds, callers: int) -> list[float]:
    """The seconds from one result to the next."""

    def call(_: int) -> None:
        for _call in range(_CALLS_IN_A_TURN):
            run(feeds)

    start = time.perf_counter()
    with ThreadPoolExecutor(callers) as threads:
        list(threads.map(call, range(callers)))
    return [(time.perf_counter() - start) / (callers * _CALLS_IN_A_TURN)]


def peak(track: Track) -> Table:
    threads, flops = track.ours.threads, 2 * _PRODUCT_SIZE**3
    table = Table(
        "A large product",
        f"The best run of a square MatMul of size {_PRODUCT_SIZE} on {threads} threads, in turns "
        "with multiply-adds that touch no memory, for each instruction set.",
    )
    subject = Subject.of_file(*synthetic.square_product(track.folder, _PRODUCT_SIZE))
    for isa in host_targets():
        turns: dict[str, Turn] = {
            OURS: partial(take_turn, feeds=subject.feeds),
            "peak": partial(_at_peak, flops=flops, isa=isa, threads=threads),
        }
        with track.line_up([track.ours_with(isa=isa)], subject) as entrants:
            takers = {n: (x.worker, turn) for x in entrants.values() for n, turn in turns.items()}
            times = track.in_turns(takers, 2 * track.turns, min)
        table.rows.append(
            {
                "isa": isa,
                "GFLOP/s": ratio(flops * 1e-9, times.get(OURS)),
                "peak GFLOP/s": ratio(flops * 1e-9, times.get("peak")),
                "% of peak": scaled(ratio(times.get("peak"), times.get(OURS)), 100),
            }
        )
    return table


def _at_peak(_: Runner, flops: int, isa: str, threads: int) -> list[float]:
    return [flops / multiply_add_peak(isa, threads)]


def scaling(track: Track) -> Table:
    table = Table(
        "Ten times the work",
        f"A batch of 1 and of 10; a graph of {3 * _LAYERS} and of {30 * _LAYERS} nodes.",
    )
    for name, small, large in (*_batches(track), *_graphs(track)):
        table.rows.append(
            {
                "what grows": name,
                "small ms": scaled(small, 1e3),
                "large ms": scaled(large, 1e3),
                "time ratio": ratio(large, small),
            }
        )
    return table


def _batches(track: Track) -> Iterator[tuple[str, float | None, float | None]]:
    for name in filter(track.wants, _BATCHES):
        model, feeds = catalog.fetch(catalog.WORKLOADS[name].model), _BATCHES[name]
        with track.line_up([track.ours], Subject.of_file(model, feeds(10))) as entrants:
            small, large = (track.race(entrants, feeds(n), 3).get(OURS) for n in (1, 10))
        yield f"{model.stem}'s batch", small, large


def _graphs(track: Track) -> Iterator[tuple[str, float | None, float | None]]:
    starts, runs = [], []
    for layers in (1, _LAYERS, 10 * _LAYERS):  # The first pays for imports and kernels.
        subject = Subject.of_file(*synthetic.chain(track.folder, layers))
        with track.line_up([track.ours], subject) as entrants:
            starts.append(entrants[OURS].start_up if entrants else None)
            runs.append(track.race(entrants, subject.feeds, 3).get(OURS))
    yield "graph, load and first run", starts[1], starts[2]
    yield "graph, later runs", runs[1], runs[2]
