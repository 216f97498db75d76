"""What runs did: the bytes that they copied, and the kernels that they launched."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from mortise.providers.run_state import AmendedRun, Copy, Event
from mortise.runtime.partitioning.placement import Edge


@dataclass(frozen=True)
class Recording:
    copies: list[Copy] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)

    @property
    def bytes_copied(self) -> int:
        return sum(copy.nbytes for copy in self.copies)

    def bytes_copied_on(self, edge: Edge) -> int:
        """As the value left the edge's source, and as it entered its target."""
        ends = (edge.source, edge.target)
        return sum(c.nbytes for c in self.copies if c.value == edge.value and c.partition in ends)


@contextmanager
def record(*, kernels: bool = False) -> Iterator[Recording]:
    """Count the copies of the runs that this thread starts; with `kernels`, time those too."""
    recording = Recording()
    with AmendedRun(copies=recording.copies, events=recording.events if kernels else None):
        yield recording
