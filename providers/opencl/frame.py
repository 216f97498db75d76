"""What one run has to itself: kernel objects, their arguments, and the error flag."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from mortise.compiler.dtypes import I32, I64, Array
from mortise.compiler.errors import InvalidArgument, failed_check
from mortise.providers.opencl.driver.events import wait_for
from mortise.providers.opencl.driver.exiting import end_if_exiting
from mortise.providers.opencl.driver.staging import Staging
from mortise.providers.opencl.table import COST_UNIT, LaunchTable, NDRange, TableEntry
from mortise.providers.run_state import raise_if_cancelled

_FIRST_BUFFER = 3
"""The arguments before it are the parameters, the launch's offset in them, and the error flag."""

_ERROR_BYTES = 24
"""The earliest check that failed, and then the first in time with its value and its bound."""

_BATCH_OPERATIONS = {True: 100_000_000, False: 2_000_000_000}
"""For each compute unit, keyed by whether the device is a CPU: a few hundredths of a second.
Enqueued work cannot be cancelled, so at most two such batches are in the queue at a time."""
_GROUPS_PER_UNIT = {True: 1, False: 16}
"""A slice of a long launch still fills the device."""

_Slice = tuple[cl.Kernel, tuple[int], tuple[int], tuple[int] | None]


class OpenCLFrame:
    """Setting a kernel's arguments is not thread-safe, so concurrent runs each lease a frame."""

    def __init__(self, table: LaunchTable) -> None:
        self.table = table
        self._parameters = Staging(table.context, table.places.size * I64.itemsize)
        self._error_flag = Staging(table.context, _ERROR_BYTES)
        self._flag_needs_reset = True
        self._kernels: dict[TableEntry, cl.Kernel] = {}
        self._images: list[cl.Image] = []
        """A kernel does not keep its arguments alive."""
        self._handles: list[Any] = [None] * table.buffer_count
        self._offsets = [0] * table.buffer_count
        self._work: list[NDRange] = []
        self._values: Array = np.zeros(0, I64)
        self._batches: list[list[_Slice]] | None = None
        self._is_sent = False
        self.symbols: Sequence[int] | None = None
        self.arena_needs: list[int] = []
        self.arena_places: list[tuple[int, int]] = []
        """For each slot of the arena, its block and its offset in that."""
        self.arena_serial = 0
        """Of the arena that the buffers were last bound to, at these sizes."""

    def resize(self, symbols: Sequence[int]) -> bool:
        """False if these sizes need the general table."""
        sized = self.table.at_sizes(symbols)
        if sized is not None:
            self._work, self._values = sized
            self.symbols, self.arena_serial, self._batches, self._is_sent = symbols, 0, None, False
        return sized is not None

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

    def _kernel(self, entry: TableEntry) -> cl.Kernel:
        if entry not in self._kernels:
            kernel = self.table.program.kernel(entry.kernel_name)
            buffers = [self._handles[number] for number in entry.arguments]
            for position, dtype in entry.images.items():
                buffers[position] = self.table.context.image_over(buffers[position], dtype)
                self._images.append(buffers[position])
            arguments = [
                self._parameters.block.handle,
                np.int32(entry.first_parameter),
                self._error_flag.block.handle,
                *buffers,
            ]
            for position, argument in enumerate(arguments):
                kernel.set_arg(position, argument)
            self._kernels[entry] = kernel
        return self._kernels[entry]

    def _batched(self, work: Sequence[NDRange]) -> list[list[_Slice]]:
        info = self.table.context.info
        budget = info.compute_units * _BATCH_OPERATIONS[info.is_cpu] // COST_UNIT
        fewest = info.compute_units * _GROUPS_PER_UNIT[info.is_cpu]
        batches: list[list[_Slice]] = [[]]
        spent = 0
        for entry, groups, cost in work:
            kernel, size = self._kernel(entry), entry.group_size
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

    def _send(self, queue: cl.CommandQueue, commands: list[cl.Event]) -> None:
        if not self._is_sent:
            self._values[: len(self._offsets)] = self._offsets
            self._values.take(self.table.places, out=self._parameters.host.view(I64))
            self._parameters.send(queue, self._parameters.block.nbytes, commands)
            self._is_sent = True
        if self._flag_needs_reset:
            self._error_flag.host[:] = 0
            self._error_flag.send(queue, _ERROR_BYTES, commands)
            self._flag_needs_reset = False

    def prepare(self) -> list[list[_Slice]]:
        """Build whatever the launches need. Nothing is enqueued."""
        if self._batches is None:
            self._batches = self._batched(self._work)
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
        self._fetch_error_flag(queue, commands)

    def run_timed(self) -> list[tuple[int, int, int]]:
        """Run to the end, and give each launch's number, start and end by the device's clock."""
        self.table.context.queue.finish()
        queue, events = self.table.context.profiling_queue, []
        transfers: list[cl.Event] = []
        try:
            self._send(queue, transfers)
            for work in self._work:
                own = []
                for batch in self._batched([work]):
                    own += [cl.enqueue_nd_range_kernel(queue, *arguments) for arguments in batch]
                    wait_for(own)
                    raise_if_cancelled()
                events.append((work.entry.number, own))
            self._fetch_error_flag(queue, transfers)
            wait_for(transfers)
        finally:
            queue.finish()
        return [(number, own[0].profile.start, own[-1].profile.end) for number, own in events]

    def _fetch_error_flag(self, queue: cl.CommandQueue, commands: list[cl.Event]) -> None:
        if len(self.table.check_messages) > 1:
            self._error_flag.fetch(queue, _ERROR_BYTES, commands)

    def failure(self) -> InvalidArgument | None:
        """Once the queue has finished: the error of the first check that failed, if any did."""
        earliest, first = self._error_flag.host.view(I32)[:2].tolist()
        self._flag_needs_reset = bool(earliest)
        if not earliest:
            return None
        _, value, bound = self._error_flag.host.view(I64).tolist()
        found = (value, bound) if first == earliest else None
        return failed_check(self.table.check_messages[-earliest], found)
