"""Staging buffers for transfers: each is a device buffer with pinned host memory beside it."""

from collections import defaultdict

import pyopencl as cl

from mortise.providers.opencl.driver.context import OpenCLContext

_SMALLEST = 1 << 12


class Staging:
    """On a device that shares memory the two are one, and sending or fetching does nothing.

    A transfer adds its event to `commands`, for which the caller has to `wait_for`.
    """

    def __init__(self, context: OpenCLContext, nbytes: int) -> None:
        self.block = context.allocate(nbytes)
        self.host = context.pinned(nbytes) if self.block.host is None else self.block.host

    def send(self, queue: cl.CommandQueue, nbytes: int, commands: list[cl.Event]) -> None:
        if self.block.host is None and nbytes:
            memory = self.host[:nbytes]
            commands.append(cl.enqueue_copy(queue, self.block.handle, memory, is_blocking=False))

    def fetch(self, queue: cl.CommandQueue, nbytes: int, commands: list[cl.Event]) -> None:
        if self.block.host is None and nbytes:
            memory = self.host[:nbytes]
            commands.append(cl.enqueue_copy(queue, memory, self.block.handle, is_blocking=False))


class StagingPool:
    """Pinning memory takes far longer than copying it, so one session's runs reuse theirs."""

    def __init__(self, context: OpenCLContext) -> None:
        self._context = context
        self._idle: dict[int, list[Staging]] = defaultdict(list)

    def lease(self, nbytes: int) -> Staging:
        self._context.require_room(nbytes)
        rounded = max(1 << (nbytes - 1).bit_length(), _SMALLEST)
        room = min(rounded, self._context.info.largest_buffer)
        try:
            return self._idle[room].pop()
        except IndexError:
            return Staging(self._context, room)

    def release(self, staging: Staging) -> None:
        self._idle[staging.block.nbytes].append(staging)
