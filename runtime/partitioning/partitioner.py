"""Cuts a graph, and the bodies of its control flow, into partitions."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakValueDictionary

from onnx import helper

from mortise.compiler.errors import Unsupported
from mortise.providers import Executable, Graph, Node, Provider
from mortise.runtime.control_flow import validate
from mortise.runtime.loading.folding import fold_constants
from mortise.runtime.partitioning.branches import foreseeable_ifs, suits_a_region
from mortise.runtime.partitioning.claims import Claim, claim, is_control_flow
from mortise.runtime.partitioning.islands import hand_back_islands
from mortise.runtime.partitioning.waves import group_in_waves

_MOST_LISTED = 10

Refusals = Mapping[tuple[str, ...], Mapping[str, str]]
"""For nodes, known by their outputs, the providers that are not to run them, and why."""


@dataclass(eq=False)
class Piece:
    """A provider's partition, or one node of control flow; with the plans of any bodies."""

    provider: Provider | None
    graph: Graph
    bodies: dict[str, PartitionPlan] = field(default_factory=dict)
    compiled: MutableMapping[object, Executable] = field(default_factory=WeakValueDictionary)
    """By their inputs, the executables in use. They stay when other pieces change."""

    def __reduce__(self) -> tuple[object, ...]:
        return Piece, (self.provider, self.graph, self.bodies)


@dataclass
class PartitionPlan:
    graph: Graph
    pieces: list[Piece]
    """In the order in which they run."""
    claims: dict[Node, Claim]
    folded: list[Node]

    def provider_names(self) -> set[str]:
        inner = (plan.provider_names() for piece in self.pieces for plan in piece.bodies.values())
        return {piece.provider.name for piece in self.pieces if piece.provider}.union(*inner)

    def homeless(self) -> Iterator[tuple[Node, Claim]]:
        for node, found in self.claims.items():
            if found.owner is None and not is_control_flow(node):
                yield node, found
        for piece in self.pieces:
            for body in piece.bodies.values():
                yield from body.homeless()

    def replace(self, old: Piece, new: Sequence[Piece], claims: Mapping[Node, Claim]) -> None:
        """Other threads may be reading the plan, so its list is not changed but replaced."""
        self.claims = {**self.claims, **claims}
        self.pieces = [x for piece in self.pieces for x in (new if piece is old else [piece])]


class _Rules(NamedTuple):
    providers: Sequence[Provider]
    join_islands: bool
    refusals: Refusals


def partition(graph: Graph, providers: Sequence[Provider], *, may_fall_back: bool) -> PartitionPlan:
    plan = _folded_plan(graph, _Rules(providers, may_fall_back, {}))
    problems = _grouped(plan.homeless())
    if problems:
        note = "" if may_fall_back else ", and session.disable_cpu_ep_fallback allows no others"
        lines = [f"the providers cannot run all of the model{note}:", *problems[:_MOST_LISTED]]
        if len(problems) > _MOST_LISTED:
            lines.append(f"and {len(problems) - _MOST_LISTED} more kinds of node")
        raise Unsupported("\n  ".join(lines))
    return plan


def plan_again(graph: Graph, providers: Sequence[Provider], refusals: Refusals) -> PartitionPlan:
    """For a part of a planned graph. Only the refused nodes move, and no island follows them."""
    return _plan(graph, _Rules(providers, False, refusals))


def _grouped(homeless: Iterator[tuple[Node, Claim]]) -> list[str]:
    groups: dict[str, list[Node]] = {}
    for node, found in homeless:
        why = "; ".join(f"{name}: {reason}" for name, reason in found.reasons.items())
        groups.setdefault(why, []).append(node)
    return [
        f"{nodes[0]}{f' and {len(nodes) - 1} more' if nodes[1:] else ''}: {why}"
        for why, nodes in groups.items()
    ]


def _folded_plan(graph: Graph, rules: _Rules) -> PartitionPlan:
    folded: list[Node] = []
    if not rules.providers[0].wants_original_graph:
        graph, folded = fold_constants(graph)
    return replace(_plan(graph, rules), folded=folded)


def _plan(graph: Graph, rules: _Rules) -> PartitionPlan:
    providers, join_islands, refusals = rules
    claims = {n: claim(n, graph, providers, refusals.get(n.outputs, {})) for n in graph.nodes}
    kept = [node for node in graph.nodes if claims[node].owner is None and is_control_flow(node)]
    bodies = {node: _plan_bodies(node, graph, rules) for node in kept}
    graph = _hand_over_control_flow(graph, providers, claims, bodies, refusals)

    def grouped() -> list[list[Node]]:
        return group_in_waves(graph.nodes, [claims[node].owner or node for node in graph.nodes])

    waves = grouped()
    if join_islands and hand_back_islands(graph, waves, claims, providers):
        waves = grouped()
    pieces = []
    for wave, outputs in zip(waves, shared_outputs(waves, graph.outputs), strict=True):
        piece = Piece(claims[wave[0]].owner, graph.part(wave, outputs))
        for node in filter(bodies.__contains__, wave):
            prefix = f"{node.name}/" if piece.provider else ""
            piece.bodies |= {prefix + name: plan for name, plan in bodies[node].items()}
        pieces.append(piece)
    return PartitionPlan(graph, pieces, claims, [])


def _plan_bodies(node: Node, graph: Graph, rules: _Rules) -> dict[str, PartitionPlan]:
    known = {name: graph.constants[name] for name in node.captures if name in graph.constants}
    bodies = node.subgraphs.items()
    return {name: _folded_plan(body.with_constants(known), rules) for name, body in bodies}


def _hand_over_control_flow(
    graph: Graph,
    providers: Sequence[Provider],
    claims: dict[Node, Claim],
    bodies: dict[Node, dict[str, PartitionPlan]],
    refusals: Refusals,
) -> Graph:
    """Give each node with bodies, as they are folded, to a provider that has all of them."""
    dissolved = {}
    foreseeable = foreseeable_ifs(graph) if bodies else []
    for node, plans in list(bodies.items()):
        owners = {piece.provider for plan in plans.values() for piece in plan.pieces}
        owner, *others = owners or providers[:1]
        if others or owner is None:
            continue
        is_foreseeable = node in foreseeable and owner.capabilities.branches
        if not is_foreseeable and not (
            owner.capabilities.control_flow and suits_a_region(node, graph)
        ):
            continue
        if reason := refusals.get(node.outputs, {}).get(owner.name):
            claims[node].reasons[owner.name] = reason
            continue
        folded = {name: plan.graph for name, plan in plans.items()}
        whole = replace(node, subgraphs=folded, is_foreseeable=is_foreseeable)
        validate(graph.part([node], []), folded)
        names = filter(None, node.outputs if is_foreseeable else (*node.outputs, *node.needs))
        copies = [Node(helper.make_node("Identity", [y], [y]), node.opset) for y in names]
        if all(owner.query(copy, graph) is None for copy in copies):
            dissolved[node] = whole
            del claims[node]
            claims[whole], bodies[whole] = Claim(owner), bodies.pop(node)
    return replace(graph, nodes=[dissolved.get(node, node) for node in graph.nodes])


def shared_outputs(waves: Sequence[Sequence[Node]], results: Collection[str]) -> list[list[str]]:
    """For each wave, the values that are needed after it."""
    needed, outputs = set(results), []
    for wave in reversed(waves):
        outputs.append([name for node in wave for name in node.outputs if name in needed])
        needed.update(name for node in wave for name in node.needs)
    order = {name: number for number, name in enumerate(results)}
    return [sorted(names, key=lambda name: order.get(name, len(order))) for names in outputs[::-1]]
