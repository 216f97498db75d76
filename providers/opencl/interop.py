"""Imports and exports tensors as pyopencl's buffers, arrays and shared virtual memory."""

import weakref
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array

from mortise.compiler.dtypes import U8, DType
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.kernel.opencl import VECTOR_BYTES
from mortise.providers.opencl.checks import ranking
from mortise.providers.opencl.driver import context as contexts
from mortise.providers.opencl.driver.context import (
    OpenCLContext,
    adopt_queue,
    context_for,
)
from mortise.providers.opencl.driver.devices import driver_call, optional_query
from mortise.providers.opencl.driver.events import wait_for
from mortise.providers.tensors import Block, Context, NotShareable
from mortise.providers.tensors.host import BorrowedMemory, address_of, bytes_of

__all__ = [
    "adopt_queue",
    "allocate_svm",
    "export_array",
    "export_svm",
    "import_memory",
    "open_device",
]

_SVM_ALIGNMENT = 128
"""The size of `long16`, which is all that `clSVMAlloc` can be asked for, and its default."""

Imported = tuple[Block, DType | None, tuple[int, ...] | None]


def open_device(name: str | None) -> OpenCLContext:
    """By default, the device that a session gets."""
    return contexts.open_device(name or ranking.best_gpu())


def import_memory(memory: Any, context: Context | None, copy: bool) -> Imported:
    """The memory as a block in its own OpenCL context, with its type and shape if it has them."""
    with driver_call("import the memory"):
        if isinstance(memory, cl.array.Array):
            return _import_array(memory, context, copy)
        if isinstance(memory, cl.SVM):
            return _import_svm(memory, _opencl(context, "shared virtual memory"))
        if isinstance(memory, cl.MemoryObjectHolder):
            owner = _owner(memory.context, context)
            return _import_buffer(memory, owner, 0, memory.size, copy), None, None
    raise InvalidArgument(
        f"from_opencl needs pyopencl's Buffer, Array or SVM, not {type(memory).__name__}"
    )


def _opencl(context: Context | None, what: str) -> OpenCLContext:
    if not isinstance(context, OpenCLContext):
        raise InvalidArgument(f"{what} needs an OpenCL device")
    return context


def _owner(cl_context: cl.Context, wanted: Context | None) -> OpenCLContext:
    if isinstance(wanted, OpenCLContext) and wanted.cl_context == cl_context:
        return wanted
    return context_for(cl_context)


def _refusal(buffer: Any) -> str | None:
    if buffer.flags & cl.mem_flags.WRITE_ONLY:
        return "it is write-only, and kernels may read what they have written"
    over_host = buffer.flags & cl.mem_flags.USE_HOST_PTR
    if over_host and address_of(buffer.get_host_array((1,), U8)) % VECTOR_BYTES:
        return f"the host memory under it lacks the alignment of {VECTOR_BYTES} bytes"
    return None


def _import_buffer(
    buffer: Any, context: OpenCLContext, start: int, nbytes: int, copy: bool
) -> Block:
    if not copy and (reason := _refusal(buffer)):
        raise NotShareable(f"cannot share the buffer: {reason}; pass copy=True")
    writable = not buffer.flags & cl.mem_flags.READ_ONLY
    parent = buffer.associated_memobject  # A sub-buffer's, so that overlaps can be seen.
    whole, start = (buffer, start) if parent is None else (parent, start + buffer.offset)
    own = cl.Buffer.from_int_ptr(whole.int_ptr)  # It stays valid if the caller releases theirs.
    return Block(context, nbytes, None, own, start, owner=buffer, writable=writable)


def _import_array(array: Any, wanted: Context | None, copy: bool) -> Imported:
    own_queue = array.queue is not None and wanted is None
    context = adopt_queue(array.queue) if own_queue else _owner(array.context, wanted)
    array.finish()  # What fills it may be on another queue.
    if not array.size:
        return context.allocate(0), array.dtype, array.shape
    if not isinstance(array.base_data, cl.MemoryObjectHolder):
        raise NotShareable("the array lies in shared virtual memory; import that as pyopencl.SVM")
    if array.flags.c_contiguous and array.offset % array.dtype.itemsize == 0:
        block = _import_buffer(array.base_data, context, array.offset, array.nbytes, copy)
        return block, array.dtype, array.shape
    if not copy:
        raise NotShareable(
            f"cannot share the array: its strides {array.strides} are not row-major, or its "
            "offset lacks alignment; pass copy=True"
        )
    whole, wait = context.read(Block(context, array.base_data.size, None, array.base_data))
    wait()
    values = np.ndarray(array.shape, array.dtype, whole, array.offset, array.strides)
    block = context.allocate(array.nbytes)
    context.write(block, bytes_of(np.ascontiguousarray(values)))
    return block, array.dtype, array.shape


def _import_svm(svm: Any, context: OpenCLContext) -> Imported:
    """OpenCL 2.0 lets a buffer stand over shared virtual memory, so kernels need no other form."""
    _svm_flags(context)
    values = np.asarray(svm.mem)
    if not values.flags.c_contiguous:
        raise NotShareable(f"its strides {values.strides} are not row-major")
    memory = bytes_of(values)
    alignment = min(context.info.alignment, _SVM_ALIGNMENT)
    if address_of(memory) % alignment:
        raise NotShareable(f"its address lacks the alignment of {alignment} bytes")
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
    buffer = cl.Buffer(context.cl_context, flags, hostbuf=memory)
    host = memory if context.shares_memory else None
    return Block(context, len(memory), host, buffer, owner=svm), values.dtype, values.shape


def _svm_flags(context: OpenCLContext) -> Any:
    abilities = optional_query(context.queue.device, "svm_capabilities")
    if not abilities:
        raise NotShareable(f"{context.info.name!r} has no shared virtual memory")
    is_fine = bool(abilities & cl.device_svm_capabilities.FINE_GRAIN_BUFFER)
    return cl.svm_mem_flags.READ_WRITE | cl.svm_mem_flags.SVM_FINE_GRAIN_BUFFER * is_fine


def allocate_svm(context: Context, nbytes: int) -> Block:
    own = _opencl(context, "shared virtual memory")
    own.require_room(nbytes)
    with driver_call(f"allocate {nbytes:,} bytes of shared virtual memory"):
        memory = cl.svm_empty(own.cl_context, _svm_flags(own), max(nbytes, 1), U8, alignment=0)
        block = _import_svm(cl.SVM(memory), own)[0]
    block.nbytes, block.host = nbytes, None if block.host is None else block.host[:nbytes]
    return block


def export_svm(block: Block) -> Any:
    if not isinstance(block.owner, cl.SVM):
        raise NotShareable("the tensor is not in shared virtual memory; allocate it with svm=True")
    borrowed = BorrowedMemory(address_of(block.owner.mem), block.nbytes, block)
    block.usage.note(borrowed)
    return cl.SVM(np.asarray(borrowed))


def export_array(
    block: Block, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...], offset: int
) -> Any:
    if not isinstance(block.context, OpenCLContext):
        raise NotShareable(
            "the tensor is not on an OpenCL device; move it there with .to('opencl')"
        )
    with driver_call("export the memory"):
        wait_for(block.context.send(block))
        queue, start = block.context.queue, block.start + offset
        array = cl.array.Array(
            queue, shape, dtype, data=block.handle, offset=start, strides=strides
        )
    # The block's memory may be the host's or an allocator's, so it outlasts the caller's kernels.
    weakref.finalize(array, lambda: block.context.finish()).atexit = False
    block.usage.note(array)
    return array
