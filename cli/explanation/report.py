"""Joins a session's placement with what one run of it did. `--json` prints these classes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from mortise import Edge, InferenceSession, PlacedNode, Placement, record
from mortise.cli.shared.inputs import Feeds
from mortise.cli.shared.kernels import KernelTiming, seconds_outside, time_kernels
from mortise.providers.run_state import Copy

_TIMED_RUNS = 3


@dataclass
class PartitionReport:
    """A partition. Partitions in its subgraphs follow it, and all are numbered together."""

    number: int
    provider: str
    nodes: Sequence[PlacedNode]
    parent: int | None
    body: str | None
    """The name of the parent's subgraph that holds this partition."""
    seconds: float | None = None
    kernels: list[KernelTiming] = field(default_factory=list)


@dataclass(frozen=True)
class DeclinedNodes:
    left_out_by: str
    reason: str
    run_by: str
    nodes: list[PlacedNode]


@dataclass
class PlacementReport:
    model: str
    providers: list[str]
    node_counts: dict[str, int]
    folded: list[PlacedNode] = field(default_factory=list)
    partitions: list[PartitionReport] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    reasons: list[DeclinedNodes] = field(default_factory=list)
    """The reason with the most nodes comes first."""
    input_shapes: dict[str, list[int]] | None = None
    """None if the model was not run."""
    copies: list[Copy] = field(default_factory=list)
    seconds_outside_kernels: float | None = None


def build_report(model: str, session: InferenceSession, feeds: Feeds | None) -> PlacementReport:
    """With feeds, the report also has times and copies. The session should have run on them."""
    placement = session.get_placement()
    report = PlacementReport(model, session.get_providers(), placement.node_counts())
    numbers = _flatten(placement, report, None, None)
    report.reasons.extend(sorted(_reasons(report.partitions), key=lambda x: -len(x.nodes)))
    if feeds is not None:
        report.input_shapes = {name: list(array.shape) for name, array in feeds.items()}
        with record() as recording:
            session.run(None, feeds)
        kernels = time_kernels(session, feeds, _TIMED_RUNS)
        _assign_kernels(kernels, report.partitions)
        report.seconds_outside_kernels = seconds_outside(kernels, session, feeds, _TIMED_RUNS)
        report.copies.extend(
            copy if copy.partition is None else replace(copy, partition=numbers[copy.partition])
            for copy in recording.copies
        )
    return report


def _flatten(
    placement: Placement, report: PlacementReport, parent: int | None, body: str | None
) -> list[int]:
    """Add the placement to the report, and return the numbers given to its partitions."""
    numbers = []
    report.folded.extend(placement.folded)
    for partition in placement.partitions:
        numbers.append(number := len(report.partitions))
        entry = PartitionReport(number, partition.provider, partition.nodes, parent, body)
        report.partitions.append(entry)
        for name, inner in partition.bodies.items():
            _flatten(inner, report, number, name)
    report.edges.extend(
        replace(edge, source=numbers[edge.source], target=numbers[edge.target])
        for edge in placement.edges
    )
    return numbers


def _reasons(partitions: Sequence[PartitionReport]) -> Iterator[DeclinedNodes]:
    groups: dict[tuple[str, str, str], list[PlacedNode]] = defaultdict(list)
    for partition in partitions:
        for node in partition.nodes:
            for provider, reason in node.reasons.items():
                groups[provider, reason, partition.provider].append(node)
    return (DeclinedNodes(*key, nodes) for key, nodes in groups.items())


def _assign_kernels(kernels: Sequence[KernelTiming], partitions: Sequence[PartitionReport]) -> None:
    """A kernel belongs with its last node. One that has none belongs with the kernel before."""
    homes = {f"{x.op_type} {x.name!r}": part for part in partitions for x in part.nodes}
    home = next(iter(partitions), None)
    for kernel in kernels:
        home = next((homes[node] for node in reversed(kernel.nodes) if node in homes), home)
        if home is not None:
            home.kernels.append(kernel)
    for partition in partitions:
        if partition.kernels:
            partition.seconds = sum(kernel.seconds for kernel in partition.kernels)
