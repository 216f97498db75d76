"""The account that a session gives of where its nodes went, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from mortise.providers import Node
from mortise.runtime.edges import Kind, negotiate
from mortise.runtime.partitioning.partitioner import PartitionPlan, Piece

RUNTIME = "runtime"
"""Stands for a provider's name on `If`, `Loop` and `Scan`, whose bodies have placements too."""


@dataclass(frozen=True)
class PlacedNode:
    name: str
    op_type: str
    domain: str
    reasons: Mapping[str, str]
    """By provider, why each one of higher priority does not run it. Empty for the first choice."""


@dataclass(frozen=True)
class Partition:
    provider: str
    nodes: tuple[PlacedNode, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    bodies: Mapping[str, Placement]


@dataclass(frozen=True)
class Edge:
    """A value that passes between two partitions, which are given by their numbers."""

    value: str
    source: int
    target: int
    kind: Kind
    reason: str


@dataclass(frozen=True)
class Placement:
    partitions: tuple[Partition, ...]
    """In the order in which they run."""
    edges: tuple[Edge, ...]
    folded: tuple[PlacedNode, ...]
    """The nodes that were computed once, when the model was loaded."""

    def node_counts(self) -> dict[str, int]:
        """How many nodes each provider runs, the bodies of control flow included."""
        counts: Counter[str] = Counter()
        for partition in self.partitions:
            if partition.provider != RUNTIME:
                counts[partition.provider] += len(partition.nodes)
            for body in partition.bodies.values():
                counts.update(body.node_counts())
        return dict(counts)

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        if self.folded:
            yield f"folded into constants while loading: {_census(self.folded)}"
        for number, partition in enumerate(self.partitions):
            yield f"partition {number}, {partition.provider}: {_census(partition.nodes)}"
            reasons = Counter(pair for node in partition.nodes for pair in node.reasons.items())
            for (provider, reason), count in reasons.items():
                yield f"  {provider} did not take {count} of these nodes: {_printable(reason)}"
            for edge in self.edges:
                if edge.target == number:
                    how = f"{edge.kind}: {edge.reason}"
                    yield f"  {edge.value!r} comes from partition {edge.source} ({how})"
            for name, body in partition.bodies.items():
                yield f"  subgraph {_printable(name)}:"
                yield from (f"    {line}" for line in body._lines())


def _printable(text: str) -> str:
    """A model's own words must not steer the terminal."""
    return text if text.isprintable() else repr(text)


def _census(nodes: tuple[PlacedNode, ...]) -> str:
    kinds = Counter(_printable(node.op_type) for node in nodes).most_common()
    return ", ".join(f"{count} {kind}" for kind, count in kinds)


def placement_of(plan: PartitionPlan, absent: Mapping[str, str]) -> Placement:
    """`absent` has the reasons of providers that the session could not even create."""
    pieces = plan.pieces

    def placed(node: Node) -> PlacedNode:
        reasons = {**absent, **plan.claims[node].reasons} if node in plan.claims else {}
        return PlacedNode(node.name, node.op_type, node.domain, reasons)

    partitions = tuple(
        Partition(
            piece.provider.name if piece.provider else RUNTIME,
            tuple(map(placed, piece.graph.nodes)),
            tuple(piece.graph.inputs),
            tuple(piece.graph.outputs),
            {name: placement_of(body, absent) for name, body in piece.bodies.items()},
        )
        for piece in pieces
    )
    makers = {name: n for n, piece in enumerate(pieces) for name in piece.graph.outputs}
    edges = tuple(
        Edge(name, makers[name], target, *_crossing(name, pieces[makers[name]], piece))
        for target, piece in enumerate(pieces)
        for name in piece.graph.inputs
        if name in makers
    )
    return Placement(partitions, edges, tuple(map(placed, plan.folded)))


def _crossing(name: str, source: Piece, target: Piece) -> tuple[Kind, str]:
    return negotiate(source.graph.types[name], source.provider, target.provider)
