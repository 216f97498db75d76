"""Text generation: a prompt, and then token after token."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from models import catalog
from models.benchmark import synthetic
from models.benchmark.runtimes import Runner
from models.benchmark.tables import Cell, Table, least, ratio, scaled
from models.benchmark.track import ONNXRUNTIME, OPENVINO, OURS, Subject, Track, Turn
from models.benchmark.worker import Worker
from models.inputs import Feeds
from mortise.providers.simd.peak import memory_bandwidth

_TOKENS_IN_A_TURN = 16


def decoding(track: Track) -> Table:
    table = Table(
        "Text generation",
        f"Tokens a second on {track.ours.threads} threads, for a prompt and for greedy decoding "
        "after it. Every runtime gets the cache back as arrays. SmolLM2 was trained in bfloat16, "
        "so Mortise stores its float32 weights in half the bytes; in the `all bits` rows the last "
        "bit of every weight is set, which prevents that. The last column is the model's file, "
        "read once for each token, as a share of the memory bandwidth measured in the same turns.",
    )
    for name in track.workloads("decoder"):
        subject = Subject.of_workload(name)
        is_quantised = catalog.WORKLOADS[name].fp32_twin is not None
        table.rows += _rows(track, subject, reads_whole_file=is_quantised)
        if not is_quantised:
            model = synthetic.with_all_bits(track.folder, subject.model)
            subject = replace(Subject.of_file(model, subject.feeds), name=f"{name}, all bits")
            table.rows += _rows(track, subject, reads_whole_file=True)
    return table


def _rows(track: Track, subject: Subject, *, reads_whole_file: bool) -> list[dict[str, Cell]]:
    contenders = [track.ours, *track.peers()]
    with track.line_up(contenders, subject, fixed_shapes=False) as entrants:
        decode = partial(_decode, prompt=subject.feeds)
        turns: dict[str, tuple[Worker, Turn]] = {n: (x.worker, decode) for n, x in entrants.items()}
        if reads_whole_file and OURS in entrants:
            read = partial(_read, nbytes=subject.model.stat().st_size, threads=track.ours.threads)
            turns["memory"] = entrants[OURS].worker, read
        prompts = track.race(entrants, subject.feeds, track.turns // 3)
        tokens = track.in_turns(turns, track.turns // 2)
    length = subject.feeds["input_ids"].size
    rows: list[dict[str, Cell]] = [
        {
            "workload": f"{subject.name}, {phase}",
            **{x.name: ratio(count, times.get(x.name)) for x in contenders},
            "vs faster peer": ratio(
                least(map(times.get, (ONNXRUNTIME, OPENVINO))), times.get(OURS)
            ),
        }
        for phase, times, count in (("prompt", prompts, length), ("decoding", tokens, 1))
    ]
    rows[-1]["% of bandwidth"] = scaled(ratio(tokens.get("memory"), tokens.get(OURS)), 100)
    return rows


def _read(_: Runner, nbytes: int, threads: int) -> list[float]:
    return [nbytes / memory_bandwidth(threads)]


def _decode(run: Runner, prompt: Feeds) -> list[float]:
    """The seconds of each token after the prompt."""
    feeds, outputs, times = prompt, run(prompt), []
    for _ in range(_TOKENS_IN_A_TURN):
        feeds = next_step(feeds, outputs)
        start = time.perf_counter()
        outputs = run(feeds)
        times.append(time.perf_counter() - start)
    return times


def next_step(feeds: Feeds, outputs: Sequence[Any]) -> Feeds:
    """The feeds for the likeliest next token."""
    logits, *presents = outputs
    pasts = [name for name in feeds if name.startswith("past_key_values")]
    step = dict(zip(pasts, presents, strict=True))
    step["input_ids"] = logits[:, -1:].argmax(-1)
    step["attention_mask"] = np.pad(feeds["attention_mask"], [(0, 0), (0, 1)], constant_values=1)
    if "position_ids" in feeds:
        step["position_ids"] = feeds["position_ids"][:, -1:] + 1
    return {name: step[name] for name in feeds}
