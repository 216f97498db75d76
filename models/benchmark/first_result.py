"""A process that does what a caller's would, and no more: import, load and run."""

import json
import os
import pickle
import sys
import time
from pathlib import Path

from models.benchmark.runtimes import open_model


def memory_bytes(field: str) -> int:
    """Not `getrusage`, whose peak a process inherits from its parent."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition(f"{field}:")[2].split()[0])


if __name__ == "__main__":
    contender, model, feeds, output = pickle.load(sys.stdin.buffer)
    if output is not None:
        import mortise

        providers = [(contender.provider, contender.options)]
        mortise.compile_model(model, output, feeds, providers=providers)
    run = open_model(contender, model)
    run(feeds)
    finished = time.time()
    if not os.environ.get("MORTISE_COMPILE_IN_BACKGROUND"):
        run(feeds)  # onnxruntime settles its memory in the second run.
    print(json.dumps([finished, memory_bytes("VmHWM"), memory_bytes("RssAnon")]))
