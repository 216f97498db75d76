"""Offers our providers to stock onnxruntime, through its plugin ABI.

onnxruntime.register_execution_provider_library("mortise", plugin.get_library_path())
onnxruntime.InferenceSession(path, providers=["SimdExecutionProvider"])
"""

import ctypes
import warnings
from functools import cache
from importlib.util import find_spec
from typing import Any

from mortise.compiler.errors import ProviderWarning, Unsupported
from mortise.providers import registry
from mortise.system import host

__all__ = ["get_ep_names", "get_library_path"]


def get_library_path() -> str:
    """The library to register with onnxruntime. It works only in the process that asked."""
    library = find_spec(f"{__name__}._entry")
    if library is None or library.origin is None:
        raise Unsupported(
            "onnxruntime's plugin interface needs a small C library, and there was no C compiler "
            "when Mortise was installed. Install one and then Mortise again (with pip's "
            "--force-reinstall --no-cache-dir), or use mortise.install(), which needs none."
        )
    if reason := host.executable_memory_refusal():
        warnings.warn(f"the plugin offers no provider: {reason}", ProviderWarning, stacklevel=2)
        _offer_nothing(library.origin)
        return library.origin
    from mortise.adapters.plugin.factory import connect

    connect(library.origin, get_ep_names)
    return library.origin


def get_ep_names() -> list[str]:
    """The providers that the library offers on this machine, best first."""
    if host.executable_memory_refusal():  # onnxruntime calls us through code that cffi generates.
        return []
    return [name for name in registry.available() if name not in registry.FALLBACKS]


@cache
def _offer_nothing(library_path: str) -> object:
    """Unlike cffi, ctypes can make a callback without executable memory. The cache keeps it."""
    pointer, size = ctypes.c_void_p, ctypes.c_size_t

    def create_factories(*arguments: Any) -> None:
        arguments[-1][0] = 0

    kind = ctypes.CFUNCTYPE(pointer, pointer, pointer, pointer, size, ctypes.POINTER(size))
    callback = kind(create_factories)
    hook = pointer.in_dll(ctypes.CDLL(library_path), "mortise_create_factories")
    hook.value = ctypes.cast(callback, pointer).value
    return callback
