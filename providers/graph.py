"""The typed graph that providers are asked about, and are given parts of to compile."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from mortise.compiler.deferred import deferring, state_of
from mortise.compiler.lazy import LazyModule
from mortise.compiler.weights import Weight
from mortise.providers.value_type import Dimension, ValueType

if TYPE_CHECKING:
    import onnx
else:
    onnx = LazyModule("onnx")

StaticShape = tuple[Dimension, ...]


@deferring("proto", "subgraphs", "static_shape")
@dataclass(eq=False)
class Node:
    proto: onnx.NodeProto
    opset: int
    """The version of the node's domain that the model imports."""
    subgraphs: dict[str, Graph] = field(default_factory=dict)
    """By attribute. A subgraph's inputs end with the outer values that it captures."""
    captures: tuple[str, ...] = ()
    static_shape: Callable[[str], StaticShape | None] | None = None
    """For a `Loop` or `Scan`: what is known of any value's shape before a run."""
    is_foreseeable: bool = True
    """For an `If` that a provider is given: whether sizes and inputs decide it, and not data."""

    def __post_init__(self) -> None:
        self.op_type: str = self.proto.op_type
        self.domain: str = self.proto.domain
        self.inputs: tuple[str, ...] = tuple(self.proto.input)
        """An optional input that is left out has the name ''; so does such an output."""
        self.outputs: tuple[str, ...] = tuple(self.proto.output)
        self.name: str = self.proto.name or next(filter(None, self.outputs), "")

    def __getstate__(self) -> dict[str, Any]:
        return state_of(self, without=("attributes",))

    @property
    def identity(self) -> tuple[str, ...]:
        """Tells it from the graph's other nodes, and is equal for a copy. It begins with `str`."""
        return str(self), *self.outputs

    @cached_property
    def needs(self) -> tuple[str, ...]:
        """Every value that the node reads, its subgraphs included, once."""
        return tuple(dict.fromkeys(filter(None, self.inputs + self.captures)))

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """As Python values: text is `str`, and tensors are arrays."""
        return {a.name: _plain(onnx.helper.get_attribute_value(a)) for a in self.proto.attribute}

    @property
    def schema(self) -> onnx.defs.OpSchema | None:
        return _schema(self.op_type, self.opset, self.domain)

    def formal_count(self, attribute: str) -> int:
        """How many of a subgraph's inputs are its own, not captured."""
        proto = self.attributes[attribute]
        fixed = {tensor.name for tensor in proto.initializer}
        return sum(value.name not in fixed for value in proto.input)

    def body_output_shape(self, number: int) -> StaticShape:
        """For a `Loop` or `Scan`: what is known of the shape of its body's output before a run."""
        declared = self.attributes["body"].output[number]
        inferred = self.static_shape(declared.name) if self.static_shape else None
        return inferred or ValueType(declared.type).shape or ()

    def branch(self, condition: bool) -> list[Node]:
        """For an `If`: the nodes that can take its place, in a graph `with_inner_values`."""
        body = self.subgraphs["then_branch" if condition else "else_branch"]
        pairs = zip(body.outputs, self.outputs, strict=True)
        protos = (onnx.helper.make_node("Identity", [x], [y], self.name) for x, y in pairs if y)
        copies = [Node(proto, self.opset) for proto in protos]
        return [*body.nodes, *copies]

    def signature(self, graph: Graph) -> tuple[object, ...]:
        """Equal for nodes that differ only in names and data."""
        return (
            (self.domain, self.op_type, self.opset),
            tuple(attribute.SerializeToString() for attribute in self.proto.attribute),
            tuple(name and str(graph.types[name]) for name in self.inputs + self.captures),
            tuple(map(bool, self.outputs)),
        )

    def __str__(self) -> str:
        return f"{self.op_type} {self.name!r}"


@cache
def _schema(op_type: str, opset: int, domain: str) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, list):  # Those of a tree ensemble hold millions of numbers.
        return value if value and isinstance(value[0], int | float) else list(map(_plain, value))
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


@dataclass
class Graph:
    nodes: list[Node]
    """In topological order."""
    inputs: list[str]
    outputs: list[str]
    constants: dict[str, Weight]
    types: MutableMapping[str, ValueType]
    """The type of every value. A part of a graph shares the whole graph's table."""

    def part(self, nodes: Sequence[Node], outputs: Sequence[str]) -> Graph:
        """Some of the nodes as a graph, whose inputs are whatever else they need."""
        made = {name for node in nodes for name in node.outputs}
        needed = dict.fromkeys(name for node in nodes for name in node.needs if name not in made)
        constants = {name: self.constants[name] for name in needed if name in self.constants}
        inputs = [name for name in needed if name not in constants]
        inputs.sort(key=lambda name: self._input_numbers.get(name, len(self.inputs)))
        return Graph(list(nodes), inputs, list(outputs), constants, self.types)

    @cached_property
    def _input_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.inputs)}

    def with_constants(self, constants: Mapping[str, Weight]) -> Graph:
        """The graph in which these inputs have become constants."""
        fixed = {name: constants[name] for name in self.inputs if name in constants}
        inputs = [name for name in self.inputs if name not in fixed]
        return replace(self, inputs=inputs, constants=self.constants | fixed)

    def with_inner_values(self) -> Graph:
        """The graph that also knows its subgraphs' constants and types. No two share a name."""
        inner = [subgraph for node in self.all_nodes() for subgraph in node.subgraphs.values()]
        if not inner:
            return self
        graphs = [*reversed(inner), self]
        constants = {name: weight for g in graphs for name, weight in g.constants.items()}
        types = {name: known for g in graphs for name, known in g.types.items()}
        return replace(self, constants=constants, types=types)

    def all_nodes(self) -> Iterator[Node]:
        """The nodes, and those of their subgraphs at every depth."""
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs.values():
                yield from subgraph.all_nodes()

    def to_onnx(self) -> onnx.ModelProto:
        """A model of its own. It imports the oldest opsets in which its nodes mean the same."""
        opsets = {"": _OLDEST_OPSET}
        for node in self.all_nodes():
            version = node.schema.since_version if node.schema else node.opset
            opsets[node.domain] = max(opsets.get(node.domain, 1), version)
        if any(map(_differs_at_oldest_opset, self.all_nodes())):
            opsets[""] = max(node.opset for node in self.all_nodes() if not node.domain)
        imports = [onnx.helper.make_opsetid(*pair) for pair in opsets.items()]

        def declare(name: str) -> onnx.ValueInfoProto:
            known = self.types.get(name)
            return onnx.ValueInfoProto(name=name, type=known.proto if known else None)

        graph = onnx.helper.make_graph(
            [node.proto for node in self.nodes],
            "partition",
            [declare(name) for name in self.inputs],
            [declare(name) for name in self.outputs],
            [onnx.numpy_helper.from_array(w.array(), name) for name, w in self.constants.items()],
        )
        ir_version = max(onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True), 4)
        return onnx.helper.make_model(graph, opset_imports=imports, ir_version=ir_version)


_OLDEST_OPSET = 7
"""onnxruntime has few kernels for older ones, and most of their operators have not changed."""


def _differs_at_oldest_opset(node: Node) -> bool:
    """Whether the node is valid at `_OLDEST_OPSET`, but broadcasts differently there."""
    if node.domain or node.opset >= _OLDEST_OPSET or node.schema is None:
        return False
    had_own_broadcasting = {"axis", "broadcast"} <= node.schema.attributes.keys()
    return had_own_broadcasting or node.op_type == "PRelu"
