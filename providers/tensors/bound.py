"""What the runtime and providers do with the handles that a run is given."""

import numpy as np
from numpy.lib.array_utils import byte_bounds

from mortise.compiler.arrays import Array
from mortise.compiler.errors import InvalidArgument
from mortise.providers.run_state import record_copy
from mortise.providers.tensors.context import Block, Context, Extent, NotShareable
from mortise.providers.tensors.host import BorrowedMemory
from mortise.providers.tensors.tensor import Tensor

_NOT_NULL = 4096
"""Added to offsets in device memory, because NumPy refuses a null address."""


def block_of(tensor: Tensor, context: Context) -> Block:
    """The memory from the tensor's first element to its last. May raise `NotShareable`."""
    block = tensor._block or tensor._memory
    if context is block.context and tensor._parent is None:
        return block
    return context.share(block, tensor._offset, tensor._span)


def on_host(tensor: Tensor, name: object, why: str) -> Array:
    """The values as an array, which is a recorded copy unless the host can see the tensor."""
    if tensor._memory.host is None:
        record_copy(name, tensor.nbytes, f"{why}, and the host cannot see {tensor.device}")
    return tensor._snapshot()


def shared_with(tensor: Tensor, context: Context) -> Tensor:
    """A handle in that context on the same memory. May raise `NotShareable`."""
    if tensor.context is context:
        return tensor
    if tensor.is_contiguous:
        return Tensor._over(block_of(tensor, context), tensor.dtype, tensor._known_shape)
    root = shared_with(tensor._root, context)
    starts, part = [0] * len(tensor.strides), tensor
    while part.parent is not None:
        starts, part = list(map(int.__add__, starts, part.coordinates)), part.parent
    return root.sub_tensor(tensor._known_shape, starts)


def parent_shape_of(tensor: Tensor) -> tuple[int, ...] | None:
    """For a non-contiguous sub-tensor, the shape of the whole tensor, which gives its strides."""
    return None if tensor._parent is None or tensor.is_contiguous else tensor._root.shape


def is_elastic(tensor: Tensor) -> bool:
    """Whether it takes the shape of each output that it receives."""
    return tensor._resizable


def require_ready(tensor: Tensor, what: str, *, written: bool = False) -> None:
    block = tensor._block or tensor._root._block
    if block is not None and block.usage.mappings:
        raise InvalidArgument(f"{what} is mapped; unmap it before running")
    if written and tensor._resizable:
        return
    if block is None:
        raise InvalidArgument(f"{what}: {tensor._root} {tensor._root._why_no_memory}")
    if written and not block.writable:
        raise InvalidArgument(f"{what} lies in read-only memory")


def fit(tensor: Tensor, shape: tuple[int, ...], name: str) -> None:
    """Make a bound tensor ready to receive an output of this shape."""
    if tensor._resizable:
        if shape != tensor._shape or tensor._block is None or not tensor._block.writable:
            tensor._block, tensor._shape = None, shape
            tensor.allocate()
    elif shape != tensor._shape:
        raise InvalidArgument(
            f"output {name!r} has the shape {list(shape)}, but is bound to {tensor}"
        )


def temporary_like(tensor: Tensor) -> Tensor:
    """A new tensor with the same shape and strides."""
    whole = Tensor(tensor.dtype, parent_shape_of(tensor) or tensor.shape, tensor.context).allocate()
    return whole.sub_tensor(tensor._known_shape, [0] * len(tensor.strides))


def copy_into(target: Tensor, source: Tensor | Array, name: str) -> None:
    array = source._snapshot() if isinstance(source, Tensor) else source
    fit(target, array.shape, name)
    target.write(array)


def adopt(tensor: Tensor, source: Tensor | Array) -> bool:
    """Let a resizable tensor take over another's memory, if it can."""
    try:
        own = source if isinstance(source, Tensor) else Tensor.from_numpy(source)
        tensor._block = block_of(own, tensor.context)
    except NotShareable:
        return False
    tensor._shape = own.shape
    return True


def note_user(tensor: Tensor, user: object) -> None:
    """Keep `release_if_unused` from freeing the tensor while `user` lives."""
    tensor._root._users.add(user)


def extent_of(value: Tensor | Array) -> Extent:
    """The range of addresses that holds all of the value's elements."""
    if not isinstance(value, Tensor):
        return (0, *byte_bounds(value))
    if value._block is not None:
        return value._block.extent
    space, start, _ = value._memory.extent
    start += value._offset
    return space, start, start + value._span


def coincide(value: Tensor | Array, tensor: Tensor) -> bool:
    """Whether the two have the same address, shape, element type and strides."""
    return value is tensor or (
        (extent_of(value)[:2], value.shape, value.dtype, value.strides)
        == (extent_of(tensor)[:2], tensor.shape, tensor.dtype, tensor.strides)
    )


def overlap(a: Tensor | Array, b: Tensor | Array) -> bool:
    """Whether two values, in the same space, share any element's memory."""
    return np.shares_memory(_address_view(a), _address_view(b))


def _address_view(value: Tensor | Array) -> Array:
    """An array at the value's address, for overlap tests only. It must never be read."""
    if not isinstance(value, Tensor):
        return value
    space, start, end = extent_of(value)
    memory = np.asarray(BorrowedMemory(start + _NOT_NULL * bool(space), end - start, None))
    return np.ndarray(value._known_shape, value.dtype, memory, 0, value.strides)
