"""Mortise beside llama.cpp and onnxruntime-genai."""

import multiprocessing
import shutil
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

from models.benchmark.generation import decoders, generators
from models.benchmark.generation.generators import LONGEST_PROMPT, NEW_TOKENS, Turn
from models.benchmark.tables import Cell, Table
from models.benchmark.track import OURS, Track
from mortise.providers.simd.peak import memory_bandwidth

_GENAI, _LLAMA = "onnxruntime-genai", "llama.cpp"
_TURNS = {
    OURS: generators.mortise_turn,
    _LLAMA: generators.llama_turn,
    _GENAI: generators.genai_turn,
}
_SHORT_PROMPT = 128
_FARTHEST = 0.2
"""Both sides round their activations to int8, and many layers amplify the differences."""


def specialists(track: Track) -> Table:
    table = Table(
        "Beside llama.cpp and onnxruntime-genai",
        f"Tokens a second on {track.ours.threads} threads with 4-bit weights, for a prompt and for "
        f"{NEW_TOKENS} tokens after it; the median of turns. Mortise and onnxruntime-genai run the "
        "builder's export with `prune_lm_head`, and update a float32 cache in place. llama.cpp "
        "runs the same shapes in Q4_0 with its float16 cache, with the better of `-fa 0,1`. Its "
        "`llama-bench` has to be on the path, and built for this CPU: packaged builds can be ten "
        "times slower. `% of bandwidth` counts the Q4_0 file's bytes, which are as many as Mortise "
        "reads for a token, against the memory bandwidth measured in the same turns.",
    )
    if not shutil.which("llama-bench"):
        table.findings.append("There is no `llama-bench` on the path.")
        return table
    for name in decoders.DECODERS:
        if not track.names or name in track.names:
            table.rows += _rows(track, name, decoders.fetch(name))
    return table


def _rows(track: Track, model: str, folder: Path) -> list[dict[str, Cell]]:
    threads = track.ours.threads
    rows: list[dict[str, Cell]] = []
    with ExitStack() as stack:
        spawning = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawning)) for name in _TURNS}

        def turn(name: str, length: int) -> Turn:
            return workers[name].submit(_TURNS[name], folder, threads, length).result()

        ours, theirs = (turn(name, _SHORT_PROMPT).logits for name in (OURS, _GENAI))
        assert ours is not None
        assert theirs is not None
        if not (distance := np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)) < _FARTHEST:
            track.note(track.ours, model, f"its logits are {distance:.1e} off")
            return []
        for length, count in (
            (_SHORT_PROMPT, track.turns // 2),
            (LONGEST_PROMPT, track.turns // 4),
        ):
            turns, bandwidths = defaultdict(list), []
            for _ in range(max(count, 1)):
                bandwidths.append(memory_bandwidth(threads))
                for name in _TURNS:
                    turns[name].append(turn(name, length))
            for phase, title in enumerate((f"prompt of {length:,}", f"decoding after {length:,}")):
                speeds = {name: median(x[:2][phase] for x in own) for name, own in turns.items()}
                lead = speeds[OURS] / max(speeds[_LLAMA], speeds[_GENAI])
                rows.append({"workload": f"{model}, {title}", **speeds, "vs faster peer": lead})
            if length == _SHORT_PROMPT:
                read = (folder / "model.gguf").stat().st_size * speeds[OURS]
                rows[-1]["% of bandwidth"] = 100 * read / median(bandwidths)
    return rows
