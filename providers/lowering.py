"""Connects a graph's nodes to the table of lowerings, or else to their function bodies."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from mortise import ops
from mortise.compiler.compilation import attributed_to
from mortise.compiler.dtypes import NARROW, STORABLE
from mortise.compiler.errors import InvalidArgument, Unsupported
from mortise.compiler.ir.arithmetic import MixedTypes
from mortise.compiler.ir.tensor import Tensor, from_weight
from mortise.compiler.sizes.limits import require_feasible
from mortise.ops import legacy
from mortise.providers.function_bodies import function_body
from mortise.providers.graph import Graph, Node
from mortise.providers.value_type import ValueType

_prepared: WeakKeyDictionary[Node, Mapping[str, Any]] = WeakKeyDictionary()


def refusal(node: Node, graph: Graph) -> str | None:
    """Why the node cannot be lowered, or None. It consults the same table as `lower`."""
    lowering = _lowering(node)
    domain = f" of domain {node.domain}" if node.domain else ""
    unknown = f"there is no kernel for {node.op_type}{domain} at opset {node.opset}"
    if lowering is None and node.schema is None:
        return unknown
    for name in filter(None, node.inputs + node.outputs):
        known = graph.types[name]
        if known.dtype not in (lowering.dtypes if lowering else STORABLE) or (
            known.dtype in NARROW and not _schema_allows(node, known)
        ):
            return f"there is no {node.op_type} kernel for {known}"
    inner = _inner_graphs(node, graph)
    if lowering is None and not inner:
        return unknown
    for part in inner:
        for member in part.nodes:
            if reason := refusal(member, part):
                return f"within {node.op_type}, {reason}"
    present = tuple(map(bool, node.inputs)), tuple(map(bool, node.outputs))
    try:
        return lowering.refusal(_attributes(node), *present) if lowering else None
    except Unsupported as reason:
        return str(reason)


def is_foldable(node: Node, graph: Graph) -> bool:
    """Whether the node can be computed ahead of any run, once its inputs are known."""
    return refusal(node, graph) is None and all(x.folds for x in _lowerings(node, graph))


def lower(node: Node, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The node's outputs by name. Errors about shapes and values name the node."""
    try:
        with attributed_to(str(node)):
            results = _lower(node, values)
        for result in results.values():
            require_feasible(result.shape)
        return results
    except InvalidArgument as error:
        raise type(error)(f"{node}: {error}") from None
    except MixedTypes:
        if node.schema is not None:  # Loading has checked its types, so the fault is ours.
            raise
        types = ", ".join(f"'{name}' is {x.dtype}" for name, x in values.items())
        raise InvalidArgument(f"{node}: its inputs' types do not go together: {types}") from None


def _lowering(node: Node) -> ops.Lowering | None:
    if _is_legacy(node):
        return legacy.find(node.op_type, node.opset)
    return ops.find(node.domain, node.op_type, node.opset)


def _attributes(node: Node) -> Mapping[str, Any]:
    if (lowering := _lowering(node)) and lowering.prepare:
        if node not in _prepared:
            _prepared[node] = lowering.prepare(node.attributes)
        return _prepared[node]
    if not _is_legacy(node):
        return node.attributes
    outputs = sum(map(bool, node.outputs))
    return legacy.upgraded_attributes(node.op_type, node.opset, node.attributes, outputs)


def _is_legacy(node: Node) -> bool:
    return node.opset < legacy.FIRST_MODERN and not node.domain


def _schema_allows(node: Node, known: ValueType) -> bool:
    """Most lowerings move any type, but would miscompute a narrow one that ONNX does not allow."""
    schema = node.schema
    return schema is None or any(str(known) in c.allowed_type_strs for c in schema.type_constraints)


def _inner_graphs(node: Node, graph: Graph) -> list[Graph]:
    """The graphs that are lowered as part of the node."""
    if _lowering(node):
        return list(node.subgraphs.values())
    body = function_body(node, [graph.types[name].dtype if name else None for name in node.inputs])
    return [] if body is None else [body]


def _lowerings(node: Node, graph: Graph) -> Iterator[ops.Lowering]:
    if lowering := _lowering(node):
        yield lowering
    for part in _inner_graphs(node, graph):
        for member in part.nodes:
            yield from _lowerings(member, part)


def _lower(node: Node, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    inputs = [values[name] if name else None for name in node.inputs]
    lowering = _lowering(node)
    if lowering is None:
        body = function_body(node, [None if x is None else x.dtype for x in inputs])
        assert body is not None
        ops.check_inputs(node.op_type, inputs)
        results = _lower_graph(body, {}, *(x for x in inputs if x is not None))
        return dict(zip(filter(None, node.outputs), results, strict=True))
    captured = {outer: values[outer] for outer in node.captures}
    subgraphs = {name: partial(_lower_graph, x, captured) for name, x in node.subgraphs.items()}
    results = lowering.lower(inputs, {**_attributes(node), **subgraphs}, len(node.outputs))
    return {name: results[number] for number, name in enumerate(node.outputs) if name}


def _lower_graph(graph: Graph, outer: Mapping[str, Tensor], *inputs: Tensor) -> Sequence[Tensor]:
    """If a node in it needs data, the whole graph waits, and is lowered again in the next stage."""
    values = {**outer, **dict(zip(graph.inputs, inputs, strict=False))}
    if len(inputs) > len(graph.inputs) or any(name not in values for name in graph.inputs):
        raise InvalidArgument(f"its graph has to take {len(inputs)} inputs")
    values |= {name: from_weight(weight) for name, weight in graph.constants.items()}
    for node in graph.nodes:
        values |= _lower(node, values)
    return [values[name] for name in graph.outputs]
