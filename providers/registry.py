"""The providers that can be named: built in, added by the program, or installed as packages.

A package announces its `Provider` subclass in the entry-point group `mortise.providers`, under
the provider's name. Nothing is imported until it is asked for.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module

from mortise.compiler.errors import Fail, InvalidArgument
from mortise.providers.contract import Provider
from mortise.system import host

__all__ = ["add", "available", "contains", "find", "names", "remove"]

SIMD = "SimdExecutionProvider"
OPENCL = "OpenCLExecutionProvider"
FALLBACKS = ("CPUExecutionProvider", "ReferenceExecutionProvider")

_BUILT_IN = {
    SIMD: "mortise.providers.simd.provider:SimdProvider",
    OPENCL: "mortise.providers.opencl.provider:OpenCLProvider",
    FALLBACKS[0]: "mortise.providers.fallback.cpu:CpuProvider",
    FALLBACKS[1]: "mortise.providers.fallback.reference:ReferenceProvider",
}


def _built_in(name: str) -> object:
    module, _, attribute = _BUILT_IN[name].partition(":")
    return getattr(import_module(module), attribute)


@cache
def _loaders() -> dict[str, Callable[[], object]]:
    from importlib.metadata import entry_points

    installed = {point.name: point.load for point in entry_points(group="mortise.providers")}
    built_in = {name: partial(_built_in, name) for name in _BUILT_IN}
    return {**built_in, **installed, **built_in}  # Ours come first, and cannot be replaced.


def names() -> list[str]:
    """Every known provider: ours, then others', then the fallbacks."""
    return sorted(_loaders(), key=lambda name: name in FALLBACKS)


def contains(name: str) -> bool:
    return name in _BUILT_IN or name in _loaders()  # Finding the others takes long.


def find(name: str) -> type[Provider]:
    if not contains(name):
        raise InvalidArgument(f"there is no provider {name!r}; known: {', '.join(names())}")
    try:
        provider = _built_in(name) if name in _BUILT_IN else _loaders()[name]()
    except Exception as error:
        raise Fail(f"{name} is installed, but importing it failed: {error}") from error
    if not (isinstance(provider, type) and issubclass(provider, Provider)):
        raise Fail(f"{name} is installed as {provider!r}, which is no Provider subclass")
    return provider


def unavailable_reason(name: str) -> str | None:
    try:
        return find(name).unavailable_reason()
    except Fail as error:
        return str(error)


def available() -> list[str]:
    """The known providers that can run on this machine, best first."""
    usable = [name for name in names() if unavailable_reason(name) is None]
    return sorted(usable, key=lambda name: (name in FALLBACKS, -find(name).priority()))


def defaults() -> list[str]:
    """For a caller who names none: OpenCL if it has a GPU that is faster than Simd, then Simd."""
    chosen = [OPENCL, SIMD] if _opencl_outranks_simd() else [SIMD]
    return [name for name in chosen if not unavailable_reason(name)]


def _opencl_outranks_simd() -> bool:
    """Asked first, because whether OpenCL works on a CPU can take a trial build to find out."""
    try:
        return host.may_have_a_gpu() and find(OPENCL).priority() >= find(SIMD).priority()
    except Fail:
        return False


def add(provider: type[Provider]) -> None:
    if contains(provider.name):
        raise InvalidArgument(f"there already is a provider {provider.name!r}")
    _loaders()[provider.name] = lambda: provider


def remove(name: str) -> None:
    """Forget a provider that was added or installed. Existing sessions keep it."""
    if name in _BUILT_IN or not contains(name):
        raise InvalidArgument(f"{name!r} is not among the added providers")
    del _loaders()[name]
