"""Connects a graph's nodes to the table of lowerings."""

from collections.abc import Mapping

from mortise import ops
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.tensor import Tensor, origin
from mortise.providers.graph import Graph, Node


def refusal(node: Node, graph: Graph) -> str | None:
    """Why the node cannot be lowered. It asks the same table that `lower` does."""
    lowering = ops.find(node.domain, node.op_type, node.opset)
    if lowering is None:
        domain = f" of domain {node.domain}" if node.domain else ""
        return f"there is no kernel for {node.op_type}{domain} at opset {node.opset}"
    for name in filter(None, node.inputs + node.outputs):
        if graph.types[name].dtype not in lowering.dtypes:
            return f"there is no {node.op_type} kernel for {graph.types[name]}"
    return lowering.refusal(
        node.attributes, tuple(map(bool, node.inputs)), tuple(map(bool, node.outputs))
    )


def is_foldable(node: Node, graph: Graph) -> bool:
    """Whether the node can be computed ahead of any run, once its inputs are known."""
    return refusal(node, graph) is None


def lower(node: Node, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The node's outputs by name. Its complaints about shapes and values name it."""
    lowering = ops.find(node.domain, node.op_type, node.opset)
    assert lowering is not None
    token = origin.set(str(node))
    try:
        inputs = [values[name] if name else None for name in node.inputs]
        results = lowering.lower(inputs, node.attributes, len(node.outputs))
    except InvalidArgument as error:
        raise InvalidArgument(f"{node}: {error}") from None
    finally:
        origin.reset(token)
    return {name: results[number] for number, name in enumerate(node.outputs) if name}
