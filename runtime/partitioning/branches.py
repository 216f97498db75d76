"""Finds the `If` nodes that can dissolve into the code around them.

A provider that compiles for the sizes of a run can as well compile for the branch that they
lead to. Such an `If` costs one guard, and nodes fuse across it. An `If` that turns on computed
data stays with the runtime: all that follows it would be compiled again for each outcome.
"""

from mortise.compiler.dtypes import BOOL, INTEGERS
from mortise.providers import Graph, Node
from mortise.runtime.loading.types import is_plain_if

_MOST_FED_CONDITIONS = 4
"""Each doubles the ways through the graph. Conditions on shapes seldom vary independently."""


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
