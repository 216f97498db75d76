"""Staging buffers for transfers: each is a device buffer with pinned host memory beside it."""

from collections import defaultdict

import pyopencl as cl

from mortise.providers.opencl.driver.context import OpenCLContext

_SMALLEST = 1 << 12
_PIECE = 1 << 21
"""The host copies one piece while the bus carries another. Each costs a command of some 10 us."""


class Staging:
    """On a device that shares memory the two are one, and a transfer moves no data.

    A transfer adds its event to `commands`, for which the caller has to `wait_for`.
    """

    def __init__(self, context: OpenCLContext, nbytes: int) -> None:
        self.block = context.allocate(nbytes)
        self.host = context.pinned(nbytes) if self.block.host is None else self.block.host
        self._is_coherent = context.is_coherent and self.block.host is not None

    def send(
        self, queue: cl.CommandQueue, end: int, commands: list[cl.Event], start: int = 0
    ) -> None:
        if not self._is_coherent and end:
            goal, memory = self.block.handle, self.host[start:end]
            commands.append(
                cl.enqueue_copy(queue, goal, memory, dst_offset=start, is_blocking=False)
            )

    def fetch(
        self, queue: cl.CommandQueue, end: int, commands: list[cl.Event], start: int = 0
    ) -> None:
        if not self._is_coherent and end:
            source, memory = self.block.handle, self.host[start:end]
            commands.append(
                cl.enqueue_copy(queue, memory, source, src_offset=start, is_blocking=False)
            )

    def pieces(self, nbytes: int) -> list[tuple[int, int]]:
        """The starts and ends of the parts in which so many bytes travel."""
        if nbytes <= _PIECE or self.block.host is not None:
            return [(0, nbytes)]
        return [(start, min(start + _PIECE, nbytes)) for start in range(0, nbytes, _PIECE)]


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
