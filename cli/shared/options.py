"""The options that choose a model's providers, and the session that they describe."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from mortise.adapters.options import DISABLE_FALLBACK, SessionOptions
from mortise.adapters.session import InferenceSession
from mortise.compiler.errors import InvalidArgument, Unsupported
from mortise.providers import registry
from mortise.runtime.selection import Request, default_names

_SUFFIX = "ExecutionProvider"

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")]
Providers = Annotated[
    list[str] | None,
    typer.Option(
        "--providers",
        "-p",
        metavar="NAME,...",
        help="Providers in order of priority, by full or short name: simd, opencl, cpu.",
    ),
]
ProviderOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--option",
        "-o",
        metavar="KEY=VALUE",
        help="An option for the providers that have it, or as PROVIDER.KEY=VALUE for one.",
    ),
]
Threads = Annotated[
    int, typer.Option("--threads", "-t", min=0, help="CPU threads; 0 is one for each core.")
]
NoFallback = Annotated[
    bool, typer.Option("--no-fallback", help="Refuse a model that needs an unlisted provider.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]


def short_name(provider: str) -> str:
    return provider.removesuffix(_SUFFIX)


def full_name(provider: str) -> str:
    for name in registry.names():
        if provider.lower() in (name.lower(), short_name(name).lower()):
            return name
    known = ", ".join(short_name(name).lower() for name in registry.names())
    raise InvalidArgument(f"there is no provider {provider!r}; known: {known}")


def provider_names(listed: Sequence[str] | None) -> list[str]:
    """Full names for the values of `--providers`; without any, a session's default."""
    names = [full_name(name.strip()) for entry in listed or () for name in entry.split(",")]
    for name in names:
        # A session would warn and go on, and the command would report on another provider.
        if reason := registry.unavailable_reason(name):
            raise Unsupported(f"{name} cannot run here: {reason}")
    return list(dict.fromkeys(names)) or default_names()


def assignments(entries: Iterable[str] | None, flag: str) -> dict[str, str]:
    pairs = {}
    for entry in entries or ():
        key, equals, value = entry.partition("=")
        if not (key and equals):
            raise InvalidArgument(f"{flag} takes NAME=VALUE, not {entry!r}")
        pairs[key] = value
    return pairs


def provider_requests(
    providers: Sequence[str] | None, options: Sequence[str] | None
) -> list[Request]:
    """The providers of `--providers`, each with its share of `--option`."""
    chosen: dict[str, dict[str, str]] = {name: {} for name in provider_names(providers)}
    offered = {
        name: [option.name for option in registry.find(name).accepted_options]
        for name in chosen
        if registry.contains(name)
    }
    for spelled, value in assignments(options, "--option").items():
        owner, _, key = spelled.rpartition(".")
        owners = [full_name(owner)] if owner else chosen
        takers = [name for name in owners if key in offered.get(name, ())]
        if not takers:
            known = "; ".join(
                f"{short_name(name)} has {', '.join(keys) or 'none'}"
                for name, keys in offered.items()
            )
            raise InvalidArgument(f"no chosen provider has the option {spelled!r}: {known}")
        for name in takers:
            chosen[name][key] = value
    return list(chosen.items())


def session_options(threads: int = 0, *, no_fallback: bool = False) -> SessionOptions:
    options = SessionOptions(intra_op_num_threads=threads)
    options.add_session_config_entry(DISABLE_FALLBACK, str(int(no_fallback)))
    return options


def open_session(
    model: Path, requests: Sequence[Request], threads: int = 0, *, no_fallback: bool = False
) -> InferenceSession:
    return InferenceSession(model, session_options(threads, no_fallback=no_fallback), requests)
