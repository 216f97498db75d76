"""Turns a caller's list of provider names into providers."""

import os
import warnings
from collections.abc import Mapping, Sequence

from mortise.compiler.errors import InvalidArgument, Unsupported
from mortise.providers import Provider, Settings, registry

Request = tuple[str, Mapping[str, object]]
"""A provider's name, and its options."""

_CALLERS_FRAME = 5


class ProviderWarning(UserWarning):
    """A provider that was asked for cannot run here, and the session goes on without it."""


def default_names() -> list[str]:
    listed = os.environ.get("MORTISE_PROVIDERS", "").replace(",", " ").split()
    return listed or registry.defaults()


def create_providers(
    requests: Sequence[Request], settings: Settings, *, may_fall_back: bool
) -> list[Provider]:
    providers: dict[str, Provider] = {}
    problems = []
    for name, options in requests:
        reason = _unavailable_reason(name)
        if reason is not None:
            problems.append(f"{name} cannot run here: {reason}")
            warnings.warn(problems[-1], ProviderWarning, stacklevel=_CALLERS_FRAME)
        elif name not in providers:
            providers[name] = registry.find(name)(options, settings)
    for name in registry.FALLBACKS if may_fall_back else ():
        if name not in providers:
            providers[name] = registry.find(name)({}, settings)
    if not providers:
        raise Unsupported("; ".join([*problems, "session.disable_cpu_ep_fallback allows no other"]))
    return list(providers.values())


def _unavailable_reason(name: str) -> str | None:
    if registry.contains(name):
        return registry.unavailable_reason(name)
    import onnxruntime

    if name in onnxruntime.get_all_providers():
        return f"it is onnxruntime's own, and Mortise has {', '.join(registry.available())}"
    raise InvalidArgument(f"there is no provider {name!r}; known: {', '.join(registry.names())}")
