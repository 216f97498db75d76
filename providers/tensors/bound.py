"""What the runtime and providers do with the handles that a run is given."""

import numpy as np

from mortise.compiler.dtypes import Array
from mortise.compiler.errors import InvalidArgument
from mortise.providers.run_state import record_copy
from mortise.providers.tensors.context import Block, Context, NotShareable
from mortise.providers.tensors.host import Loan, address_of
from mortise.providers.tensors.tensor import Tensor


def block_of(tensor: Tensor, context: Context) -> Block:
    """The memory from the tensor's first element to its last. May raise `NotShareable`."""
    block = tensor._memory
    if context is block.context and tensor.parent is None:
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
    return None if tensor.is_contiguous else tensor._root.shape


def is_elastic(tensor: Tensor) -> bool:
    """Whether it takes the shape of each output that it receives."""
    return tensor._elastic


def require_ready(tensor: Tensor, what: str, *, written: bool = False) -> None:
    if tensor.is_mapped:
        raise InvalidArgument(f"{what} is mapped; unmap it before running")
    if written and tensor._elastic:
        return
    try:
        block = tensor._memory
    except InvalidArgument as error:
        raise InvalidArgument(f"{what}: {error}") from None
    if written and not block.writable:
        raise InvalidArgument(f"{what} lies in read-only memory")


def fit(tensor: Tensor, shape: tuple[int, ...], name: str) -> None:
    """Make a bound tensor ready to receive an output of this shape."""
    if tensor._elastic and (shape != tensor.shape or not tensor.is_allocated):
        tensor._block, tensor._shape = None, shape
        tensor.allocate()
    elif shape != tensor.shape:
        raise InvalidArgument(
            f"output {name!r} has the shape {list(shape)}, but is bound to {tensor}"
        )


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


def overlap(a: Tensor | Array, b: Tensor) -> bool:
    """Whether two values share any element's memory."""
    if not isinstance(a, Tensor):
        return b._memory.host is not None and np.shares_memory(a, b._view(b._memory.host))
    first, second = a._memory, b._memory
    if first.host is not None and second.host is not None:
        starts = address_of(first.host), address_of(second.host)
    elif first.handle is not None and second.handle is not None and first.handle == second.handle:
        starts = first.start, second.start
    else:
        return False
    return bool(np.shares_memory(_outline(a, starts[0]), _outline(b, starts[1])))


def _outline(tensor: Tensor, start: int) -> Array:
    """An array that stands where the tensor does. It is only compared, never read."""
    memory = np.asarray(Loan(start + 4096, tensor._memory.nbytes, None))
    return np.ndarray(tensor._known_shape, tensor.dtype, memory, tensor._offset, tensor.strides)
