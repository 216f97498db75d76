"""What the nodes that the runtime keeps have in common: bodies, checks and ownership."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mortise.compiler.dtypes import Array
from mortise.compiler.errors import InvalidArgument, InvalidGraph
from mortise.providers import Executable, Graph, Node, ValueType, raise_if_cancelled
from mortise.providers.value_type import held_type

Values = Mapping[str, Any]
Step = Callable[..., Sequence[Any]]


class Body:
    def __init__(self, node: Node, name: str, executable: Executable, graph: Graph) -> None:
        self.formal_count = node.formal_count(name)
        self.captures = graph.inputs[self.formal_count :]
        self.output_types = [graph.types[name] for name in graph.outputs]
        proto = node.attributes[name]
        self.input_shapes = [ValueType(value.type).shape for value in proto.input]
        self._executable = executable
        self._inputs, self._node = graph.inputs, node

    def bound(self, values: Values) -> Step:
        """A function of the body's own inputs."""
        captured = [values[name] for name in self.captures]

        def step(*arguments: Any) -> Sequence[Any]:
            raise_if_cancelled()
            return self._executable.run([*arguments, *captured])

        return step

    def never_run(self, number: int, input_shapes: Sequence[tuple[int, ...]] = ()) -> Array:
        """The stack of an output after no iteration.

        As in onnxruntime, a length that only a run would tell is 0. Given the shapes that the
        body's inputs would have had, those that follow from them are known too.
        """
        lengths: dict[object, int] = {}
        static_shape = self._node.static_shape or (lambda name: None)
        for name, actual in zip(self._inputs, input_shapes, strict=False):
            lengths.update(zip(static_shape(name) or (), actual, strict=False))
        lengths.pop(None, None)
        static = self._node.body_output_shape(number)
        shape = [n if isinstance(n, int) else lengths.get(n, 0) for n in static]
        return np.empty((0, *shape), self.output_types[number].dtype)


class ControlFlow(Executable):
    def __init__(
        self,
        graph: Graph,
        bodies: Mapping[str, tuple[Executable, Graph]],
        returned: Collection[str],
    ) -> None:
        (self.node,) = graph.nodes
        self.input_types = [graph.types[name] if name else None for name in self.node.inputs]
        self.bodies = {name: Body(self.node, name, *body) for name, body in bodies.items()}
        captures = [name for body in self.bodies.values() for name in body.captures]
        self.inputs = list(dict.fromkeys(filter(None, [*self.node.inputs, *captures])))
        self._outputs = [self.node.outputs.index(name) for name in graph.outputs]
        self._returned = [place for place, name in enumerate(graph.outputs) if name in returned]
        self.validate()

    def validate(self) -> None:
        """Raise `InvalidGraph` for whatever `compute` could not make sense of."""

    @abstractmethod
    def compute(self, values: Values) -> Sequence[Any]:
        """All of the node's outputs."""

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        computed = self.compute(dict(zip(self.inputs, inputs, strict=True)))
        results = [computed[number] for number in self._outputs]
        if self._returned:
            taken = set(_owners(inputs))
            for place in self._returned:
                results[place] = _detached(results[place], taken)
        return results

    def require(self, holds: object, problem: str) -> None:
        if not holds:
            raise InvalidGraph(f"{self.node} is not valid: {problem}")

    def body(self, name: str, *, inputs: int, outputs: int) -> Body:
        """The body, which has to have that many inputs, and at least that many outputs."""
        self.require(name in self.bodies, f"it has no {name}")
        body = self.bodies[name]
        found = body.formal_count, len(body.output_types)
        counts = f"{found[0]} inputs and {found[1]} outputs, not {inputs} and {outputs}"
        self.require(found[0] == inputs and found[1] >= outputs, f"its {name} has {counts}")
        return body

    def require_tensors(self, types: Iterable[ValueType | None], what: str) -> None:
        for known in types:
            self.require(known and known.kind == "tensor", f"{what} is {known or 'missing'}")

    def require_same(
        self, firsts: Iterable[ValueType | None], seconds: Iterable[ValueType], what: str
    ) -> None:
        """Code is compiled for one element type, and would read past the end of a narrower one."""
        for first, second in zip(firsts, seconds, strict=False):
            is_same = first and held_type(first) == held_type(second)
            self.require(is_same, f"{what} is both {first or 'missing'} and {second}")

    def single(self, value: Array, what: str) -> Any:
        if value.size != 1:
            raise InvalidArgument(f"{self.node}: {what} has the shape {list(value.shape)}")
        return value.item()

    def stacked(
        self,
        number: int,
        slices: Sequence[Array],
        axis: int = 0,
        input_shapes: Sequence[tuple[int, ...]] = (),
    ) -> Array:
        """One of the body's outputs, from all iterations."""
        try:
            if not slices:
                return np.moveaxis(self.bodies["body"].never_run(number, input_shapes), 0, axis)
            if axis or slices[0].dtype.isbuiltin != 1 or slices[0].dtype.hasobject:
                return np.stack(slices, axis)
            return np.array(slices)  # Several times faster for many small slices.
        except ValueError as error:
            raise InvalidArgument(f"{self.node} cannot stack its iterations: {error}") from None


def _owners(values: Iterable[Any]) -> Iterator[int]:
    """The identities of the arrays that own the values' memory."""
    for value in values:
        if isinstance(value, list):
            yield from _owners(value)
        elif isinstance(value, np.ndarray):
            yield id(value.base if isinstance(value.base, np.ndarray) else value)


def _detached(value: Any, taken: set[int]) -> Any:
    """The value in memory of its own. Constants are known by being read-only."""
    if isinstance(value, list):
        return [_detached(item, taken) for item in value]
    if not isinstance(value, np.ndarray):
        return copy.deepcopy(value)
    (owner,) = _owners([value])
    if owner in taken or not value.flags.writeable:
        return value.copy()
    taken.add(owner)
    return value
