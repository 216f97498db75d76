"""The nodes that the runtime keeps: control flow, sequences and optionals.

They only pass, cut and join tensors. Their bodies are partitioned and compiled like any graph.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mortise.providers import Executable, Graph
from mortise.runtime.control_flow import containers, loops, scans
from mortise.runtime.control_flow.node import ControlFlow

KINDS: Mapping[str, type[ControlFlow]] = {
    "If": loops.If,
    "Loop": loops.Loop,
    "SequenceMap": loops.SequenceMap,
    "Scan": scans.Scan,
    **dict.fromkeys(containers.OPERATIONS, containers.ContainerOperation),
}
"""By operator of the default domain."""


def control_flow(
    graph: Graph,
    bodies: Mapping[str, tuple[Executable, Graph]],
    returned: Collection[str] | None = None,
) -> ControlFlow:
    """For a graph of one node. The result's `inputs` name what it takes.

    `returned` names the values that reach the caller, who may write to them; None means all.
    Any other output may share memory with an input or a constant.
    """
    kind = KINDS[graph.nodes[0].op_type]
    return kind(graph, bodies, graph.outputs if returned is None else returned)


def validate(graph: Graph, bodies: Mapping[str, Graph]) -> None:
    """Raise what `control_flow` would, for a node that a provider is going to run."""
    control_flow(graph, {name: (_NeverRun(), body) for name, body in bodies.items()})


class _NeverRun(Executable):
    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        raise AssertionError("a body that is only validated was run")
