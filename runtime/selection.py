"""Turns a caller's list of provider names into providers."""

import os
import warnings
from collections.abc import Mapping, Sequence

from mortise.compiler.errors import DeviceFault, InvalidArgument, Unsupported
from mortise.providers import Provider, Settings, registry

Request = tuple[str, Mapping[str, object]]
"""A provider's name, and its options."""

_CALLERS_FRAME = 5


class ProviderWarning(UserWarning):
    """A provider that was asked for cannot run here, or has failed. The session goes on."""


def default_names() -> list[str]:
    return _preferred_names() or registry.defaults()


def _preferred_names() -> list[str]:
    return os.environ.get("MORTISE_PROVIDERS", "").replace(",", " ").split()


def with_defaults(requests: Sequence[Request]) -> list[Request]:
    """`MORTISE_PROVIDERS` goes ahead of any list that was written with onnxruntime in mind."""
    if any(registry.contains(name) and name not in registry.FALLBACKS for name, _ in requests):
        return list(requests)
    names = _preferred_names() if requests else default_names()
    return [*((name, {}) for name in names), *requests]


def create_providers(
    requests: Sequence[Request], settings: Settings, *, may_fall_back: bool, protected: bool = False
) -> list[Provider]:
    """For `protected` content, every provider has to keep its memory from the host."""
    providers: dict[str, Provider] = {}
    problems = []
    for name, options in requests:
        reason = _unavailable_reason(name)
        if reason is None and name not in providers:
            try:
                providers[name] = registry.find(name)(options, settings)
            except DeviceFault as fault:
                reason = str(fault)
        if reason is not None:
            problems.append(f"{name} cannot run here: {reason}")
            warnings.warn(problems[-1], ProviderWarning, stacklevel=_CALLERS_FRAME)
    for name in registry.FALLBACKS if may_fall_back and not protected else ():
        if name not in providers:
            providers[name] = registry.find(name)({}, settings)
    for name, provider in providers.items():
        if protected and not provider.capabilities.protected_content:
            raise Unsupported(f"the content is protected, and the host can read {name}'s memory")
    if not providers:
        raise Unsupported("; ".join([*problems, "the session's options allow no other provider"]))
    return list(providers.values())


def _unavailable_reason(name: str) -> str | None:
    if registry.contains(name):
        return registry.unavailable_reason(name)
    import onnxruntime

    if name in onnxruntime.get_all_providers():
        return f"it is onnxruntime's own, and Mortise has {', '.join(registry.available())}"
    raise InvalidArgument(f"there is no provider {name!r}; known: {', '.join(registry.names())}")
