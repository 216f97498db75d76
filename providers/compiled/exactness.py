"""Finds the nodes whose exact result matters, because it is compared, rounded or divided by.

There a tiny error becomes a large one: 1e-7 in place of 0 is greater than 0, and has a huge
reciprocal. The search goes back from each such use as far as the nearest product, whose own
rounding outweighs any in its operands.
"""

from collections.abc import Container, Sequence

from mortise.compiler.dtypes import FLOATS
from mortise.providers.graph import Graph, Node

_PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_SUMS = frozenset({"GlobalAveragePool", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare"})
"""A norm divides by a sum over many results, which is as accurate as they typically are."""
_READ_NO_VALUES = frozenset({"Shape", "Size"})
_STEP_FUNCTIONS = frozenset(
    {"Ceil", "Floor", "Hardmax", "Mod", "Round", "Shrink", "Sign", "ThresholdedRelu", "Unique"}
)


def exact_nodes(graph: Graph) -> frozenset[str]:
    """The nodes as `str` prints them. The graph has to come from `with_inner_values`."""
    nodes = list(graph.all_nodes())
    producers = {name: node for node in nodes for name in node.outputs}

    def ancestors(pending: list[str], last: Container[str]) -> set[Node]:
        found: set[Node] = set()
        while pending:
            name = pending.pop()
            producer = producers.get(name)
            if producer and producer not in found and _is_float(name, graph):
                found.add(producer)
                if producer.op_type not in last:
                    pending += producer.needs
                    pending += (x for body in producer.subgraphs.values() for x in body.outputs)
        return found

    rounded = [name for node in nodes if _is_discrete(node, graph) for name in node.inputs]
    divisors = [name for node in nodes for name in _divisors(node, graph)]
    exact = ancestors(rounded, _PRODUCTS) | ancestors(divisors, _PRODUCTS | _SUMS)
    return frozenset(map(str, exact))


def _is_discrete(node: Node, graph: Graph) -> bool:
    if node.op_type in _READ_NO_VALUES or node.subgraphs:
        return False
    # Comparisons, casts to integers, quantisation and searches all turn floats into other types.
    changes_type = not all(_is_float(name, graph) for name in node.outputs if name)
    return changes_type or node.op_type in _STEP_FUNCTIONS


def _divisors(node: Node, graph: Graph) -> Sequence[str]:
    """The inputs at whose zeros the node has a pole."""
    if node.op_type == "Pow":
        exponent = graph.constants.get(node.inputs[-1])
        return () if exponent and (exponent.array() >= 0).all() else node.inputs[:1]
    return node.inputs[-1:] if node.op_type in ("Div", "Log", "Reciprocal") else ()


def _is_float(name: str, graph: Graph) -> bool:
    known = graph.types.get(name)
    return known is not None and known.dtype in FLOATS
