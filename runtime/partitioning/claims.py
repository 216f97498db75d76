"""Asks the providers about each node, in their order of priority."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mortise.providers import Graph, Node, Provider
from mortise.runtime.accommodation import ask
from mortise.runtime.control_flow import KINDS


@dataclass
class Claim:
    owner: Provider | None = None
    """None for a node that the runtime keeps, and for one that nobody takes."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why each provider of higher priority does not run the node."""


def is_control_flow(node: Node) -> bool:
    """Whether the runtime runs the node itself if no provider has it."""
    return not node.domain and node.op_type in KINDS


def claim(
    node: Node, graph: Graph, providers: Sequence[Provider], refused: Mapping[str, str]
) -> Claim:
    """The providers in `refused` are not asked, and those are their reasons."""
    # A tensor's Identity costs a provider nothing, and would cut its partition in two.
    copies_tensor = node.op_type == "Identity" and graph.types[node.outputs[0]].kind == "tensor"
    if is_control_flow(node) and not copies_tensor:
        providers = [provider for provider in providers[:1] if provider.wants_original_graph]
    result = Claim()
    for provider in providers:
        reason = refused.get(provider.name) or ask(provider, node, graph)
        if reason is None:
            result.owner = provider
            break
        result.reasons[provider.name] = reason
    return result
