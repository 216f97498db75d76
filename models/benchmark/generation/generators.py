"""Each runtime's own way to read a prompt and to decode greedily after it."""

import json
import subprocess
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mortise.compiler.arrays import Array

NEW_TOKENS = 32
LONGEST_PROMPT = 2048
_CAPACITY = LONGEST_PROMPT + NEW_TOKENS + 1


class Turn(NamedTuple):
    prompt: float
    decoding: float
    """Both are tokens a second."""
    logits: Array | None = None
    """After the prompt."""


def _timed(length: int, read: Callable[[Array], Array], decode: Callable[[], object]) -> Turn:
    tokens = np.random.default_rng(0).integers(1000, 30000, length)
    start = time.perf_counter()
    logits = read(tokens).reshape(-1).copy()
    middle = time.perf_counter()
    for _ in range(NEW_TOKENS):
        decode()
    return Turn(length / (middle - start), NEW_TOKENS / (time.perf_counter() - middle), logits)


@cache
def _binding(folder: Path, threads: int) -> tuple[Any, Any, Array]:
    import mortise

    options = mortise.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = mortise.InferenceSession(folder / "model.onnx", options, ["SimdExecutionProvider"])
    model = json.loads((folder / "genai_config.json").read_text())["model"]
    sizes, logits = model["decoder"], np.empty((1, 1, model["vocab_size"]), np.float32)
    shape = 1, sizes["num_key_value_heads"], _CAPACITY, sizes["head_size"]
    binding = session.io_binding()
    binding.bind_ortvalue_output("logits", mortise.OrtValue.ortvalue_from_numpy(logits))
    for name in (x.name for x in session.get_inputs() if x.name.startswith("past_key_values")):
        cache = mortise.OrtValue.ortvalue_from_shape_and_type(shape, np.float32)
        binding.bind_ortvalue_input(name, cache)
        binding.bind_ortvalue_output(name.replace("past_key_values", "present"), cache)
    return session, binding, logits


def mortise_turn(folder: Path, threads: int, length: int) -> Turn:
    (session, binding, logits), seen = _binding(folder, threads), 0

    def read(tokens: Array) -> Array:
        nonlocal seen
        seen += len(tokens)
        binding.bind_cpu_input("input_ids", tokens[None])
        binding.bind_cpu_input("attention_mask", np.ones((1, seen), np.int64))
        session.run_with_iobinding(binding)
        return logits

    return _timed(length, read, lambda: read(logits.argmax(-1)[0]))


@cache
def _genai_model(folder: Path, threads: int) -> Any:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    options = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    return genai.Model(config)


def genai_turn(folder: Path, threads: int, length: int) -> Turn:
    import onnxruntime_genai as genai

    parameters = genai.GeneratorParams(model := _genai_model(folder, threads))
    parameters.set_search_options(max_length=_CAPACITY + 1, min_length=_CAPACITY, do_sample=False)
    generator = genai.Generator(model, parameters)

    def read(tokens: Array) -> Array:
        generator.append_tokens(tokens.astype(np.int32))
        logits: Array = generator.get_output("logits")
        generator.generate_next_token()  # The first call only chooses from those logits.
        return logits

    return _timed(length, read, generator.generate_next_token)


def llama_turn(folder: Path, threads: int, length: int) -> Turn:
    """The better of its two kernels for attention, for each of the two phases."""

    def best(*phase: object) -> float:
        repeats = 1 if length == LONGEST_PROMPT else 3
        given = ["-m", folder / "model.gguf", "-t", threads, "-fa", "0,1", "-r", repeats, *phase]
        command = ["llama-bench", *map(str, given), "-o", "json"]
        runs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        return float(max(run["avg_ts"] for run in runs))

    # Its warm-up would read the long prompt twice, and gains nothing beside so long a run.
    warm_up = ["--no-warmup"] * (length == LONGEST_PROMPT)
    return Turn(
        best("-p", length, "-n", 0, *warm_up), best("-p", 0, "-n", NEW_TOKENS, "-d", length)
    )
