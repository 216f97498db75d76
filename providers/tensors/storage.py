"""The base class of tensor handles, which owns the memory: allocation, sub-tensors and mapping."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakSet

import numpy as np

from mortise.compiler.arrays import Array
from mortise.compiler.errors import InvalidArgument
from mortise.providers.tensors.context import Allocator, Block, HeldBlocks
from mortise.providers.tensors.devices import DeviceLike, context_of, opencl
from mortise.providers.tensors.host import BorrowedMemory, address_of
from mortise.providers.tensors.mapping import TensorMapping

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


def _lengths(values: Iterable[int], what: str) -> tuple[int, ...]:
    lengths = tuple(map(operator.index, values))
    if min(lengths, default=0) < 0:
        raise InvalidArgument(f"{what} cannot be negative: {list(lengths)}")
    return lengths


class TensorStorage:
    def __init__(
        self, dtype: DTypeLike, shape: Iterable[int] | None = None, device: DeviceLike = "cpu"
    ) -> None:
        """A tensor without memory. With no shape, it takes that of each output bound to it."""
        self.dtype = np.dtype(dtype)
        if self.dtype.hasobject or self.dtype.kind in "US" or not self.dtype.isnative:
            raise InvalidArgument(f"a tensor handle holds native numbers, not {self.dtype}")
        self.context = context_of(device)
        self._shape = None if shape is None else _lengths(shape, "a shape")
        self._resizable = shape is None
        self._allocator: Allocator | None = getattr(device, "allocator", None)
        self._block: Block | None = None
        remedy = "a run gives it" if self._resizable else "allocate it"
        self._why_no_memory = f"has no memory yet; {remedy}"
        self._parent: Self | None = None
        self._coordinates: tuple[int, ...] = ()
        self._mappings: list[TensorMapping] = []
        self._users: WeakSet[object] = WeakSet()

    @property
    def shape(self) -> tuple[int, ...] | None:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._known_shape)

    @property
    def device(self) -> str:
        return self.context.name

    @property
    def nbytes(self) -> int:
        return math.prod(self._known_shape) * self.dtype.itemsize

    @property
    def parent(self) -> Self | None:
        return self._parent

    @property
    def coordinates(self) -> tuple[int, ...]:
        """Where a sub-tensor begins in its parent."""
        return self._coordinates

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes. A sub-tensor has those of its parent."""
        whole = self._root._known_shape
        return tuple(math.prod(whole[n + 1 :]) * self.dtype.itemsize for n in range(len(whole)))

    @property
    def is_contiguous(self) -> bool:
        return self._parent is None or self._span == self.nbytes

    @property
    def is_allocated(self) -> bool:
        return self._block is not None or self._root._block is not None

    @property
    def is_mapped(self) -> bool:
        """Whether it is mapped, or any tensor that shares its memory is."""
        block = self._root._block
        return block is not None and block.usage.mappings > 0

    def allocate(self, *, svm: bool = False) -> Self:
        """Give it uninitialised memory; with `svm`, OpenCL's shared virtual memory."""
        self._require_own("allocated")
        if self._block is not None:
            raise InvalidArgument(f"{self} has memory already")
        if svm:
            self._block = opencl("allocate_svm")(self.context, self.nbytes)
        else:
            self._block = self.context.allocate(self.nbytes, self._allocator)
        return self

    def free(self) -> None:
        """Let go of the memory. Arrays that were exported keep it until they are gone too."""
        self._require_own("freed")
        if self.is_mapped:
            raise InvalidArgument(f"{self} is mapped; unmap it before freeing it")
        self._lose_memory("has been freed")

    def _lose_memory(self, why: str) -> None:
        self._block, self._why_no_memory = None, why
        HeldBlocks.release_all()

    def release_if_unused(self) -> bool:
        """Free it unless it is mapped or bound, or has sub-tensors or exports. True if freed."""
        block = self._block
        if block is None or block.usage.mappings or block.usage.users or self._users:
            return False
        self.free()
        return True

    def sub_tensor(
        self, shape: Iterable[int], coordinates: Iterable[int], *, extend_parent: bool = False
    ) -> Self:
        """A box of this tensor, over the same memory.

        With `extend_parent`, a tensor that has no memory yet grows to hold the box.
        """
        lengths, starts = _lengths(shape, "a shape"), _lengths(coordinates, "coordinates")
        own = (0,) * len(lengths) if self._shape is None and extend_parent else self._known_shape
        if not len(lengths) == len(starts) == len(own):
            raise InvalidArgument(f"{list(lengths)} at {list(starts)} has not the rank of {self}")
        needed = tuple(map(max, own, map(operator.add, starts, lengths)))
        if needed != self._shape:
            if not extend_parent or self.is_allocated or self._parent is not None:
                can = "only a whole tensor without memory can be extended"
                advice = can if extend_parent else "extend_parent=True would enlarge it"
                raise InvalidArgument(f"{list(lengths)} at {list(starts)} leaves {self}; {advice}")
            self._shape = needed
        if self._resizable:
            self._resizable, self._why_no_memory = False, "has no memory yet; allocate it"
        child = type(self)(self.dtype, lengths, self.context)
        child._parent, child._coordinates = self, starts
        self._root._users.add(child)
        return child

    def map(self, *, blocking: bool = True) -> TensorMapping:
        """Lend the memory to the host until `unmap`. No run can use the tensor meanwhile."""
        mapping = TensorMapping(self._memory, self._view)
        self._mappings = [*(m for m in self._mappings if m.is_mapped), mapping]
        if blocking:
            mapping.wait()
        return mapping

    def unmap(self) -> None:
        """End this tensor's mappings."""
        mappings, self._mappings = self._mappings, []
        if not any(mapping.is_mapped for mapping in mappings):
            raise InvalidArgument(f"{self} is not mapped")
        for mapping in mappings:
            mapping.unmap()

    def __repr__(self) -> str:
        shape = "no shape" if self._shape is None else list(self._shape)
        return f"Tensor({self.dtype}, {shape}, {self.device!r})"

    @property
    def _root(self) -> Self:
        return self if self._parent is None else self._parent._root

    @property
    def _known_shape(self) -> tuple[int, ...]:
        if self._shape is None:
            raise InvalidArgument(f"{self} gets its shape and memory from a run")
        return self._shape

    @property
    def _memory(self) -> Block:
        """The block of the whole tensor that this one is, or is a part of."""
        root = self if self._parent is None else self._root
        if root._block is None:
            raise InvalidArgument(f"{root} {root._why_no_memory}")
        return root._block

    @property
    def _offset(self) -> int:
        if self._parent is None or 0 in self._known_shape:
            return 0
        return self._parent._offset + sum(map(int.__mul__, self._coordinates, self.strides))

    @property
    def _span(self) -> int:
        """The bytes from the first element to the end of the last."""
        if self._parent is None or 0 in self._known_shape:
            return self.nbytes
        pairs = zip(self._known_shape, self.strides, strict=True)
        return self.dtype.itemsize + sum((length - 1) * stride for length, stride in pairs)

    def _view(self, memory: Array) -> Array:
        """The tensor within the bytes of its block, as an array that counts as a user."""
        block = self._memory
        owner = memory, block
        borrowed = BorrowedMemory(address_of(memory), len(memory), owner, writable=block.writable)
        block.usage.note(borrowed)
        place: tuple[Any, ...] = (np.asarray(borrowed), self._offset, self.strides)
        return np.ndarray(self._known_shape, self.dtype, *place)

    def _require_own(self, verb: str) -> None:
        if self._parent is not None:
            raise InvalidArgument(f"a sub-tensor cannot be {verb}: its memory is its parent's")
