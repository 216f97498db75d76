"""`make demo`: ResNet-50 on Mortise and on onnxruntime, with nothing to download."""

import math
import os
import statistics
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import numpy_helper

import mortise
from models import inputs
from models.agreement import distance
from mortise.cli.shared import timing
from mortise.cli.shared.display import milliseconds, say, show_table
from mortise.system import host

_TOLERANCE = 1e-4
_TURNS = 12


def seeded_resnet50() -> bytes:
    """The onnx package's full-size network, whose weights it leaves as placeholders."""
    model = onnx.load(Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx")
    graph = model.graph
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    shapes = {
        node.output[0]: arrays[node.input[0]].tolist()
        for node in graph.node
        if node.op_type == "ConstantOfShape"
    } | {name: array.shape for name, array in arrays.items() if array.dtype == np.float32}
    # Without the closing Softmax, which would hide an error in all but the largest logits.
    *nodes, softmax = (node for node in graph.node if node.op_type != "ConstantOfShape")
    random = np.random.default_rng(0)
    used = dict.fromkeys(name for node in nodes for name in node.input)
    weights = [
        numpy_helper.from_array(_seeded(shapes[n], random) if n in shapes else arrays[n], n)
        for n in used
        if n in shapes or n in arrays
    ]
    graph.output[0].name = softmax.input[0]
    fed = [value for value in graph.input if value.name not in arrays]
    graph.CopyFrom(onnx.helper.make_graph(nodes, "resnet50", fed, graph.output, weights))
    model.ir_version = 4  # The first in which weights need not be inputs too.
    return bytes(model.SerializeToString())


def _seeded(shape: Sequence[int], random: np.random.Generator) -> NDArray[np.float32]:
    """Vectors are positive, since variances are among them; filters keep the signal's size."""
    if len(shape) == 1:
        return random.uniform(0.5, 1, shape).astype(np.float32)
    return random.standard_normal(shape, np.float32) / np.float32(math.sqrt(math.prod(shape[1:])))


def main() -> None:
    os.environ["MORTISE_CACHE_SESSIONS"] = "0"  # Writing a session would disturb the timings.
    threads = host.usable_cores()
    say(f"ResNet-50 with seeded weights, one 224x224 image, fp32, {threads} threads.\n")
    model = seeded_resnet50()
    ours = mortise.InferenceSession(model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    theirs = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feeds = inputs.normal(ours.get_inputs()[0].name, 1, 3, 224, 224)
    say(f"{ours.get_placement()}\n")

    calls = [partial(session.run, None, feeds) for session in (theirs, ours)]
    say(f"The first run, which generates the kernels, took {timing.timed(calls[1]):.1f} s.")
    apart = distance(calls[1](), calls[0]())
    say(f"The logits are {apart:.1e} from onnxruntime's (relative L2).\n")
    if not apart <= _TOLERANCE:
        sys.exit(f"That is more than {_TOLERANCE:g}: the answer is wrong.")

    turns = timing.alternate([partial(timing.take_turn, call) for call in calls], _TURNS)
    medians = list(map(statistics.median, turns))
    rows = [
        (name, milliseconds(median), f"{medians[0] / median:.2f}")
        for name, median in zip(("onnxruntime", "Mortise"), medians, strict=True)
    ]
    show_table(["runtime", "median ms", "speed"], rows)


if __name__ == "__main__":
    main()
