"""Offers our providers to stock onnxruntime, through its plugin ABI.

onnxruntime.register_execution_provider_library("mortise", plugin.get_library_path())
onnxruntime.InferenceSession(path, providers=["SimdExecutionProvider"])
"""

from importlib.util import find_spec

from mortise.compiler.errors import Unsupported
from mortise.providers import registry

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
    from mortise.adapters.plugin.factory import connect

    connect(library.origin, get_ep_names)
    return library.origin


def get_ep_names() -> list[str]:
    """The providers that the library offers on this machine, best first."""
    return [name for name in registry.available() if name not in registry.FALLBACKS]
