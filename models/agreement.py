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
from mortise.cli.shared.values import relative_distance

Outputs = Sequence[NDArray[Any]]

_QUANTISED_MARGIN = 1.1
"""How much further than onnxruntime a quantised model may land from its fp32 twin."""


def distance(found: Outputs, expected: Outputs, by_shape: Sequence[int] = ()) -> float:
    """The worst output's relative L2 distance; infinite for another shape or type, or a NaN."""
    if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in expected]:
        return math.inf
    if not all(x.dtype.hasobject or np.isfinite(x).all() for x in found):
        return math.inf
    pairs = enumerate(zip(found, expected, strict=True))
    return max((relative_distance(*pair) for n, pair in pairs if n not in by_shape), default=0.0)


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
    return list(map(np.asarray, session.run(None, feeds)))


def expectation(workload: Workload) -> Expectation:
    feeds = workload.feeds()
    outputs = onnxruntime_outputs(fetch(workload.model), feeds)
    if workload.fp32_twin is None:
        return Expectation(outputs, workload.tolerance, workload.chaotic_outputs)
    exact = onnxruntime_outputs(fetch(workload.fp32_twin), feeds)
    return Expectation(exact, _QUANTISED_MARGIN * distance(outputs, exact))
