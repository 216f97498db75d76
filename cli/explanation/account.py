"""Joins a session's placement with what one run of it did. `--json` prints these classes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from mortise import Edge, InferenceSession, PlacedNode, Placement, record
from mortise.cli.shared.inputs import Feeds
from mortise.cli.shared.kernels import KernelTiming, time_kernels
from mortise.providers.run_state import Copy

_TIMED_RUNS = 3


@dataclass
class Part:
    """A partition. The bodies of control flow follow it, and all are numbered together."""

    number: int
    provider: str
    nodes: Sequence[PlacedNode]
    parent: int | None
    body: str | None
    """Which of the parent's bodies it is in."""
    seconds: float | None = None
    kernels: list[KernelTiming] = field(default_factory=list)


@dataclass(frozen=True)
class Reason:
    left_out_by: str
    reason: str
    run_by: str
    nodes: list[PlacedNode]


@dataclass
class Account:
    model: str
    providers: list[str]
    node_counts: dict[str, int]
    folded: list[PlacedNode] = field(default_factory=list)
    partitions: list[Part] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    reasons: list[Reason] = field(default_factory=list)
    """The commonest first."""
    input_shapes: dict[str, list[int]] | None = None
    """None if the model was not run."""
    copies: list[Copy] = field(default_factory=list)


def account_of(model: str, session: InferenceSession, feeds: Feeds | None) -> Account:
    """With feeds, on which the session should have run once, it also has times and copies."""
    placement = session.get_placement()
    account = Account(model, session.get_providers(), placement.node_counts())
    numbers = _flatten(placement, account, None, None)
    account.reasons.extend(sorted(_reasons(account.partitions), key=lambda x: -len(x.nodes)))
    if feeds is not None:
        account.input_shapes = {name: list(array.shape) for name, array in feeds.items()}
        with record() as recording:
            session.run(None, feeds)
        _assign_kernels(time_kernels(session, feeds, _TIMED_RUNS), account.partitions)
        account.copies.extend(
            copy if copy.partition is None else replace(copy, partition=numbers[copy.partition])
            for copy in recording.copies
        )
    return account


def _flatten(
    placement: Placement, into: Account, parent: int | None, body: str | None
) -> list[int]:
    """Add the placement to the account, and return the numbers given to its partitions."""
    numbers = []
    into.folded.extend(placement.folded)
    for partition in placement.partitions:
        numbers.append(number := len(into.partitions))
        into.partitions.append(Part(number, partition.provider, partition.nodes, parent, body))
        for name, inner in partition.bodies.items():
            _flatten(inner, into, number, name)
    into.edges.extend(
        replace(edge, source=numbers[edge.source], target=numbers[edge.target])
        for edge in placement.edges
    )
    return numbers


def _reasons(parts: Sequence[Part]) -> Iterator[Reason]:
    groups: dict[tuple[str, str, str], list[PlacedNode]] = defaultdict(list)
    for part in parts:
        for node in part.nodes:
            for provider, reason in node.reasons.items():
                groups[provider, reason, part.provider].append(node)
    return (Reason(*key, nodes) for key, nodes in groups.items())


def _assign_kernels(kernels: Sequence[KernelTiming], parts: Sequence[Part]) -> None:
    """Find each kernel's partition by its nodes' names or, if those do not tell, by run order."""
    homes: dict[tuple[str, str], list[int]] = defaultdict(list)
    for part in parts:
        for node in part.nodes:
            homes[part.provider, f"{node.op_type} {node.name!r}"].append(part.number)
    current = 0
    for kernel in kernels:
        found = [n for node in kernel.nodes for n in homes.get((kernel.provider, node), ())]
        current = min(found, key=lambda number: (number < current, number), default=current)
        parts[current].kernels.append(kernel)
    for part in parts:
        if part.kernels:
            part.seconds = sum(kernel.seconds for kernel in part.kernels)
