"""Finds the bound outputs that share memory with a run's inputs, or with each other."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mortise.compiler.errors import InvalidArgument
from mortise.providers import Tensor
from mortise.providers.tensors.bound import Extent, extent_of, overlap


class _Entry(NamedTuple):
    extent: Extent
    is_output: bool
    name: str
    value: Any


def overlapping_inputs(
    inputs: Mapping[str, Any], targets: Mapping[str, Tensor]
) -> dict[str, list[str]]:
    """For each output that overlaps inputs, their names. Outputs that overlap are refused."""
    entries = [(extent_of(x), True, name, x) for name, x in targets.items() if x.is_allocated]
    if len(set(map(id, targets.values()))) < len(targets):
        twice = [n for n, x in targets.items() if sum(x is y for y in targets.values()) > 1]
        raise _clash(twice[0], twice[1])
    if not entries:
        return {}
    for name, value in inputs.items():
        for x in value if isinstance(value, list) else (value,):
            if isinstance(x, Tensor | np.ndarray):
                entries.append((extent_of(x), False, name, x))
    found: dict[str, list[str]] = {}
    # A decoder binds a hundred tensors, which is too many to compare in pairs on every token.
    reaching: list[_Entry] = []
    for entry in map(_Entry._make, sorted(entries, key=lambda entry: entry[0])):
        space, start, _ = entry.extent
        reaching = [e for e in reaching if e.extent[2] > start and e.extent[0] == space]
        for other in reaching:
            if (entry.is_output or other.is_output) and overlap(entry.value, other.value):
                if entry.is_output and other.is_output:
                    raise _clash(other.name, entry.name)
                output, given = (entry, other) if entry.is_output else (other, entry)
                found.setdefault(output.name, []).append(given.name)
        reaching.append(entry)
    return found


def _clash(first: str, second: str) -> InvalidArgument:
    return InvalidArgument(f"the outputs {first!r} and {second!r} are bound to the same memory")
