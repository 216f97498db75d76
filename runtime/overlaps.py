"""Finds the bound outputs that share memory with a run's inputs, or with each other."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from mortise.compiler.errors import InvalidArgument
from mortise.providers import Tensor
from mortise.providers.tensors.bound import extent_of, overlap

_HAS_MEMORY = (Tensor, np.ndarray)


def overlapping_inputs(
    inputs: Mapping[str, Any], targets: Mapping[str, Tensor]
) -> dict[str, list[str]]:
    """For each output that overlaps inputs, their names. Outputs that overlap are refused."""
    values: dict[int, Any] = {}
    written: dict[int, str] = {}
    read: dict[int, list[str]] = {}
    for name, target in targets.items():
        if written.setdefault(id(target), name) != name:
            raise _clash(written[id(target)], name)
        if target.is_allocated:
            values[id(target)] = target
    if not values:
        return {}
    for name, value in inputs.items():
        for x in value if type(value) is list else (value,):
            if isinstance(x, _HAS_MEMORY):
                values[id(x)] = x
                read.setdefault(id(x), []).append(name)
    found = {name: read[key].copy() for key, name in written.items() if key in read}
    for a, b in _neighbours(list(values.values())):
        if (id(a) in written or id(b) in written) and overlap(a, b):
            if id(a) in written and id(b) in written:
                raise _clash(written[id(a)], written[id(b)])
            output, given = (a, b) if id(a) in written else (b, a)
            found.setdefault(written[id(output)], []).extend(read[id(given)])
    return found


def _neighbours(values: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """The pairs whose extents meet. A decoder binds too many tensors to try them all."""
    reaching: list[Any] = []
    reach = (-math.inf, 0)
    extents = zip(map(extent_of, values), range(len(values)), strict=True)
    for (space, start, end), number in sorted(extents):
        if (space, start) >= reach:
            reaching = [values[number]]
            reach = space, end
        else:
            yield from product(reaching, [values[number]])
            reaching.append(values[number])
            reach = max(reach, (space, end))


def _clash(first: str, second: str) -> InvalidArgument:
    return InvalidArgument(f"the outputs {first!r} and {second!r} are bound to the same memory")
