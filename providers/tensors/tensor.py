"""The tensor handle, with its imports from and exports to other libraries."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from mortise.compiler.arrays import U8, Array
from mortise.compiler.errors import InvalidArgument
from mortise.providers.tensors import dlpack
from mortise.providers.tensors.context import Block, NotShareable
from mortise.providers.tensors.devices import DeviceLike, context_of, opencl
from mortise.providers.tensors.host import HOST, BorrowedMemory, address_of, bytes_of
from mortise.providers.tensors.storage import TensorStorage

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class Tensor(TensorStorage):
    """An element type, a shape, a device, and perhaps memory.

    Every import and export takes `copy`. False, the default, shares the memory or raises with the
    reason; True always copies.
    """

    @classmethod
    def from_numpy(cls, array: Array, device: DeviceLike = "cpu", *, copy: bool = False) -> Tensor:
        if not isinstance(array, np.ndarray):
            raise InvalidArgument(f"from_numpy needs a NumPy array, not {type(array).__name__}")
        if copy:
            tensor = cls(array.dtype.newbyteorder("="), array.shape, device).allocate()
            tensor.write(array)
            return tensor
        try:
            block = HOST.over(array)
        except NotShareable as error:
            raise NotShareable(f"cannot share the array: {error}; pass copy=True") from None
        return cls._over(block, array.dtype, array.shape).to(device)

    @classmethod
    def from_buffer(
        cls,
        buffer: Any,
        dtype: DTypeLike,
        shape: Iterable[int],
        device: DeviceLike = "cpu",
        *,
        copy: bool = False,
    ) -> Tensor:
        """From the start of anything with Python's buffer protocol."""
        wanted, memory = cls(dtype, shape), np.frombuffer(buffer, U8)
        if len(memory) < wanted.nbytes:
            raise InvalidArgument(f"{wanted} needs {wanted.nbytes:,} bytes, not {len(memory):,}")
        array = memory[: wanted.nbytes].view(wanted.dtype).reshape(wanted._known_shape)
        return cls.from_numpy(array, device, copy=copy)

    @classmethod
    def from_address(
        cls,
        address: int,
        dtype: DTypeLike,
        shape: Iterable[int],
        device: DeviceLike = "cpu",
        *,
        owner: object = None,
        copy: bool = False,
    ) -> Tensor:
        """From host memory that the caller vouches for. `owner` is kept alive with the tensor."""
        wanted = cls(dtype, shape)
        if address <= 0 and wanted.nbytes:
            raise InvalidArgument(f"{address} is no address")
        size = wanted.nbytes
        memory = np.asarray(BorrowedMemory(address, size, owner)) if size else bytearray()
        return cls.from_buffer(memory, dtype, wanted._known_shape, device, copy=copy)

    @classmethod
    def from_dlpack(cls, source: Any, device: DeviceLike = "cpu", *, copy: bool = False) -> Tensor:
        """From another library's tensor in host memory, such as PyTorch's, or from a capsule."""
        try:
            array = dlpack.import_array(source)
        except (BufferError, RuntimeError) as error:
            raise NotShareable(f"cannot import the {type(source).__name__}: {error}") from None
        return cls.from_numpy(array, device, copy=copy)

    @classmethod
    def from_opencl(
        cls,
        memory: Any,
        dtype: DTypeLike | None = None,
        shape: Iterable[int] | None = None,
        device: DeviceLike = None,
        *,
        copy: bool = False,
    ) -> Tensor:
        """From pyopencl's `array.Array` or `SVM`, or with a type and shape, its `Buffer`.

        It stays in its own OpenCL context unless `device` is given. SVM needs `device`.
        """
        context = None if device is None else context_of(device)
        block, own_type, own_shape = opencl("import_memory")(memory, context, copy)
        if own_type is None and (dtype is None or shape is None):
            raise InvalidArgument("a pyopencl.Buffer needs a dtype and a shape")
        tensor = cls._over(block, dtype or own_type, own_shape if shape is None else shape)
        return tensor.to(context or block.context, copy=copy)

    @classmethod
    def _over(cls, block: Block, dtype: DTypeLike, shape: Iterable[int]) -> Tensor:
        tensor = cls(dtype, shape, block.context)
        if block.nbytes < tensor.nbytes:
            raise InvalidArgument(f"{tensor} needs {tensor.nbytes:,} bytes, not {block.nbytes:,}")
        tensor._block = block
        return tensor

    def to(self, device: DeviceLike, *, copy: bool = False) -> Tensor:
        """The tensor on a device: itself, another handle on the same memory, or a copy."""
        if copy:
            return Tensor.from_numpy(self._snapshot(), device, copy=True)
        context, block = context_of(device), self._memory
        if context is self.context:
            return self
        try:
            if not self.is_contiguous:
                raise NotShareable(f"its strides {self.strides} are not row-major")
            shared = context.share(block, self._offset, self.nbytes)
        except NotShareable as error:
            raise NotShareable(
                f"{context.name} cannot share {self}: {error}; pass copy=True"
            ) from None
        block.usage.note(shared)
        return Tensor._over(shared, self.dtype, self._known_shape)

    def numpy(self, *, copy: bool = False) -> Array:
        if copy:
            return np.array(self._snapshot(), order="C")
        if self._memory.host is None:
            raise NotShareable(f"the host cannot see {self}; pass copy=True, or map it")
        return self._snapshot()

    def write(self, values: Array) -> None:
        """Copy an array of the same type and shape into the tensor."""
        block = self._memory
        if (values.dtype.newbyteorder("="), values.shape) != (self.dtype, self._shape):
            raise InvalidArgument(f"{values.dtype} {list(values.shape)} does not fit {self}")
        if not block.writable:
            raise InvalidArgument(f"{self} lies in read-only memory")
        if block.host is None and self.is_contiguous and not self.is_mapped:
            data = bytes_of(np.ascontiguousarray(values, self.dtype))
            self.context.write(self.context.share(block, self._offset, self.nbytes), data)
        else:
            with self.map() as array:
                array[...] = values

    def to_opencl(self) -> Any:
        """A `pyopencl.array.Array` over the same memory. Its `base_data` is the buffer."""
        layout = self._known_shape, self.dtype, self.strides, self._offset
        return opencl("export_array")(self._memory, *layout)

    def to_svm(self) -> Any:
        """The `pyopencl.SVM` of a tensor that was allocated as, or imported from, one."""
        return opencl("export_svm")(self._memory)

    def data_ptr(self) -> int:
        """The address of the first element, for memory that the host can see."""
        return address_of(self.numpy())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(copy=bool(copy)), dtype, copy=False if copy is False else None)

    def __dlpack__(self, *, copy: bool | None = None, **arguments: Any) -> Any:
        try:
            return dlpack.export_array(self.numpy(copy=bool(copy)), **arguments)
        except NotShareable as error:
            raise BufferError(str(error)) from None

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.OPENCL if self._memory.host is None else dlpack.CPU, 0

    def _snapshot(self) -> Array:
        """The values now: a view if the host can see them, and otherwise a copy."""
        block = self._memory
        memory = block.usage.staging if block.host is None else None
        if memory is None:
            memory, wait = self.context.read(block)
            wait()
        return self._view(memory)
