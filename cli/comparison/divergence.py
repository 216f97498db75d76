"""Finds the first node at which two sessions of a model differ."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from mortise.cli.comparison.differences import Difference, Differences
from mortise.providers import Node


@dataclass(frozen=True)
class Divergence:
    node: str
    op_type: str
    number: int
    only_when_fused: bool
    outputs: list[Difference]
    inputs: list[Difference]


class DivergenceSearch:
    """Finds the first node that differs, with copies of the model that output inner values."""

    def __init__(self, model: Path, folder: Path, measure: Callable[[Path], Differences]) -> None:
        self._measure = measure
        self._path = folder / model.name
        self._proto = onnx.load(model, "protobuf")
        # From here on the weights stay in a file of their own, which every copy shares.
        onnx.save(self._proto, self._path, "protobuf", save_as_external_data=True)
        self._nodes = [Node(node, opset=0) for node in self._proto.graph.node]
        self._last_use = {
            name: number for number, node in enumerate(self._nodes) for name in _read_by(node.proto)
        } | {output.name: len(self._nodes) for output in self._proto.graph.output}

    def first_divergence(self) -> Divergence | None:
        everything = self._compare_values(self._produced_by(self._nodes))
        for number, node in enumerate(self._nodes):
            if any(x.parts for name in node.outputs for x in everything.get(name, ())):
                return self._divergence(number, everything, fused=False)
        # Exposing every value prevented fusion, and the difference went away. Exposing only the
        # values that cross a cut through the graph keeps the nodes before the cut fused.
        number = bisect_left(range(len(self._nodes)), True, key=self._differs_after)
        if number == len(self._nodes):
            return None
        return self._divergence(number, self._compare_values(self._live_after(number)), fused=True)

    def _differs_after(self, number: int) -> bool:
        found = self._compare_values(self._live_after(number))
        return any(x.parts for differences in found.values() for x in differences)

    def _live_after(self, number: int) -> list[str]:
        made = self._produced_by(self._nodes[: number + 1])
        return [name for name in made if self._last_use[name] > number]

    def _produced_by(self, nodes: Sequence[Node]) -> list[str]:
        return [name for node in nodes for name in node.outputs if name and name in self._last_use]

    def _compare_values(self, names: Sequence[str]) -> Differences:
        if not names:
            return {}
        graph = self._proto.graph
        del graph.output[:]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        self._path.write_bytes(self._proto.SerializeToString())
        return self._measure(self._path)

    def _divergence(self, number: int, found: Differences, fused: bool) -> Divergence:
        node = self._nodes[number]
        outputs = [x for name in dict.fromkeys(node.outputs) for x in found.get(name, ())]
        operands = [x for name in dict.fromkeys(node.inputs) for x in found.get(name, ())]
        return Divergence(node.name, node.op_type, number, fused, outputs, operands)


def _read_by(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and every value that its subgraphs read."""
    graphs = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    inner = [name for graph in graphs for other in graph.node for name in _read_by(other)]
    return [*node.input, *inner, *(output.name for graph in graphs for output in graph.output)]
