"""Judges a runtime's outputs by onnxruntime's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from models.catalog import Workload, fetch
from models.inputs import Feeds

Outputs = Sequence[NDArray[Any]]

_QUANTISED_MARGIN = 1.1
"""How much further than onnxruntime a quantised model may land from its fp32 twin."""


def distance(found: Outputs, expected: Outputs, by_shape: Sequence[int] = ()) -> float:
    """The worst output's relative L2 distance; infinite for another shape or type, or a NaN."""
    if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in expected]:
        return math.inf
    worst = 0.0
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        # Not `linalg.norm`: a BLAS leaves threads spinning, which would disturb a race.
        error = math.sqrt(np.square(ours.astype(float) - theirs).sum())
        size = math.sqrt(np.square(theirs.astype(float)).sum())
        if not math.isfinite(error) or (error and not size):
            return math.inf
        if error and number not in by_shape:
            worst = max(worst, error / size)
    return worst


@dataclass(frozen=True)
class Expectation:
    outputs: Outputs
    limit: float
    by_shape: Sequence[int] = ()

    def distance(self, found: Outputs) -> float:
        return distance(found, self.outputs, self.by_shape)


def onnxruntime_outputs(model: Path, feeds: Feeds) -> Outputs:
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return list(session.run(None, feeds))


def expectation(workload: Workload) -> Expectation:
    feeds = workload.feeds()
    outputs = onnxruntime_outputs(fetch(workload.model), feeds)
    if workload.fp32_twin is None:
        return Expectation(outputs, workload.tolerance, workload.chaotic_outputs)
    exact = onnxruntime_outputs(fetch(workload.fp32_twin), feeds)
    return Expectation(exact, _QUANTISED_MARGIN * distance(outputs, exact))
