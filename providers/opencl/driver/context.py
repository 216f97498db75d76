"""A device with its queue and its memory, shared by sessions and freed with the last of them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import pyopencl as cl

from mortise.compiler.dtypes import F16, U8, Array, DType
from mortise.compiler.errors import DeviceFault, InvalidArgument
from mortise.providers.opencl.driver import devices
from mortise.providers.opencl.driver.devices import DeviceInfo, driver_call, optional_query
from mortise.providers.opencl.driver.events import wait_for
from mortise.providers.tensors.context import HOST_KIND, Allocator, Block, Context, NotShareable
from mortise.providers.tensors.host import BorrowedMemory, address_of, aligned_bytes

_FLAGS = cl.mem_flags
_WORTH_PINNING = 1 << 20
"""For memory that is used once. Pinning has a fixed cost, far above that of a small transfer."""
_PROBE_BYTES = 37
"""An awkward size, since some drivers share only whole cache lines and copy all else."""


class OpenCLContext(Context):
    def __init__(self, queue: cl.CommandQueue, name: str, *, may_share: bool = True) -> None:
        """With `may_share` off, it copies as a discrete GPU has to, whatever the device."""
        if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise InvalidArgument("the OpenCL queue has to run its commands in order")
        self.queue, self.name = queue, name
        self.cl_context = queue.context
        self.info = DeviceInfo.of(queue.device)
        self.shares_memory = may_share and self._probe_sharing()
        self.is_coherent = self.shares_memory and _has_coherent_caches(queue.device, self.info)
        """Otherwise the driver has to be told when host and device take turns with memory."""
        self.kinds = (f"opencl:{self.cl_context.int_ptr:#x}", *[HOST_KIND] * self.shares_memory)
        self.programs: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self.programs_built = 0

    def _probe_sharing(self) -> bool:
        """Whether host and device see each other's writes, which no query of OpenCL 1.2 tells."""
        alignment = self.info.alignment
        if not optional_query(self.queue.device, "host_unified_memory"):
            return False
        nbytes = alignment + _PROBE_BYTES
        source, goal = (aligned_bytes(nbytes, 2 * alignment)[alignment:] for _ in range(2))
        buffers = [self._wrap(memory, writable=True) for memory in (goal, source)]
        for value in (1, 2):  # A driver that copies does so at a buffer's first use.
            source[:] = value
            wait_for([cl.enqueue_copy(self.queue, *buffers)])
        return bool((goal == 2).all())

    @cached_property
    def profiling_queue(self) -> cl.CommandQueue:
        timed = cl.command_queue_properties.PROFILING_ENABLE
        return cl.CommandQueue(self.cl_context, self.queue.device, timed)

    def _wrap(self, memory: Array, *, writable: bool) -> cl.Buffer:
        access = _FLAGS.READ_WRITE if writable else _FLAGS.READ_ONLY
        return cl.Buffer(self.cl_context, access | _FLAGS.USE_HOST_PTR, hostbuf=memory)

    def require_room(self, nbytes: int) -> None:
        if nbytes > self.info.largest_buffer:
            raise DeviceFault(
                f"{nbytes:,} bytes are needed in one piece, but the buffers of "
                f"{self.info.name!r} hold at most {self.info.largest_buffer:,}"
            )

    def allocate(self, nbytes: int, allocator: Allocator | None = None) -> Block:
        self.require_room(nbytes)
        room = max(nbytes, 1)  # OpenCL has no empty buffers.
        if allocator is not None:
            return self._allocate_from(allocator, nbytes, room)
        with driver_call(f"allocate {nbytes:,} bytes"):
            if not self.shares_memory:
                buffer = cl.Buffer(self.cl_context, _FLAGS.READ_WRITE, room)
                return Block(self, nbytes, None, buffer)
            memory = aligned_bytes(room)
            return Block(self, nbytes, memory[:nbytes], self._wrap(memory, writable=True))

    def _allocate_from(self, allocator: Allocator, nbytes: int, room: int) -> Block:
        buffer = allocator.allocate(room, self.info.alignment)
        block = Block(self, nbytes, None, buffer)
        weakref.finalize(block, allocator.free, buffer)
        is_buffer = isinstance(buffer, cl.MemoryObjectHolder)
        if not is_buffer or buffer.context != self.cl_context or buffer.size < room:
            raise InvalidArgument(
                f"the allocator was asked for a pyopencl.Buffer of {room:,} bytes in the "
                f"provider's context, and gave {buffer!r}"
            )
        return block

    def refusal_to_share(self, memory: Array) -> str | None:
        """Why kernels cannot use the host's memory where it lies."""
        if not self.shares_memory:
            return f"{self.info.name!r} does not share memory with the host"
        if address_of(memory) % self.info.alignment and memory.nbytes:
            return f"its address lacks the device's alignment of {self.info.alignment} bytes"
        return None

    def share(self, block: Block, offset: int, nbytes: int) -> Block:
        host = None if block.host is None else block.host[offset : offset + nbytes]
        if isinstance(block.context, OpenCLContext):
            if block.context.cl_context != self.cl_context:
                raise NotShareable("it belongs to another OpenCL context")
            if block.context is not self:
                block.context.finish()
            handle, start = block.handle, block.start + offset
        elif block.host is None or host is None:
            raise NotShareable(f"it belongs to {block.context.name}")
        elif not nbytes:
            handle, start = self.allocate(0).handle, 0
        else:
            # A part of an aligned block is reached from that block's start.
            start = offset if self.refusal_to_share(host) else 0
            whole = block.host[offset - start : offset + nbytes]
            if reason := self.refusal_to_share(whole):
                raise NotShareable(reason)
            self.require_room(len(whole))
            with driver_call("use the host's memory"):
                handle = self._wrap(whole, writable=block.writable)
        return Block(self, nbytes, host, handle, start, block, block.writable, block.usage)

    def send(self, block: Block) -> list[cl.Event]:
        """Show the device what the host has written to memory that they share.

        The specification lets a driver cache such memory. A write from the buffer's own address
        is its way to announce new contents, and unlike a mapping, it may follow the host's stores.
        """
        if self.is_coherent or block.host is None or not block.nbytes:
            return []
        goal, start = block.handle, block.start
        return [cl.enqueue_copy(self.queue, goal, block.host, dst_offset=start, is_blocking=False)]

    def fetch(self, block: Block) -> list[cl.Event]:
        """Show the host what kernels have written to memory that they share."""
        if self.is_coherent or block.host is None or not block.nbytes:
            return []
        own, start = block.handle, block.start
        return [cl.enqueue_copy(self.queue, block.host, own, src_offset=start, is_blocking=False)]

    def without_overlaps(self, blocks: Sequence[Block]) -> list[Block]:
        """The same memory, with one buffer in the place of several whose host memory overlaps.

        The result of commands on such buffers is undefined, even if they only read.
        """
        spans = []
        for number, block in enumerate(blocks):
            if block.host is not None and block.nbytes:
                first = block.extent[1] - block.start
                spans.append((first, first + block.handle.size, number))
        groups: list[tuple[int, int, list[int]]] = []
        for first, end, number in sorted(spans):
            if groups and first < groups[-1][1]:
                first, reach, numbers = groups.pop()
                groups.append((first, max(end, reach), [*numbers, number]))
            else:
                groups.append((first, end, [number]))
        merged = list(blocks)
        for first, end, numbers in groups:
            if len(numbers) == 1 or len({blocks[n].handle for n in numbers}) == 1:
                continue
            parts = [blocks[number] for number in numbers]
            memory = np.asarray(BorrowedMemory(first, end - first, parts))
            handle = self._wrap(memory, writable=any(part.writable for part in parts))
            for number, part in zip(numbers, parts, strict=True):
                merged[number] = replace(part, handle=handle, start=part.extent[1] - first)
        return merged

    def image_over(self, buffer: cl.Buffer, dtype: DType) -> cl.Image:
        """The same memory in pixels of four floats or halves, which pass the texture cache."""
        kind = cl.channel_type.HALF_FLOAT if dtype == F16 else cl.channel_type.FLOAT
        pixels = min(buffer.size // (4 * dtype.itemsize), self.info.largest_image)
        layout = cl.ImageFormat(cl.channel_order.RGBA, kind)
        return cl.create_image(self.cl_context, _FLAGS.READ_ONLY, layout, (pixels,), buffer=buffer)

    def pinned(self, nbytes: int) -> Array:
        """Host memory that the device can copy to and from at full speed."""
        self.require_room(nbytes)
        room = max(nbytes, 1)
        both_ways: Any = cl.map_flags.READ | cl.map_flags.WRITE
        with driver_call(f"pin {nbytes:,} bytes"):
            buffer = cl.Buffer(self.cl_context, _FLAGS.READ_WRITE | _FLAGS.ALLOC_HOST_PTR, room)
            memory, mapped = cl.enqueue_map_buffer(self.queue, buffer, both_ways, 0, (room,), U8)
            wait_for([mapped])
        return np.asarray(memory)[:nbytes]

    def read(self, block: Block) -> tuple[Array, Callable[[], object]]:
        if block.host is not None:
            return block.host, self.finish
        is_large = block.nbytes >= _WORTH_PINNING
        memory = self.pinned(block.nbytes) if is_large else aligned_bytes(block.nbytes)
        if not block.nbytes:
            return memory, self.finish
        with driver_call("read from the device"):
            event = cl.enqueue_copy(
                self.queue, memory, block.handle, src_offset=block.start, is_blocking=False
            )

        def wait() -> None:
            with driver_call("read from the device"):
                wait_for([event])

        return memory, wait

    def write(self, block: Block, data: Array) -> None:
        if block.host is not None:
            self.finish()
            block.host[:] = data
            with driver_call("write to the device"):
                wait_for(self.send(block))
        elif block.nbytes:
            with driver_call("write to the device"):
                wait_for([cl.enqueue_copy(self.queue, block.handle, data, dst_offset=block.start)])

    def finish(self) -> None:
        with driver_call("finish its work"):
            self.queue.finish()


def _has_coherent_caches(device: cl.Device, info: DeviceInfo) -> bool:
    """OpenCL has no query for this, but fine-grained shared virtual memory implies it."""
    fine_grained = cl.device_svm_capabilities.FINE_GRAIN_BUFFER
    return info.is_cpu or bool(optional_query(device, "svm_capabilities") & fine_grained)


_open: weakref.WeakValueDictionary[str | int, OpenCLContext] = weakref.WeakValueDictionary()
_opening = threading.Lock()


@cache
def _cpu_context(device: cl.Device) -> cl.Context:
    """Unlike a GPU's, it holds no memory of the device's, and in a new one PoCL takes half a
    second to load its library again. Buffers, programs and the queue still go with their users."""
    return cl.Context([device])


def open_device(name: str | None) -> OpenCLContext:
    """The context of `gpu:N` or `cpu:N`; by default, of the first device."""
    name = devices.resolve(name)
    with driver_call(f"open {name}"), _opening:
        context = _open.get(name)
        if context is None:
            device = devices.all_devices()[name]
            devices.require_usable(device)
            own = _cpu_context(device) if name.startswith("cpu") else cl.Context([device])
            queue = cl.CommandQueue(own)
            context = _open[name] = _open[queue.int_ptr] = OpenCLContext(queue, f"opencl:{name}")
        return context


def adopt_queue(queue: cl.CommandQueue) -> OpenCLContext:
    """The context that enqueues on the caller's queue."""
    with driver_call("use the queue"), _opening:
        context = _open.get(queue.int_ptr)
        if context is None:
            names = (name for name, known in devices.all_devices().items() if known == queue.device)
            name = f"opencl:{next(names, 'sub-device')}"
            context = _open[queue.int_ptr] = OpenCLContext(queue, name)
        return context


def context_for(cl_context: cl.Context) -> OpenCLContext:
    """A context over the caller's: one that is open, or else one with a queue of its own."""
    with driver_call("use the context"):
        known = [context for context in list(_open.values()) if context.cl_context == cl_context]
        return known[0] if known else adopt_queue(cl.CommandQueue(cl_context))
