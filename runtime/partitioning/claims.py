"""Asks the providers about each node, in their order of priority."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mortise.providers import Graph, Node, Provider

CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})
_FIRST_SCAN_WITHOUT_BATCH = 9


@dataclass
class Claim:
    owner: Provider | None = None
    """None for control flow, which the runtime keeps, and for a node that nobody takes."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why each provider of higher priority does not run the node."""


def is_control_flow(node: Node) -> bool:
    batched = node.op_type == "Scan" and node.opset < _FIRST_SCAN_WITHOUT_BATCH
    return not node.domain and node.op_type in CONTROL_FLOW and not batched


def claim(node: Node, graph: Graph, providers: Sequence[Provider]) -> Claim:
    if is_control_flow(node):
        providers = [provider for provider in providers[:1] if provider.wants_original_graph]
    result = Claim()
    for provider in providers:
        reason = provider.query(node, graph)
        if reason is None:
            result.owner = provider
            break
        result.reasons[provider.name] = reason
    return result
