"""Turns a caller's list of provider names into providers."""

import inspect
import os
import warnings
from collections.abc import Mapping, Sequence

from mortise.compiler.errors import DeviceFault, InvalidArgument, ProviderWarning, Unsupported
from mortise.providers import Provider, Settings, registry

Request = tuple[str, Mapping[str, object]]
"""A provider's name, and its options."""

_ABSENT_FROM_ITS_LIST = {
    f"{name}ExecutionProvider" for name in ("ACL", "ArmNN", "NvTensorRTRTX", "ROCM", "SNPE", "Tvm")
}
"""Providers of other releases and builds of onnxruntime, which programs still name."""


def warn_caller(message: str) -> None:
    """The warning points at the first line outside Mortise and onnxruntime."""
    import traceback

    level = 1
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if not frame.f_globals.get("__name__", "").startswith(("mortise.", "onnxruntime.capi.")):
            break
        level += 1
    warnings.warn(message, ProviderWarning, stacklevel=level)


def default_names() -> list[str]:
    return preferred_names() or registry.defaults()


def preferred_names() -> list[str]:
    return os.environ.get("MORTISE_PROVIDERS", "").replace(",", " ").split()


def with_defaults(requests: Sequence[Request]) -> list[Request]:
    """`MORTISE_PROVIDERS` goes ahead of any list that was written with onnxruntime in mind."""
    if any(registry.contains(name) and name not in registry.FALLBACKS for name, _ in requests):
        return list(requests)
    names = preferred_names() if requests else default_names()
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
            warn_caller(problems[-1])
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

    if name in onnxruntime.get_all_providers() or name in _ABSENT_FROM_ITS_LIST:
        return f"it is onnxruntime's own, and Mortise has {', '.join(registry.available())}"
    raise InvalidArgument(f"there is no provider {name!r}; known: {', '.join(registry.names())}")
