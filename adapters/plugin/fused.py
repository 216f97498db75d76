"""A group of nodes that onnxruntime has fused into one, compiled by our provider."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mortise.adapters.plugin.abi import Pointer, get_all
from mortise.adapters.plugin.graphs import GraphReader, name_of
from mortise.adapters.plugin.values import Output, copy_out, input_of, output_like
from mortise.compiler.dtypes import Array
from mortise.providers import Provider, Tensor, Weight
from mortise.providers.stock import is_shareable
from mortise.runtime.partitioning.partitioner import partition
from mortise.runtime.placed import PlacedGraph

_WORTH_A_HANDLE = 1 << 16
"""In bytes. Copying a smaller output takes less time than arranging to write it in place."""


class _Update(NamedTuple):
    """An input, such as a KV cache, whose memory is also an output's.

    onnxruntime tells where an output lies only to one who knows its shape. So sharing is noticed
    after a run, and is expected again for as long as the input stays where it is.
    """

    input: int
    address: Pointer
    shape: tuple[int, ...]

    def repeats(self, given: Sequence[tuple[Array, Pointer]]) -> bool:
        array, address = given[self.input]
        return bool(address == self.address) and array.shape == self.shape


class FusedNode:
    def __init__(self, providers: Sequence[Provider], source: Pointer, fused: Pointer) -> None:
        """The first provider has claimed the nodes. The others take those that it fails on."""
        graph = GraphReader(source).graph
        inputs = list(map(name_of, get_all("Node_GetInputs", fused)))
        outputs = list(map(name_of, get_all("Node_GetOutputs", fused)))
        # onnxruntime frees its own once this is compiled.
        constants = {name: Weight(np.array(w.array())) for name, w in graph.constants.items()}
        graph = replace(graph, outputs=outputs, constants=constants)
        plan = partition(graph, providers[:1], may_fall_back=False)
        self._placed = PlacedGraph(plan, providers, {}, may_hand_on=len(providers) > 1)
        self._inputs = list(map(inputs.index, graph.inputs))
        dtypes = (graph.types[name].dtype for name in outputs)
        self._large = {n: x for n, x in enumerate(dtypes) if x is not None and is_shareable(x)}
        """The outputs that were large in the last run, and so are likely to be again."""
        self._shareable = dict(self._large)
        self._count = len(outputs)
        self._updates: dict[int, _Update] = {}
        """The large outputs that the last run's caller had bound to the memory of an input."""

    def compute(self, context: Pointer) -> None:
        given = [input_of(context, number) for number in self._inputs]
        inputs: list[Array | Tensor] = [array for array, _ in given]
        updates: dict[int, _Update] = {}
        targets: dict[int, Tensor] = {}
        places = {address: number for number, (_, address) in enumerate(given)}
        if self._updates and all(x.repeats(given) for x in self._updates.values()):
            for number, update in self._updates.items():
                targets[number], address = output_like(context, number, given[update.input][0])
                if address == update.address:
                    inputs[update.input], updates[number] = targets[number], update
        for number, dtype in self._large.items():
            if number not in targets:
                targets[number] = Output(context, number, dtype, places)
        if targets:
            results = self._placed.run(inputs, list(map(targets.get, range(self._count))))
        else:
            results = self._placed.run(inputs)
        large = {}
        for number, result in enumerate(results):
            address = None
            if not isinstance(result, Tensor):
                address = copy_out(context, number, result)
            elif isinstance(result, Output) and not result.is_in_place:
                address = copy_out(context, number, result.numpy())
            if result.nbytes >= _WORTH_A_HANDLE and number in self._shareable:
                large[number] = result.dtype
                if address in places:
                    past = given[places[address]][0]
                    if (past.shape, past.dtype) == (result.shape, result.dtype):
                        updates[number] = _Update(places[address], address, past.shape)
        self._large, self._updates = large, updates
