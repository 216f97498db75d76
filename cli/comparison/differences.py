"""How far two results are from each other."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mortise.cli.shared.values import relative_distance, tensors_in
from mortise.compiler.dtypes import Array


@dataclass(frozen=True)
class Difference:
    value: str
    distance: float
    parts: bool
    """Whether the values differ by more than the tolerance. The name is a key of `--json`."""
    detail: str
    """The element that differs most, or else how the shapes differ."""


Differences = Mapping[str, list[Difference]]


def differences_between(
    name: str, reference: Any, candidate: Any, tolerance: float
) -> list[Difference]:
    expected, found = dict(tensors_in(name, reference)), dict(tensors_in(name, candidate))
    if expected.keys() != found.keys():
        return [Difference(name, math.inf, True, f"{len(found)} tensors, not {len(expected)}")]
    differences = []
    for key, wanted in expected.items():
        is_float = "float" in wanted.dtype.name
        if is_float and "float" in found[key].dtype.name and wanted.dtype != found[key].dtype:
            wanted, found[key] = wanted.astype(float), found[key].astype(float)
        distance = relative_distance(found[key], wanted)
        if is_float:
            parts = distance > tolerance
        else:
            parts = distance > 0 or not np.array_equal(found[key], wanted)
        detail = _detail(found[key], wanted) if distance or parts else "equal"
        differences.append(Difference(key, distance, parts, detail))
    return differences


def _detail(found: Array, expected: Array) -> str:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"{found.dtype} {list(found.shape)}, not {expected.dtype} {list(expected.shape)}"
    gaps = np.asarray((found != expected) & ((found == found) | (expected == expected)))
    if "float" in found.dtype.name:
        with np.errstate(all="ignore"):
            gaps = np.where(gaps, np.abs(found.astype(float) - expected.astype(float)), 0)
    place = tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))
    return f"at {list(place)}: {found[place]!s}, not {expected[place]!s}"
