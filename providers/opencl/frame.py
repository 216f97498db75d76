"""What one run has to itself: kernel objects, their arguments, and the error flag."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import compress, starmap
from typing import Any

import numpy as np
import pyopencl as cl

from mortise.compiler.dtypes import I32, I64, Array
from mortise.compiler.errors import InvalidArgument, failed_check
from mortise.providers.opencl.driver.events import wait_for
from mortise.providers.opencl.driver.exiting import end_if_exiting
from mortise.providers.opencl.driver.programs import BuiltProgram
from mortise.providers.opencl.driver.staging import Staging
from mortise.providers.opencl.table import COST_UNIT, LaunchTable, Selection, TableEntry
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

_TOO_LARGE = (
    cl.status_code.INVALID_WORK_GROUP_SIZE,
    cl.status_code.INVALID_WORK_ITEM_SIZE,
    cl.status_code.OUT_OF_RESOURCES,
)
"""How a driver refuses a launch that needs too many registers or too much local memory."""

_Slice = tuple[Any, ...]
"""A kernel, its numbers of work-items in all and in a group, and perhaps the first of them."""


class OpenCLFrame:
    """Setting a kernel's arguments is not thread-safe, so concurrent runs each lease a frame."""

    def __init__(self, table: LaunchTable) -> None:
        self.table = table
        self._parameters = Staging(table.context, table.places.size * I64.itemsize)
        self._error_flag = Staging(table.context, _ERROR_BYTES)
        self._flag_needs_reset = True
        self._kernels: dict[TableEntry, cl.Kernel] = {}
        self._images: list[cl.Image] = []
        """Held here, because a kernel does not keep its arguments alive."""
        self._users: dict[int, list[tuple[cl.Kernel, int]]] = defaultdict(list)
        """For each buffer, the kernels that take it, and as which argument."""
        self._kept: dict[int, Any] = {}
        self._lent: dict[int, Any] = {}
        self._values = table.fixed_values.copy()
        self._selection = Selection([])
        self._launches: dict[Selection, tuple[list[cl.Kernel], list[tuple[int]]]] = {}
        self._batches: list[list[_Slice]] | None = None
        self._is_sent = False
        info = table.context.info
        self._budget = info.compute_units * _BATCH_OPERATIONS[info.is_cpu] // COST_UNIT
        self.symbols: Sequence[int] | None = None
        self.arena_needs: list[int] = []
        self.arena_places: list[tuple[int, int]] = []
        """For each slot of the arena, its block and its offset in that."""
        self.arena_serial = 0
        """Of the arena for which the offsets were last set, at these sizes."""
        self.arena_homes: object = None
        """Stands for the arena's blocks that the kernels have as arguments."""

    def resize(self, symbols: Sequence[int]) -> bool:
        """False if these sizes need the general table."""
        selection = self.table.at_sizes(symbols, self._values)
        if selection is None:
            return False
        self._selection, self.symbols = selection, symbols
        self.arena_serial, self._batches, self._is_sent = 0, None, False
        if selection not in self._launches:  # New kernels need all their buffers.
            self.arena_homes = None
        return True

    def keep(self, number: int, handle: Any, offset: int) -> None:
        """Bind one of the table's buffers permanently. Call it before any kernel is made."""
        self._kept[number], self._values[number] = handle, offset

    def bind(self, number: int, handle: Any, offset: int) -> None:
        """Say where a buffer lies from now on."""
        if offset != self._values.item(number):
            self._values[number], self._is_sent = offset, False
        self._lent[number] = handle
        for kernel, position in self._users[number]:
            kernel.set_arg(position, handle)

    def move(self, numbers: Array, offsets: Array) -> None:
        """Give buffers new offsets in the memory to which they were bound."""
        self._values[numbers], self._is_sent = offsets, False

    def forget(self) -> None:
        """Drop the references to bound buffers. The kernels keep them as their arguments."""
        self._lent.clear()

    def _kernel(self, entry: TableEntry, program: BuiltProgram) -> cl.Kernel:
        kernel = program.kernel(entry.kernel_name)
        buffers = [self._kept.get(number) or self._lent[number] for number in entry.arguments]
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
        for position, number in enumerate(entry.arguments, _FIRST_BUFFER):
            self._users[number].append((kernel, position))
        return kernel

    def _selected(self) -> tuple[list[cl.Kernel], list[tuple[int]]]:
        """The kernel and the work-group's size of each launch."""
        if (launches := self._launches.get(self._selection)) is None:
            entries = self._selection.entries
            missing = [entry for entry in entries if entry not in self._kernels]
            programs = self.table.programs_for(missing)
            new = {entry: self._kernel(entry, programs[entry.kernel_name]) for entry in missing}
            self._require_fit(new)
            self._kernels |= new
            launches = [self._kernels[x] for x in entries], [(x.group_size,) for x in entries]
            self._launches[self._selection] = launches
        return launches

    def _require_fit(self, kernels: Mapping[TableEntry, cl.Kernel]) -> None:
        """A kernel that needs many registers may have a lower limit than the device."""
        context, query = self.table.context, cl.kernel_work_group_info
        limits, reason = {}, ""
        for name, entry in {entry.kernel_name: entry for entry in kernels}.items():
            ask = partial(kernels[entry].get_work_group_info, device=context.queue.device)
            most, nbytes = ask(query.WORK_GROUP_SIZE), ask(query.LOCAL_MEM_SIZE)
            if entry.group_size > most or nbytes > context.info.local_bytes:
                limits[name] = min(most, context.info.largest_group)
                reason = (
                    f"a kernel needs groups of {entry.group_size} and {nbytes:,} bytes of local "
                    f"memory, and {context.info.name!r} gives it {most} and "
                    f"{context.info.local_bytes:,}"
                )
        if limits:
            raise self.table.refusal(reason, limits)

    def _work(self) -> list[tuple[TableEntry, int, int]]:
        """The launches that have any work-groups, with their number and the cost of one."""
        self._selected()
        geometry = self._values.take(self._selection.geometry).tolist()
        return [one for one in zip(self._selection.entries, *geometry, strict=True) if one[1]]

    def _batched(self, work: Iterable[tuple[TableEntry, int, int]]) -> list[list[_Slice]]:
        info, budget = self.table.context.info, self._budget
        fewest = info.compute_units * _GROUPS_PER_UNIT[info.is_cpu]
        batches: list[list[_Slice]] = [[]]
        spent = 0
        for entry, groups, cost in work:
            kernel, size = self._kernels[entry], entry.group_size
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
            self._values.take(self.table.places, out=self._parameters.host.view(I64), mode="clip")
            self._parameters.send(queue, self._parameters.block.nbytes, commands)
            self._is_sent = True
        if self._flag_needs_reset:
            self._error_flag.host[:] = 0
            self._error_flag.send(queue, _ERROR_BYTES, commands)
            self._flag_needs_reset = False

    def prepare(self) -> list[list[_Slice]]:
        """Build whatever the launches need. Nothing is enqueued."""
        if self._batches is None:
            kernels, sizes = self._selected()
            groups, costs = self._values.take(self._selection.geometry)
            if groups.astype(float).dot(costs) < self._budget:  # As in most runs, so it is quick.
                items = (groups * self._selection.group_sizes).tolist()
                slices = zip(kernels, zip(items), sizes, strict=True)
                self._batches = [list(compress(slices, items))]
            else:
                self._batches = self._batched(self._work())
        return self._batches

    def _launch(self, queue: cl.CommandQueue, batch: list[_Slice], events: list[cl.Event]) -> None:
        earlier = len(events)
        try:
            events.extend(starmap(partial(cl.enqueue_nd_range_kernel, queue), batch))
        except cl.Error as error:
            if getattr(error, "code", None) not in _TOO_LARGE:
                raise
            kernel, _, (size,), *_ = batch[len(events) - earlier]
            reason = f"OpenCL could not launch a kernel in groups of {size}: {error}"
            raise self.table.refusal(reason, {kernel.function_name: size // 2}) from error

    def enqueue(self, commands: list[cl.Event]) -> None:
        """Enqueue all launches, and leave in `commands` the events that are yet to be checked.

        Only a run of over a tenth of a second waits on the way.
        """
        queue, batches = self.table.context.queue, self.prepare()
        self._send(queue, commands)
        for batch in batches[:-1]:
            earlier = len(commands)
            self._launch(queue, batch, commands)
            queue.flush()
            wait_for(commands[:earlier])
            del commands[:earlier]
            raise_if_cancelled()
            end_if_exiting()
        self._launch(queue, batches[-1], commands)
        self._fetch_error_flag(queue, commands)

    def run_timed(self) -> list[tuple[int, int, int]]:
        """Run to the end, and give each launch's number, start and end by the device's clock."""
        self.table.context.queue.finish()
        queue, events = self.table.context.profiling_queue, []
        transfers: list[cl.Event] = []
        try:
            self._send(queue, transfers)
            for work in self._work():
                own: list[cl.Event] = []
                for batch in self._batched([work]):
                    self._launch(queue, batch, own)
                    wait_for(own)
                    raise_if_cancelled()
                events.append((work[0].number, own))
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
