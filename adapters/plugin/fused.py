"""A group of nodes that onnxruntime has fused into one, compiled by our provider."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mortise.adapters.plugin.abi import Pointer, get_all
from mortise.adapters.plugin.graphs import GraphReader, name_of
from mortise.adapters.plugin.values import Output, copy_out, input_of
from mortise.providers import Provider, Tensor, Weight
from mortise.providers.stock import is_shareable
from mortise.runtime.partitioning.partitioner import partition
from mortise.runtime.placed import PlacedGraph

_WORTH_A_HANDLE = 1 << 16
"""In bytes. Copying a smaller output takes less time than arranging to write it in place."""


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

    def compute(self, context: Pointer) -> None:
        inputs = [input_of(context, number) for number in self._inputs]
        if large := self._large:
            targets = {number: Output(context, number, dtype) for number, dtype in large.items()}
            results = self._placed.run(inputs, list(map(targets.get, range(self._count))))
        else:
            results = self._placed.run(inputs)
        large = {}
        for number, result in enumerate(results):
            if not isinstance(result, Tensor):
                copy_out(context, number, result)
            elif not targets[number].is_in_place:
                copy_out(context, number, result.numpy())
            if result.nbytes >= _WORTH_A_HANDLE and number in self._shareable:
                large[number] = result.dtype
        self._large = large
