"""Gives every value its type. Only the model's inputs keep a shape: all others are mere hints."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper, shape_inference

from mortise.compiler.errors import InvalidGraph
from mortise.providers import Graph, Node, Provider, ValueType
from mortise.providers.value_type import held_type

_UNKNOWN = ValueType(onnx.TypeProto())
_BRANCHES = ["else_branch", "then_branch"]
_ONNX_ERRORS = shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError


class TypeInference:
    """Asks ONNX first, then the providers, and last believes what the model declares."""

    def __init__(self, opsets: Mapping[str, int], providers: Sequence[Provider]) -> None:
        self._imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
        self._providers = providers
        self._known: dict[object, list[ValueType]] = {}

    def run(self, graph: Graph, inputs: Mapping[str, ValueType]) -> None:
        declared, types = graph.types, dict(inputs)
        types |= {name: ValueType.tensor(weight.dtype) for name, weight in graph.constants.items()}
        graph.types = types
        for node in graph.nodes:
            for name, subgraph in node.subgraphs.items():
                self.run(subgraph, _subgraph_inputs(node, name, graph))
            found = _control_flow_outputs(node) or self._outputs(node, graph)
            for name, known in zip(node.outputs, found, strict=False):
                types[name] = known if known.is_known else declared.get(name, known).without_shape()
            types |= {name: _UNKNOWN for name in node.outputs if name not in types}

    def _outputs(self, node: Node, graph: Graph) -> list[ValueType]:
        key = node.signature(graph)
        if key not in self._known:
            problem = None
            try:
                found = self._by_schema(node, graph)
            except (*_ONNX_ERRORS, ValueError) as error:
                found, problem = {}, error
            for provider in self._providers:
                if not all(found.get(name, _UNKNOWN).is_known for name in node.outputs if name):
                    found = {**found, **provider.output_types(node, graph)}
            if problem is not None and not found:
                raise InvalidGraph(f"{node} is not valid: {problem}")
            self._known[key] = [found.get(name, _UNKNOWN).without_shape() for name in node.outputs]
        return self._known[key]

    def _by_schema(self, node: Node, graph: Graph) -> dict[str, ValueType]:
        schema = node.schema
        if schema is None or not all(graph.types[name].is_known for name in node.needs):
            return {}
        inputs = {name: graph.types[name].without_shape().proto for name in node.needs}
        _require_allowed_types(node, schema, graph)
        if not schema.has_type_and_shape_inference_function:
            return _by_constraints(node, schema, graph)
        try:
            inferred = shape_inference.infer_node_outputs(
                schema, node.proto, {"": _UNKNOWN.proto, **inputs}, opset_imports=self._imports
            )
        except shape_inference.InferenceError as error:
            if not str(error).startswith("[ShapeInferenceError]"):
                raise
            inferred = {}  # Some operators insist on shapes, which we do not give.
        found = {name: known for name, p in inferred.items() if (known := ValueType(p)).is_known}
        return _by_constraints(node, schema, graph) | found


def _require_allowed_types(node: Node, schema: onnx.defs.OpSchema, graph: Graph) -> None:
    """ONNX checks this only after an inference that succeeds."""
    for attribute in node.proto.attribute:
        allowed: Any = schema.attributes.get(attribute.name)
        if allowed is not None and attribute.type != int(allowed.type):
            problem = f"its attribute {attribute.name} has to be {allowed.type.name}"
            raise InvalidGraph(f"{node} is not valid: {problem}")
    if len(node.inputs) < schema.min_input or any(node.inputs[schema.max_input :]):
        names = ", ".join(formal.name for formal in schema.inputs)
        raise ValueError(f"it has {len(node.inputs)} inputs, and takes: {names}")
    bound: dict[str, str] = {}
    # The last formal input of a variadic operator stands for all the rest.
    rest = [x for x in schema.inputs[-1:] if x.option == x.option.Variadic] * len(node.inputs)
    for formal, name in zip([*schema.inputs, *rest], node.inputs, strict=False):
        if name and graph.types[name].dtype is not None and formal.is_homogeneous:
            given = str(graph.types[name])
            if given not in formal.types or bound.setdefault(formal.type_str, given) != given:
                raise ValueError(f"its input {formal.name} cannot be a {given} here")


def _by_constraints(node: Node, schema: onnx.defs.OpSchema, graph: Graph) -> dict[str, ValueType]:
    """The outputs whose type variable has only one choice, or is also an input's."""
    choices = {x.type_param_str: x.allowed_type_strs for x in schema.type_constraints}
    bound = {name: ValueType.parse(only) for name, (only, *others) in choices.items() if not others}
    pairs = zip(schema.inputs, node.inputs, strict=False)
    bound |= {x.type_str: graph.types[name] for x, name in pairs if name and x.is_homogeneous}
    outputs = zip(schema.outputs, node.outputs, strict=False)
    return {name: bound[formal.type_str] for formal, name in outputs if formal.type_str in bound}


def _subgraph_inputs(node: Node, attribute: str, graph: Graph) -> dict[str, ValueType]:
    subgraph = node.subgraphs[attribute]
    formal = subgraph.inputs[: node.formal_count(attribute)]
    types = {name: subgraph.types.get(name, _UNKNOWN) for name in formal}
    given = [graph.types.get(name, _UNKNOWN) for name in node.inputs]
    if node.op_type == "Loop":
        given[:2] = map(ValueType.parse, ("int64", "bool"))
    elif node.op_type == "SequenceMap":
        given = [known.element or known for known in given]
    # Scan before opset 9 has one input more than its body, in front.
    for name, known in zip(reversed(formal), reversed(given), strict=False):
        declared = types[name]
        if declared.is_known and known.is_known and held_type(declared) != held_type(known):
            raise InvalidGraph(f"{node} is given a {known} for {name!r}, which is a {declared}")
        types[name] = declared if declared.is_known else known
    types |= {name: graph.types[name] for name in subgraph.inputs[len(formal) :]}
    return {name: known.without_shape() for name, known in types.items()}


def _control_flow_outputs(node: Node) -> list[ValueType]:
    body = node.subgraphs.get("then_branch") or node.subgraphs.get("body")
    if node.domain or node.op_type not in ("If", "Loop", "Scan", "SequenceMap") or body is None:
        return []
    types = [body.types[name].without_shape() for name in body.outputs[node.op_type == "Loop" :]]
    if node.op_type == "SequenceMap":
        return [ValueType(helper.make_sequence_type_proto(known.proto)) for known in types]
    return types


def is_plain_if(node: Node, graph: Graph) -> bool:
    """Whether it is a valid `If` that gives tensors, so that either branch can take its place."""
    if (node.domain, node.op_type, sorted(node.subgraphs)) != ("", "If", _BRANCHES):
        return False
    first, second = ([b.types[name].dtype for name in b.outputs] for b in node.subgraphs.values())
    return (
        [name and str(graph.types[name]) for name in node.inputs] == ["tensor(bool)"]
        and not any(map(node.formal_count, _BRANCHES))
        and len(first) == len(node.outputs)
        and list(map(str, first)) == list(map(str, second))
        and all(dtype is not None for dtype in first)
    )
