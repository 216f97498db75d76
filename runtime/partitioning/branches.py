"""Finds the control flow that can become part of the code around it.

A provider that compiles for the sizes of a run can as well compile for the branch that they
lead to. Such an `If` costs one guard, and nodes fuse across it. An `If` that turns on computed
data cannot be treated so: all that follows it would be compiled again for each outcome.
"""

from mortise.compiler.dtypes import BOOL, INTEGERS
from mortise.providers import Graph, Node
from mortise.runtime.control_flow.scans import FIRST_WITHOUT_BATCH
from mortise.runtime.loading.types import is_plain_if

_MOST_FED_CONDITIONS = 3
"""Each doubles the ways through the graph. Conditions on shapes seldom vary independently."""


_MOST_BRANCH_NODES = 200
"""Larger branches are compiled only once they are taken, and a call from Python is little beside
their own time."""


def suits_a_region(node: Node, graph: Graph) -> bool:
    """Whether a provider that has jumps should run the node, with all its bodies compiled."""
    if node.op_type == "If":
        size = sum(len(list(body.all_nodes())) for body in node.subgraphs.values())
        return is_plain_if(node, graph) and size <= _MOST_BRANCH_NODES
    return node.op_type == "Loop" or (node.op_type == "Scan" and node.opset >= FIRST_WITHOUT_BATCH)


def foreseeable_ifs(graph: Graph) -> list[Node]:
    """Those whose conditions follow from constants, shapes and integer inputs alone."""
    fed = {name for name in graph.inputs if graph.types[name].dtype in (*INTEGERS, BOOL)}
    foreseen = {*graph.constants, *fed}
    found: list[Node] = []
    fed_conditions: set[str] = set()
    for node in graph.nodes:
        if is_plain_if(node, graph) and (condition := node.inputs[0]) in foreseen:
            if condition in fed and len(fed_conditions) < _MOST_FED_CONDITIONS:
                fed_conditions.add(condition)
            if condition not in fed or condition in fed_conditions:
                found.append(node)
        if (node.domain, node.op_type) in (("", "Shape"), ("", "Size")):
            foreseen.update(node.outputs)
        elif foreseen.issuperset(node.needs):
            foreseen.update(node.outputs)
            if not fed.isdisjoint(node.needs):
                fed.update(node.outputs)
    return found
