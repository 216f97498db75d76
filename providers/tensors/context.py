"""A device's memory, as tensor handles and the runtime see it."""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from mortise.compiler.arrays import Array
from mortise.compiler.errors import InvalidArgument

HOST_KIND = "host"
ALIGNMENT = 512
"""Of every allocation. OpenCL devices need up to this much to share host memory."""

Extent = tuple[int, int, int]
"""An address space (0 for the host), and the start and end of some memory in it."""


class NotShareable(InvalidArgument):
    """The memory cannot be used where it lies. The message says why."""


class Allocator(Protocol):
    """Where a provider gets its working memory, packed weights and tensors from."""

    def allocate(self, nbytes: int, alignment: int) -> Any:
        """A writable buffer, such as a NumPy array; for OpenCL, a `pyopencl.Buffer`."""

    def free(self, memory: Any) -> None:
        """Called with what `allocate` gave, once nothing uses it."""


_held: weakref.WeakSet[HeldBlocks] = weakref.WeakSet()
_holding = threading.RLock()


class HeldBlocks:
    """Blocks that are ready for a run. They are let go when any tensor is mapped or freed."""

    def __init__(self) -> None:
        self.blocks: list[Block] | None = None
        with _holding:
            _held.add(self)

    @staticmethod
    def release_all() -> None:
        with _holding:
            for each in _held:
                each.blocks = None


@dataclass(eq=False)
class Usage:
    """The mappings and users of some memory. All blocks over that memory share one."""

    mappings: int = 0
    staging: Array | None = None
    """While device-only memory is mapped, its copy on the host."""
    users: MutableMapping[int, Any] = field(default_factory=weakref.WeakValueDictionary)

    def note(self, user: object) -> None:
        self.users[id(user)] = user


@dataclass(eq=False)
class Block:
    """Bytes in one context. Whatever they are borrowed from lives as long as this does."""

    context: Context
    nbytes: int
    host: Array | None = None
    """The same memory as an array of bytes, if the host can see it."""
    handle: Any = None
    """The device's own object, in which the block begins at `start`."""
    start: int = 0
    owner: Any = None
    writable: bool = True
    usage: Usage = field(default_factory=Usage)

    @property
    def position(self) -> int:
        """Where kernels find it: its start in the device's object, or else its address."""
        if self.handle is None and self.host is not None:
            return int(self.host.__array_interface__["data"][0])
        return self.start

    @cached_property
    def extent(self) -> Extent:
        if self.host is None:
            return hash(self.handle), self.start, self.start + self.nbytes
        address = int(self.host.__array_interface__["data"][0])
        return 0, address, address + self.nbytes


class Context(ABC):
    """A device with its queue. Sessions and tensors share it, and the last of them frees it."""

    name: str
    kinds: tuple[str, ...]
    """The kinds of memory that it can import and export without a copy, best first."""

    @abstractmethod
    def allocate(self, nbytes: int, allocator: Allocator | None = None) -> Block: ...

    @abstractmethod
    def share(self, block: Block, offset: int, nbytes: int) -> Block:
        """A byte range of any context's block as a block of ours. May raise `NotShareable`."""

    @abstractmethod
    def read(self, block: Block) -> tuple[Array, Callable[[], object]]:
        """The block's bytes on the host, shared if possible, and how to wait for them."""

    @abstractmethod
    def write(self, block: Block, data: Array) -> None:
        """Copy bytes from the host over the block."""

    @abstractmethod
    def finish(self) -> None:
        """Wait for all that has been enqueued."""
