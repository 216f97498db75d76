"""What one run has to itself: kernel objects, their arguments, and the word for complaints."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from mortise.compiler.dtypes import I32, I64
from mortise.providers.opencl.driver.events import wait_for
from mortise.providers.opencl.driver.exiting import end_if_exiting
from mortise.providers.opencl.driver.staging import Staging
from mortise.providers.opencl.table import COST_UNIT, Entry, Sized, Table, Work
from mortise.providers.run_state import raise_if_cancelled

_FIRST_BUFFER = 3
"""The arguments before it are the parameters, the launch's first among them, and the complaint."""

_BATCH_OPERATIONS = {True: 100_000_000, False: 2_000_000_000}
"""For each compute unit of a CPU or a GPU, a few hundredths of a second. Nothing that is enqueued
can be taken back, so no more than two such batches ever are."""
_GROUPS_PER_UNIT = {True: 1, False: 16}
"""A slice of a long launch still fills the device."""

_Slice = tuple[cl.Kernel, tuple[int], tuple[int], tuple[int] | None]


class Frame:
    """Setting a kernel's arguments is not thread-safe, so concurrent runs each lease a frame."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._parameters = Staging(table.context, table.places.size * I64.itemsize)
        self._complaint = Staging(table.context, I32.itemsize)
        self._has_complained = True
        self._kernels: dict[Entry, cl.Kernel] = {}
        self._handles: list[Any] = [None] * len(table.buffers)
        self._offsets = [0] * len(table.buffers)
        self._sized: Sized | None = None
        self._batches: list[list[_Slice]] | None = None
        self._is_sent = False

    def resize(self, sized: Sized) -> None:
        self._sized, self._batches, self._is_sent = sized, None, False

    def bind(self, number: int, handle: Any, offset: int) -> None:
        """Say where one of the table's buffers lies."""
        if offset != self._offsets[number]:
            self._offsets[number], self._is_sent = offset, False
        self._handles[number] = handle
        for entry, position in self.table.users[number]:
            if (kernel := self._kernels.get(entry)) is not None:
                kernel.set_arg(_FIRST_BUFFER + position, handle)

    def forget(self, numbers: Sequence[int]) -> None:
        """Let go of buffers, which have to be bound again before the next run."""
        for number in numbers:
            self._handles[number] = None

    def _kernel(self, entry: Entry) -> cl.Kernel:
        if entry not in self._kernels:
            kernel = self.table.program.kernel(entry.name)
            arguments = [
                *(self._parameters.block.handle, np.int32(entry.first_parameter)),
                self._complaint.block.handle,
                *(self._handles[number] for number in entry.arguments),
            ]
            for position, argument in enumerate(arguments):
                kernel.set_arg(position, argument)
            self._kernels[entry] = kernel
        return self._kernels[entry]

    def _cut(self, work: Sequence[Work]) -> list[list[_Slice]]:
        info = self.table.context.info
        budget = info.compute_units * _BATCH_OPERATIONS[info.is_cpu] // COST_UNIT
        fewest = info.compute_units * _GROUPS_PER_UNIT[info.is_cpu]
        batches: list[list[_Slice]] = [[]]
        spent = 0
        for entry, groups, cost in work:
            kernel, size = self._kernel(entry), entry.launch.kernel.group_size
            step = max(budget // cost, fewest)
            for first in range(0, groups, step):
                if spent >= budget:
                    batches.append([])
                    spent = 0
                count = min(step, groups - first)
                offset = (first * size,) if first else None
                batches[-1].append((kernel, (count * size,), (size,), offset))
                spent += count * cost
        return batches

    def _send(self, queue: cl.CommandQueue, commands: list[cl.Event]) -> Sized:
        sized = self._sized
        assert sized is not None
        if not self._is_sent:
            values = sized.values.copy()
            values[len(values) - len(self._offsets) :] = self._offsets
            values.take(self.table.places, out=self._parameters.host.view(I64))
            self._parameters.send(queue, self._parameters.block.nbytes, commands)
            self._is_sent = True
        if self._has_complained:
            self._complaint.host[:] = 0
            self._complaint.send(queue, I32.itemsize, commands)
            self._has_complained = False
        return sized

    def prepare(self) -> list[list[_Slice]]:
        """Build whatever the launches need. Nothing is enqueued."""
        if self._batches is None:
            assert self._sized is not None
            self._batches = self._cut(self._sized.work)
        return self._batches

    def enqueue(self, commands: list[cl.Event]) -> None:
        """Enqueue all launches, and leave in `commands` the events that are yet to be checked.

        Only a run of over a tenth of a second waits on the way.
        """
        queue, batches = self.table.context.queue, self.prepare()
        self._send(queue, commands)
        launch = cl.enqueue_nd_range_kernel
        for batch in batches[:-1]:
            earlier = len(commands)
            commands += [launch(queue, *arguments) for arguments in batch]
            queue.flush()
            wait_for(commands[:earlier])
            del commands[:earlier]
            raise_if_cancelled()
            end_if_exiting()
        commands += [launch(queue, *arguments) for arguments in batches[-1]]
        self._fetch_complaint(queue, commands)

    def run_timed(self) -> list[tuple[Entry, int, int]]:
        """Run to the end, and give each launch's start and end by the device's clock."""
        self.table.context.queue.finish()
        queue, events = self.table.context.profiling_queue, []
        transfers: list[cl.Event] = []
        try:
            for work in self._send(queue, transfers).work:
                own = []
                for batch in self._cut([work]):
                    own += [cl.enqueue_nd_range_kernel(queue, *arguments) for arguments in batch]
                    wait_for(own)
                    raise_if_cancelled()
                events.append((work.entry, own))
            self._fetch_complaint(queue, transfers)
            wait_for(transfers)
        finally:
            queue.finish()
        return [(entry, own[0].profile.start, own[-1].profile.end) for entry, own in events]

    def _fetch_complaint(self, queue: cl.CommandQueue, commands: list[cl.Event]) -> None:
        if len(self.table.check_messages) > 1:
            self._complaint.fetch(queue, I32.itemsize, commands)

    def complaint(self) -> str:
        """Once the queue has finished: the message of the first check that failed, if any did."""
        text: str = self.table.check_messages[self._complaint.host.view(I32)[0]]
        self._has_complained = bool(text)
        return text
