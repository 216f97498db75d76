"""A process that does what a caller's would, and no more: import, load and run."""

import json
import pickle
import sys
import time
from pathlib import Path

from models.benchmark.runtimes import open_model


def peak_bytes() -> int:
    """Not `getrusage`, whose peak a process inherits from its parent."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


if __name__ == "__main__":
    contender, model, feeds = pickle.load(sys.stdin.buffer)
    run = open_model(contender, model)
    run(feeds)
    finished = time.time()
    run(feeds)  # onnxruntime settles its memory in the second run.
    print(json.dumps([finished, peak_bytes()]))
