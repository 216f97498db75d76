"""Takes a model's results apart, and measures how far two of them are from each other."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from mortise.compiler.dtypes import Array


def tensors_in(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    """The items of a sequence or a map count as results of their own: `name.0`, `name.1`."""
    if isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors_in(f"{name}.{key}", item)
    elif value is not None:
        yield name, np.asarray(value)


def relative_distance(found: Array, expected: Array) -> float:
    """The relative L2 distance. It is infinite if shapes, types, NaNs or infinities differ."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if found.dtype.kind in "OU":
        return 0.0 if np.array_equal(found, expected) else math.inf
    ours, theirs = found.astype(float), expected.astype(float)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return math.inf
    ours, theirs = ours[finite], theirs[finite]
    scale = np.abs(theirs).max(initial=0)  # Squares of float64 would overflow without it.
    if not scale:
        return math.inf if ours.any() else 0.0
    with np.errstate(over="ignore"):
        ours, theirs = ours / scale, theirs / scale
        # Not `linalg.norm`: a BLAS leaves threads spinning, which would disturb a benchmark.
        return math.sqrt(np.square(ours - theirs).sum() / np.square(theirs).sum())
