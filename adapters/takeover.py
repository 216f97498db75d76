"""Puts our session in onnxruntime's place, for libraries that cannot be changed."""

from collections.abc import Callable
from typing import Any

import onnxruntime

from mortise.adapters import options, session
from mortise.adapters.binding import IOBinding
from mortise.adapters.opening import ProviderOptions, Providers, requests_of
from mortise.runtime.selection import Request, with_defaults

_WITHOUT_KERNELS = "AzureExecutionProvider"
"""onnxruntime lists it first among those available, and callers pass that list on."""

_preferred: list[Request] = []
_originals: dict[str, Any] = {}


class InferenceSession(session.InferenceSession):
    def _requests(
        self, providers: Providers | None, provider_options: ProviderOptions | None
    ) -> list[Request]:
        own = requests_of(providers, provider_options)
        return [*_preferred, *(request for request in own if request[0] != _WITHOUT_KERNELS)]


def _noted(name: str) -> Callable[..., None]:
    def method(self: "SessionOptions", *arguments: Any) -> None:
        getattr(super(SessionOptions, self), name)(*arguments)
        getattr(self.mortise_twin, name)(*arguments)

    return method


class SessionOptions(onnxruntime.capi.onnxruntime_pybind11_state.SessionOptions):  # type: ignore[misc]
    """Still good for onnxruntime itself, but it remembers what that will not tell."""

    def __init__(self) -> None:
        super().__init__()
        self.mortise_twin = options.SessionOptions()

    add_free_dimension_override_by_denotation = _noted("add_free_dimension_override_by_denotation")
    add_free_dimension_override_by_name = _noted("add_free_dimension_override_by_name")
    add_external_initializers = _noted("add_external_initializers")
    add_initializer = _noted("add_initializer")
    add_session_config_entry = _noted("add_session_config_entry")
    register_custom_ops_library = _noted("register_custom_ops_library")


def install(providers: Providers | None = None) -> None:
    """Make `onnxruntime.InferenceSession` ours, with these providers ahead of its callers' own.

    None means those in `MORTISE_PROVIDERS`, or else the default ones. Call it before importing a
    library that says `from onnxruntime import InferenceSession`.
    """
    _preferred[:] = requests_of(providers, None) or with_defaults([])
    for ours in (InferenceSession, SessionOptions, IOBinding):
        _originals.setdefault(ours.__name__, getattr(onnxruntime, ours.__name__))
        setattr(onnxruntime, ours.__name__, ours)


def uninstall() -> None:
    """Undo `install`. The sessions that exist stay ours."""
    while _originals:
        setattr(onnxruntime, *_originals.popitem())
