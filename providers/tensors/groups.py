"""Tensors that get their memory together, and give it up together."""

from __future__ import annotations

from dataclasses import dataclass

from mortise.compiler.errors import InvalidArgument
from mortise.providers.tensors.context import ALIGNMENT, Block, Usage
from mortise.providers.tensors.devices import DeviceLike, context_of
from mortise.providers.tensors.tensor import Tensor

_RELEASED = "is in a memory group, which has not been acquired"


@dataclass
class _Member:
    tensor: Tensor
    offset: int
    end: int
    is_finished: bool = False


class MemoryGroup:
    """One allocation for several tensors. In a `with` block it is acquired, and then released."""

    def __init__(self, device: DeviceLike = "cpu") -> None:
        self._context = context_of(device)
        self._allocator = getattr(device, "allocator", None)
        self._members: list[_Member] = []
        self._is_acquired = False

    @property
    def nbytes(self) -> int:
        return max((member.end for member in self._members), default=0)

    def manage(self, tensor: Tensor) -> Tensor:
        """Begin the lifetime of a tensor that has a shape but no memory."""
        if self._is_acquired:
            raise InvalidArgument("release the memory group before adding to it")
        if tensor.context is not self._context:
            raise InvalidArgument(f"{tensor} is not on the group's device, {self._context.name}")
        if tensor.is_allocated or tensor.parent is not None or tensor._why_no_memory == _RELEASED:
            raise InvalidArgument(f"{tensor} already has a place in memory")
        offset = 0
        for other in sorted(self._members, key=lambda member: member.offset):
            if not other.is_finished and other.offset < offset + tensor.nbytes:
                offset = max(offset, other.end + -other.end % ALIGNMENT)
        self._members.append(_Member(tensor, offset, offset + tensor.nbytes))
        tensor._why_no_memory, tensor._resizable = _RELEASED, False
        return tensor

    def finish(self, tensor: Tensor) -> None:
        """End a tensor's lifetime: those that are managed from now on may reuse its memory."""
        for member in self._members:
            if member.tensor is tensor:
                member.is_finished = True
                return
        raise InvalidArgument(f"{tensor} is not in this memory group")

    def acquire(self) -> None:
        if self._is_acquired:
            raise InvalidArgument("the memory group has been acquired already")
        for member in self._members:
            if member.tensor.nbytes != member.end - member.offset:
                raise InvalidArgument(f"{member.tensor} was extended after it joined the group")
        whole = self._context.allocate(self.nbytes, self._allocator)
        for member in self._members:
            part: Block = self._context.share(whole, member.offset, member.end - member.offset)
            part.usage = Usage()  # Mapping one member leaves the others free to run.
            member.tensor._block = part
        self._is_acquired = True

    def release(self) -> None:
        for member in self._members:
            if member.tensor.is_mapped:
                raise InvalidArgument(f"{member.tensor} is mapped; unmap it before releasing it")
        for member in self._members:
            member.tensor._lose_memory(_RELEASED)
        self._is_acquired = False

    def __enter__(self) -> MemoryGroup:
        self.acquire()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
