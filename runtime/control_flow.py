"""Runs `If`, `Loop` and `Scan`, whose bodies are partitioned and compiled like any graph."""

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mortise.compiler.dtypes import Array
from mortise.compiler.errors import InvalidArgument, InvalidGraph
from mortise.providers import Executable, Graph, Node, raise_if_cancelled


class _Body:
    def __init__(self, node: Node, name: str, executable: Executable, graph: Graph) -> None:
        self.graph = graph
        self.formal_count = node.formal_count(name)
        self.captures = graph.inputs[self.formal_count :]
        self._executable = executable
        self._declared = node.attributes[name].output

    def bound(self, values: Mapping[str, Any]) -> Callable[..., Sequence[Any]]:
        captured = [values[name] for name in self.captures]
        return lambda *arguments: self._executable.run([*arguments, *captured])

    def stacked(self, number: int, slices: list[Array], axis: int = 0) -> Array:
        """One output of all iterations."""
        if slices:
            return np.stack(slices, axis)
        shape = [max(d.dim_value, 0) for d in self._declared[number].type.tensor_type.shape.dim]
        empty = np.empty((0, *shape), self.graph.types[self.graph.outputs[number]].dtype)
        return np.moveaxis(empty, 0, axis)


class ControlFlow(Executable):
    def __init__(self, graph: Graph, bodies: Mapping[str, tuple[Executable, Graph]]) -> None:
        (self.node,) = graph.nodes
        self.bodies = {name: _Body(self.node, name, *body) for name, body in bodies.items()}
        captures = [name for body in self.bodies.values() for name in body.captures]
        self.inputs = list(dict.fromkeys(filter(None, [*self.node.inputs, *captures])))
        self._returned = [self.node.outputs.index(name) for name in graph.outputs]
        if not self.is_well_formed():
            raise InvalidGraph(f"the inputs and outputs of {self.node} do not match its subgraphs'")

    def is_well_formed(self) -> bool:
        raise NotImplementedError

    def compute(self, values: Mapping[str, Any]) -> Sequence[Any]:
        raise NotImplementedError

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        results = self.compute(dict(zip(self.inputs, inputs, strict=True)))
        given = set(map(id, inputs))
        chosen = (results[number] for number in self._returned)
        return [copy.deepcopy(value) if id(value) in given else value for value in chosen]

    def single(self, value: Array, what: str) -> Any:
        if value.size != 1:
            raise InvalidArgument(f"{self.node}: {what} has the shape {list(value.shape)}")
        return value.item()

    def stacked(self, number: int, slices: list[Array], axis: int = 0) -> Array:
        try:
            return self.bodies["body"].stacked(number, slices, axis)
        except ValueError as error:
            raise InvalidArgument(f"{self.node} cannot stack its iterations: {error}") from None


class _If(ControlFlow):
    def is_well_formed(self) -> bool:
        shapes = {n: (b.formal_count, len(b.graph.outputs)) for n, b in self.bodies.items()}
        wanted = dict.fromkeys(("then_branch", "else_branch"), (0, len(self.node.outputs)))
        return shapes == wanted and len(self.node.inputs) == 1 and all(self.node.inputs)

    def compute(self, values: Mapping[str, Any]) -> Sequence[Any]:
        taken = self.single(values[self.node.inputs[0]], "the condition")
        return self.bodies["then_branch" if taken else "else_branch"].bound(values)()


class _Loop(ControlFlow):
    def is_well_formed(self) -> bool:
        body, inputs = self.bodies.get("body"), self.node.inputs
        if body is None or body.formal_count != max(len(inputs), 2) or not all(inputs[2:]):
            return False
        return len(body.graph.outputs) > max(len(self.node.outputs), len(inputs) - 2)

    def compute(self, values: Mapping[str, Any]) -> Sequence[Any]:
        body = self.bodies["body"]
        step = body.bound(values)
        trips, condition = (values.get(name) for name in (*self.node.inputs, "", "")[:2])
        carried = [values[name] for name in self.node.inputs[2:]]
        count = len(carried)
        slices: list[list[Array]] = [[] for _ in body.graph.outputs[1 + count :]]
        numbers = (
            itertools.count() if trips is None else range(self.single(trips, "the trip count"))
        )
        going = np.array(True) if condition is None else condition
        for number in numbers:
            if not self.single(going, "the condition"):
                break
            raise_if_cancelled()
            going, *results = step(np.array(number, np.int64), going, *carried)
            carried = results[:count]
            for collected, value in zip(slices, results[count:], strict=True):
                collected.append(value)
        return [*carried, *(self.stacked(n, found) for n, found in enumerate(slices, 1 + count))]


class _Scan(ControlFlow):
    def is_well_formed(self) -> bool:
        body, inputs = self.bodies.get("body"), self.node.inputs
        scanned = self.node.attributes.get("num_scan_inputs", 0)
        if body is None or body.formal_count != len(inputs) or not 0 < scanned <= len(inputs):
            return False
        return all(inputs) and len(body.graph.outputs) >= max(
            len(self.node.outputs), len(inputs) - scanned
        )

    def _per_value(self, name: str, count: int) -> list[int]:
        values: list[int] = self.node.attributes.get(name) or [0] * count
        if len(values) != count:
            raise InvalidArgument(f"{self.node}: {name} should have {count} values")
        return values

    def compute(self, values: Mapping[str, Any]) -> Sequence[Any]:
        body = self.bodies["body"]
        step = body.bound(values)
        count = len(self.node.inputs) - self.node.attributes["num_scan_inputs"]
        state = [values[name] for name in self.node.inputs[:count]]
        sources = self._sources([values[name] for name in self.node.inputs[count:]])
        slices: list[list[Array]] = [[] for _ in body.graph.outputs[count:]]
        for number in range(len(sources[0])):
            raise_if_cancelled()
            results = step(*state, *(source[number, ...] for source in sources))
            state = list(results[:count])
            for collected, value in zip(slices, results[count:], strict=True):
                collected.append(value)
        axes, backward = (
            self._per_value(f"scan_output_{n}", len(slices)) for n in ("axes", "directions")
        )
        return state + [
            self.stacked(count + n, found[::-1] if backward[n] else found, axes[n])
            for n, found in enumerate(slices)
        ]

    def _sources(self, arrays: list[Array]) -> list[Array]:
        axes, backward = (
            self._per_value(f"scan_input_{n}", len(arrays)) for n in ("axes", "directions")
        )
        try:
            sources = [
                np.moveaxis(array, axis, 0) for array, axis in zip(arrays, axes, strict=True)
            ]
        except ValueError as error:
            raise InvalidArgument(f"{self.node}: {error}") from None
        if len(lengths := {len(source) for source in sources}) > 1:
            raise InvalidArgument(f"{self.node}: its inputs have the lengths {sorted(lengths)}")
        return [x[::-1] if back else x for x, back in zip(sources, backward, strict=True)]


def control_flow(graph: Graph, bodies: Mapping[str, tuple[Executable, Graph]]) -> ControlFlow:
    """For a graph of one node. The result's `inputs` name what it takes."""
    return {"If": _If, "Loop": _Loop, "Scan": _Scan}[graph.nodes[0].op_type](graph, bodies)
