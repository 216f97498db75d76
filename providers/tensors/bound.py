"""What the runtime and providers do with the handles that a run is given."""

import numpy as np
from numpy.lib.array_utils import byte_bounds

from mortise.compiler.dtypes import Array
from mortise.compiler.errors import InvalidArgument
from mortise.providers.run_state import record_copy
from mortise.providers.tensors.context import Block, Context, Extent, NotShareable
from mortise.providers.tensors.host import Loan
from mortise.providers.tensors.tensor import Tensor

_NOT_NULL = 4096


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
    """A handle on the same elements, strides and all. May raise `NotShareable`."""
    if tensor.context is context:
        return tensor
    if tensor.is_contiguous:
        return Tensor._over(block_of(tensor, context), tensor.dtype, tensor._known_shape)
    root = shared_with(tensor._root, context)
    starts, part = [0] * len(tensor.strides), tensor
    while part.parent is not None:
        starts, part = list(map(int.__add__, starts, part.coordinates)), part.parent
    return root.sub_tensor(tensor._known_shape, starts)


def pitch_of(tensor: Tensor) -> tuple[int, ...] | None:
    """The shape whose row-major strides a tensor has, if that is not its own."""
    return None if tensor._parent is None or tensor.is_contiguous else tensor._root.shape


def is_elastic(tensor: Tensor) -> bool:
    """Whether it takes the shape of each output that it receives."""
    return tensor._elastic


def require_ready(tensor: Tensor, what: str, *, written: bool = False) -> None:
    block = tensor._block or tensor._root._block
    if block is not None and block.usage.mappings:
        raise InvalidArgument(f"{what} is mapped; unmap it before running")
    if written and tensor._elastic:
        return
    if block is None:
        raise InvalidArgument(f"{what}: {tensor._root} {tensor._root._absence}")
    if written and not block.writable:
        raise InvalidArgument(f"{what} lies in read-only memory")


def fit(tensor: Tensor, shape: tuple[int, ...], name: str) -> None:
    """Make a bound tensor ready to receive an output of this shape."""
    if tensor._elastic:
        if shape != tensor._shape or tensor._block is None or not tensor._block.writable:
            tensor._block, tensor._shape = None, shape
            tensor.allocate()
    elif shape != tensor._shape:
        raise InvalidArgument(
            f"output {name!r} has the shape {list(shape)}, but is bound to {tensor}"
        )


def stand_in(tensor: Tensor) -> Tensor:
    """A new tensor with the same shape and strides."""
    whole = Tensor(tensor.dtype, pitch_of(tensor) or tensor.shape, tensor.context).allocate()
    return whole.sub_tensor(tensor._known_shape, [0] * len(tensor.strides))


def copy_into(target: Tensor, source: Tensor | Array, name: str) -> None:
    array = source._snapshot() if isinstance(source, Tensor) else source
    fit(target, array.shape, name)
    target.write(array)


def adopt(tensor: Tensor, source: Tensor | Array) -> bool:
    """Let an elastic tensor take over another's memory, if it can."""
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
    """From the first element to the last, or perhaps beyond."""
    if not isinstance(value, Tensor):
        return (0, *byte_bounds(value))
    if value._block is not None:
        return value._block.extent
    space, start, _ = value._memory.extent
    start += value._offset
    return space, start, start + value._span


def coincide(value: Tensor | Array, tensor: Tensor) -> bool:
    """Whether each element of the one is that same element of the other."""
    return value is tensor or (
        (extent_of(value)[:2], value.shape, value.dtype, value.strides)
        == (extent_of(tensor)[:2], tensor.shape, tensor.dtype, tensor.strides)
    )


def overlap(a: Tensor | Array, b: Tensor | Array) -> bool:
    """Whether two values, in the same space, share any element's memory."""
    return np.shares_memory(_outline(a), _outline(b))


def _outline(value: Tensor | Array) -> Array:
    """An array that stands where the value does. It is only compared, never read."""
    if not isinstance(value, Tensor):
        return value
    space, start, end = extent_of(value)
    memory = np.asarray(Loan(start + _NOT_NULL * bool(space), end - start, None))
    return np.ndarray(value._known_shape, value.dtype, memory, 0, value.strides)
