"""Finds new providers for the nodes of a partition that its provider could not run after all."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from mortise.compiler.errors import Declined, DeviceFault, InvalidArgument, MortiseError
from mortise.providers import Node, Provider, registry
from mortise.runtime.partitioning.claims import Claim, is_control_flow
from mortise.runtime.partitioning.partitioner import (
    PartitionPlan,
    Piece,
    plan_again,
    shared_outputs,
)


def blamed_nodes(piece: Piece, failure: Declined) -> list[Node]:
    """The nodes that have to move. Empty if it is not yet known which of them is at fault."""
    nodes = list(piece.graph.all_nodes())
    if isinstance(failure.error, DeviceFault):
        return nodes
    named = [node for node in nodes if failure.value in node.outputs]
    # The runtime can take over any loop, so loops are the first to be suspected.
    named = named or [
        node for node in nodes if node.op_type in ("Loop", "Scan") and not node.domain
    ]
    return named or (nodes[:1] if len(piece.graph.nodes) == 1 else [])


def is_left_to_the_runtime(piece: Piece, failure: Declined) -> bool:
    """Whether only control flow has to move. Its bodies then stay with their provider."""
    blamed = blamed_nodes(piece, failure)
    return bool(blamed) and all(node.subgraphs and is_control_flow(node) for node in blamed)


def reason_for(error: Exception) -> str:
    if isinstance(error, DeviceFault):
        return f"its device failed: {error}"
    if isinstance(error, MortiseError):
        return f"it cannot compile the node for the inputs that it was given: {error}"
    return f"its compiler failed: {type(error).__name__}: {error}"


def reassign(
    plan: PartitionPlan, piece: Piece, failure: Declined, providers: Sequence[Provider]
) -> PartitionPlan | None:
    """A plan for the piece's graph in which the blamed nodes have moved; None if they cannot.

    If no node is blamed, the piece is cut in two. A half that fails in its turn is cut again,
    which finds the node, unless the trouble was the partition's size or a fusion across the cut.
    """
    assert piece.provider is not None
    refusals = {node.outputs: dict(claim.reasons) for node, claim in claims_in(plan, [piece])}
    blamed = blamed_nodes(piece, failure)
    for node in blamed:
        reasons = refusals.setdefault(node.outputs, {})
        reasons[piece.provider.name] = reason_for(failure.error)
        if isinstance(failure.error, InvalidArgument):
            # It checks nothing, so its answer would not show that the inputs are valid after all.
            reasons.setdefault(registry.FALLBACKS[-1], "it does not validate its inputs")
    nodes = piece.graph.nodes
    groups = [nodes] if blamed else [nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]]
    result = PartitionPlan(piece.graph, [], {}, [])
    for group, outputs in zip(groups, shared_outputs(groups, piece.graph.outputs), strict=True):
        part = plan_again(piece.graph.part(group, outputs), providers, refusals)
        result.pieces += part.pieces
        result.claims |= part.claims
    return None if any(result.homeless()) else result


def claims_in(plan: PartitionPlan, pieces: Sequence[Piece]) -> Iterator[tuple[Node, Claim]]:
    """Of the pieces' nodes, and of those in their bodies."""
    for piece in pieces:
        yield from ((node, plan.claims[node]) for node in piece.graph.nodes)
        for body in piece.bodies.values():
            yield from claims_in(body, body.pieces)


def joined(pieces: Sequence[Piece], whole: Piece) -> list[Piece]:
    """The pieces that `whole` fell into, with neighbours on the same fallback made one.

    Other providers' are left apart, since together they may fail again.
    """

    def owner(piece: Piece) -> object:
        is_fallback = piece.provider and piece.provider.name in registry.FALLBACKS
        return piece.provider if is_fallback and not piece.bodies else piece

    runs = [list(run) for _, run in groupby(pieces, owner)]
    groups = [[node for piece in run for node in piece.graph.nodes] for run in runs]
    ends = shared_outputs(groups, whole.graph.outputs)
    return [
        Piece(run[0].provider, whole.graph.part(nodes, outputs)) if run[1:] else run[0]
        for run, nodes, outputs in zip(runs, groups, ends, strict=True)
    ]
