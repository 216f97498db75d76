"""Gives cheap partitions to the provider around them, if switching costs more than it saves."""

from collections.abc import Mapping, Sequence

from mortise.providers import Graph, Node, Provider, registry
from mortise.runtime.accommodation import ask
from mortise.runtime.partitioning.claims import Claim

# Sizes are not known yet, so work is judged by operator, in passes over a tensor.
_FREE = frozenset(
    {"Shape", "Size", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "ConstantOfShape"}
)
_HEAVY_WORDS = ("Conv", "MatMul", "Gemm", "Attention", "Einsum", "LSTM", "GRU", "RNN", "FT")
_HEAVY = 100
_COST_OF_HANDING_OVER = 2
_COST_OF_COPYING = 12


def _work(node: Node) -> int:
    if node.subgraphs or any(word in node.op_type for word in _HEAVY_WORDS):
        return _HEAVY
    return node.op_type not in _FREE


def hand_back_islands(
    graph: Graph,
    waves: Sequence[Sequence[Node]],
    claims: Mapping[Node, Claim],
    providers: Sequence[Provider],
) -> bool:
    """Give each cheap partition to the one provider that surrounds it. True if any moved."""
    moved = False
    for before, island, after in zip(waves, waves[1:], waves[2:], strict=False):
        outer, owner, beyond = (claims[wave[0]].owner for wave in (before, island, after))
        if outer is None or owner is None or outer is not beyond or outer is owner:
            continue
        if outer.name == registry.FALLBACKS[-1] or providers.index(outer) < providers.index(owner):
            continue  # The reference evaluator is slower than any hand-over.
        cheap = sum(map(_work, island)) < _transfer_cost(graph, island, (outer, owner))
        if cheap and all(ask(outer, node, graph) is None for node in island):
            reason = (
                f"the node is in a cheap group between two partitions of {outer.name}, "
                "and switching providers for it would cost more than it saves"
            )
            for node in island:
                claims[node].owner = outer
                for passed_over in providers[: providers.index(outer)]:
                    claims[node].reasons.setdefault(passed_over.name, reason)
            moved = True
    return moved


def _transfer_cost(graph: Graph, island: Sequence[Node], sides: Sequence[Provider]) -> int:
    inputs = graph.part(island, []).inputs
    copied = any(side.copy_reason(graph.types[name]) for name in inputs for side in sides)
    return _COST_OF_COPYING if copied else _COST_OF_HANDING_OVER
