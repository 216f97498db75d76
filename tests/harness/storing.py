"""Opens sessions that are stored, and waits for the thread that writes them."""

import subprocess
import sys
import textwrap
import threading

import numpy as np

import mortise
from tests.harness.building import seeded, text_model

WEIGHTS = {"table": seeded(50, 40), "w": seeded(40, 72) / 6, "b": seeded(72)}
EMBEDDING = text_model(
    """(int64[n] ids) => (float[n, 72] y) {
        [lookup] e = Gather(table, ids)  p = MatMul(e, w)  q = Add(p, b)  y = Softmax(q) }""",
    **WEIGHTS,
)
IDS = {"ids": np.arange(5)}

TWO_STAGES = text_model(
    """(float[n, 3, 12, 12] x) => (y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, filters)  s = Sin(c)  flat = Reshape(s, rows)
        sums = ReduceSum<keepdims = 0>(flat, last)  chosen = Greater(sums, zero)
        kept = Compress<axis = 0>(flat, chosen)  y = MatMul(kept, w) }""",
    filters=seeded(16, 3, 3, 3),
    rows=np.array([-1, 144]),
    last=np.array([1]),
    zero=np.float32(0),
    w=seeded(144, 20),
)
"""The length of its result depends on data."""


def embedded(ids, weights=WEIGHTS):
    powers = np.exp(weights["table"][ids].astype(float) @ weights["w"] + weights["b"])
    return powers / powers.sum(axis=1, keepdims=True)


def options_with(**entries):
    options = mortise.SessionOptions()
    for key, value in entries.items():
        options.add_session_config_entry(f"session.{key}", str(value))
    return options


def join(name):
    for thread in threading.enumerate():
        if thread.name == name:
            thread.join()


def store(source, *runs, providers=None, options=None):
    """The outputs of each run, once the session is gone and has been written."""
    session = mortise.InferenceSession(source, options, providers)
    outputs = [session.run(None, feeds) for feeds in runs]
    del session
    join("mortise-saver")
    return outputs


def python(program, *arguments, **keywords):
    command = [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **keywords)
