"""Text generation: a prompt, and then token after token."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from models.benchmark.runtimes import Runner
from models.benchmark.tables import Table, least, ratio, scaled
from models.benchmark.track import ONNXRUNTIME, OPENVINO, OURS, Subject, Track
from models.inputs import Feeds
from mortise.providers.simd.peak import memory_bandwidth

_TOKENS_IN_A_TURN = 16


def decoding(track: Track) -> Table:
    table = Table(
        "Text generation",
        f"Tokens a second on {track.ours.threads} threads, for a prompt and for greedy decoding "
        "after it. Every runtime gets the cache back as arrays. The last column is the model's "
        "file, read once for each token, as a share of the measured memory bandwidth.",
    )
    contenders = [track.ours, *track.peers()]
    for subject in map(Subject.of_workload, track.workloads("decoder")):
        with track.line_up(contenders, subject, fixed_shapes=False) as entrants:
            decode = partial(_decode, prompt=subject.feeds)
            turns = {name: (entrant.worker, decode) for name, entrant in entrants.items()}
            prompts = track.race(entrants, subject.feeds, track.turns // 3)
            tokens = track.in_turns(turns, track.turns // 3)
        length = subject.feeds["input_ids"].size
        for phase, times, count in (("prompt", prompts, length), ("decoding", tokens, 1)):
            peers = least(map(times.get, (ONNXRUNTIME, OPENVINO)))
            table.rows.append(
                {
                    "workload": f"{subject.name}, {phase}",
                    **{x.name: ratio(count, times.get(x.name)) for x in contenders},
                    "vs faster peer": ratio(peers, times.get(OURS)),
                }
            )
        rate = ratio(subject.model.stat().st_size, tokens.get(OURS))
        table.rows[-1]["% of bandwidth"] = scaled(rate, 100 / memory_bandwidth(track.ours.threads))
    return table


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
