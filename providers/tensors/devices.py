"""Finds the context that a caller means by a device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from mortise.compiler.errors import InvalidArgument
from mortise.compiler.lazy import LazyModule
from mortise.providers.tensors.context import Context
from mortise.providers.tensors.host import HOST

if TYPE_CHECKING:
    import pkgutil
else:
    pkgutil = LazyModule("pkgutil")

DeviceLike = Any
"""`"cpu"`, `"opencl"`, `"opencl:gpu:N"`, `"opencl:cpu:N"`, a provider, or a pyopencl queue."""


def opencl(name: str) -> Any:
    """A function of the OpenCL provider, which is imported only when it is needed."""
    return pkgutil.resolve_name(f"mortise.providers.opencl.interop:{name}")


def context_of(device: DeviceLike) -> Context:
    if isinstance(device, Context):
        return device
    if device is None or device in ("cpu", "cpu:0"):
        return HOST
    if isinstance(device, str) and device.partition(":")[0] == "opencl":
        found = opencl("open_device")(device.partition(":")[2] or None)
    elif type(device).__name__ == "CommandQueue":
        found = opencl("adopt_queue")(device)
    elif isinstance(getattr(device, "context", None), Context):
        found = device.context
    else:
        raise InvalidArgument(
            "a device is 'cpu', 'opencl', 'opencl:gpu:N', 'opencl:cpu:N', a provider or a pyopencl "
            f"queue, not {device!r}"
        )
    assert isinstance(found, Context)
    return found
