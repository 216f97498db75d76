"""A tensor's memory, lent to the host."""

from collections.abc import Callable

from mortise.compiler.arrays import Array
from mortise.compiler.errors import InvalidArgument
from mortise.providers.tensors.context import Block, HeldBlocks


class TensorMapping:
    """What `Tensor.map` gives. In a `with` block it is the array, and unmaps at the end.

    Memory that the host cannot see is copied to pinned memory, and back by the last unmapping. So
    an array that outlives its mapping is stale, but never dangles.
    """

    def __init__(self, block: Block, view: Callable[[Array], Array]) -> None:
        usage = block.usage
        self._wait: Callable[[], object] = block.context.finish
        memory = usage.staging
        if block.host is not None or memory is None:
            memory, self._wait = block.context.read(block)
            if block.host is None:
                usage.staging = memory
        usage.mappings += 1
        HeldBlocks.release_all()
        self._block: Block | None = block
        self._array = view(memory)

    @property
    def is_mapped(self) -> bool:
        return self._block is not None

    def wait(self) -> Array:
        """The array, once it is ready."""
        if self._block is None:
            raise InvalidArgument("the tensor has been unmapped")
        self._wait()
        return self._array

    def unmap(self) -> None:
        block = self._block
        if block is None:
            return
        self.wait().flags.writeable = False
        self._block = None
        usage = block.usage
        usage.mappings -= 1
        if not usage.mappings and usage.staging is not None:
            staged, usage.staging = usage.staging, None
            if block.writable:
                block.context.write(block, staged)

    def __enter__(self) -> Array:
        return self.wait()

    def __exit__(self, *exception: object) -> None:
        self.unmap()
