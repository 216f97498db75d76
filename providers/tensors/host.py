"""The host's own memory."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from mortise.compiler.arrays import U8, Array
from mortise.compiler.errors import InvalidArgument
from mortise.providers.tensors.context import (
    ALIGNMENT,
    HOST_KIND,
    Allocator,
    Block,
    Context,
    NotShareable,
)


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def bytes_of(array: Array) -> Array:
    """A row-major array's memory."""
    return array.reshape(-1).view(U8)


def aligned_bytes(nbytes: int, alignment: int = ALIGNMENT) -> Array:
    spare = np.empty(nbytes + alignment, U8)
    start = -address_of(spare) % alignment
    return spare[start : start + nbytes]


class BorrowedMemory:
    """Shows raw memory to NumPy. Each view keeps this object alive, and so also the owner."""

    def __init__(self, address: int, nbytes: int, owner: Any, *, writable: bool = True) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "data": (address, not writable),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }


class HostContext(Context):
    name = "cpu"
    kinds = (HOST_KIND,)

    def allocate(self, nbytes: int, allocator: Allocator | None = None) -> Block:
        if allocator is None:
            return Block(self, nbytes, aligned_bytes(nbytes))
        memory = allocator.allocate(max(nbytes, 1), ALIGNMENT)
        given = np.frombuffer(memory, U8)
        borrowed = BorrowedMemory(address_of(given), nbytes, given)
        weakref.finalize(borrowed, allocator.free, memory)
        if len(given) < nbytes or address_of(given) % ALIGNMENT or not given.flags.writeable:
            raise InvalidArgument(
                f"the allocator was asked for {nbytes:,} writable bytes aligned to {ALIGNMENT}, "
                f"and gave {len(given):,} at {address_of(given):#x}"
            )
        return Block(self, nbytes, np.asarray(borrowed))

    def over(self, array: Array) -> Block:
        """The memory of an array."""
        if array.dtype.hasobject or array.dtype.kind in "US":
            raise InvalidArgument(f"a tensor handle holds numbers, not {array.dtype}")
        if not array.flags.c_contiguous:
            raise NotShareable(f"its strides {array.strides} are not row-major")
        if not array.flags.aligned:
            raise NotShareable(f"its address lacks the alignment of {array.dtype}")
        if not array.dtype.isnative:
            raise NotShareable("its byte order is not this machine's")
        return Block(self, array.nbytes, bytes_of(array), writable=array.flags.writeable)

    def share(self, block: Block, offset: int, nbytes: int) -> Block:
        if block.host is None:
            raise NotShareable(f"the host cannot see this memory of {block.context.name}")
        block.context.finish()
        memory = block.host[offset : offset + nbytes]
        return Block(self, nbytes, memory, owner=block, writable=block.writable, usage=block.usage)

    def read(self, block: Block) -> tuple[Array, Callable[[], object]]:
        assert block.host is not None
        return block.host, self.finish

    def write(self, block: Block, data: Array) -> None:
        assert block.host is not None
        block.host[:] = data

    def finish(self) -> None:
        pass


HOST = HostContext()
