"""Lets sessions of one model use the same weights, and so the same packed forms of them.

Weights are matched by their values: a path or a time stamp would not notice a changed file.
"""

from collections.abc import Hashable
from dataclasses import replace
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from mortise.compiler.dtypes import Array
from mortise.providers import Graph, Provider, Weight
from mortise.providers.tensors.host import bytes_of

_SAMPLES = 16
"""Enough to tell fine-tuned twins apart at a glance. Only a likely match is read in full."""
_PIECE = 1 << 20

_in_use: WeakValueDictionary[Hashable, Weight] = WeakValueDictionary()
_samples: WeakKeyDictionary[Weight, bytes] = WeakKeyDictionary()


def with_shared_weights(graph: Graph, provider: Provider) -> Graph:
    """The graph, with the weights that a like provider has already in place of equal ones."""
    options = (v if isinstance(v, str | int) else id(v) for v in provider.options.values())
    scope = (provider.name, id(provider.context), *options)
    constants = {name: _shared(w, (scope, name)) for name, w in graph.constants.items()}
    return replace(graph, constants=constants)


def _shared(weight: Weight, role: Hashable) -> Weight:
    if weight.dtype.hasobject:
        return weight
    is_new = weight not in _samples
    if is_new:
        _samples[weight] = weight.array().flat[:: weight.size // _SAMPLES + 1].tobytes()
    twin = _in_use.setdefault((role, weight.dtype, weight.shape, _samples[weight]), weight)
    if twin is weight or not _same_bytes(twin.array(), weight.array()):
        return weight
    if is_new:  # An older one may itself be standing in for others.
        weight.release(twin.array)
    return twin


def _same_bytes(a: Array, b: Array) -> bool:
    a, b = (bytes_of(np.ascontiguousarray(x)) for x in (a, b))
    pieces = (slice(start, start + _PIECE) for start in range(0, len(a), _PIECE))
    return all(np.array_equal(a[piece], b[piece]) for piece in pieces)
