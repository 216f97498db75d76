"""The options that choose a model's providers, and the session that they describe."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from mortise.adapters.options import DISABLE_FALLBACK, SessionOptions
from mortise.adapters.session import InferenceSession
from mortise.adapters.store import CACHE_SESSIONS
from mortise.cli.shared.display import printable, say, working
from mortise.compiler.errors import InvalidArgument, Unsupported
from mortise.providers import registry
from mortise.runtime.selection import Request, default_names

_SUFFIX = "ExecutionProvider"
_NEXT_ASSIGNMENT = re.compile(r",(?=[^,=/\\]+=)")


def model_file(path: Path | None) -> Path | None:
    """The path itself, or for a folder, the one model in it."""
    if path is None or not path.is_dir():
        return path
    # Repositories of models keep theirs at the top, or in a folder such as `onnx`.
    found = sorted(path.glob("*.onnx")) or sorted(path.glob("*/*.onnx"))
    if len(found) != 1:
        names = ", ".join(str(file.relative_to(path)) for file in found)
        problem = f"several models; name one of them: {names}" if found else "no .onnx file"
        raise InvalidArgument(f"the folder {str(path)!r} holds {problem}")
    say(printable(f"Using the model {found[0]}"), err=True)
    return found[0]


Model = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL", help="An ONNX file, or a folder with one.", callback=model_file
    ),
]
Providers = Annotated[
    list[str] | None,
    typer.Option(
        "--providers",
        "-p",
        metavar="NAME,...",
        help="Providers in order of priority: simd and opencl are Mortise's, and cpu is "
        "onnxruntime's. A provider's options may follow its name, as in simd,isa=avx2.",
    ),
]
ProviderOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--option",
        "-o",
        metavar="KEY=VALUE",
        help="Set an option on every provider that has it, or on one with PROVIDER.KEY=VALUE.",
    ),
]
Threads = Annotated[
    int, typer.Option("--threads", "-t", min=0, help="CPU threads to use; 0 means one per core.")
]
NoFallback = Annotated[
    bool, typer.Option("--no-fallback", help="Fail if a node needs an unlisted provider.")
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


def assignments(entries: Iterable[str] | None, flag: str) -> dict[str, str]:
    """An entry may hold several, with commas between. Other commas belong to a value."""
    pairs = {}
    for entry in (part for text in entries or () for part in _NEXT_ASSIGNMENT.split(text)):
        key, equals, value = entry.partition("=")
        if not (key and equals):
            raise InvalidArgument(f"{flag} takes NAME=VALUE, not {entry!r}")
        pairs[key.strip()] = value.strip()
    return pairs


def provider_requests(
    providers: Sequence[str] | None, options: Sequence[str] | None
) -> list[Request]:
    """The providers of `--providers`, or a session's default, each with its options."""
    (requests,) = requests_per_session([",".join(providers)] if providers else None, options)
    return requests


def requests_per_session(
    providers: Sequence[str] | None, options: Sequence[str] | None
) -> list[list[Request]]:
    """Like `provider_requests`, but each `--providers` gives the providers of its own session."""
    lists = [_parse_providers(entry) for entry in providers or ()]
    lists = lists or [{name: {} for name in default_names()}]
    shared = _options_by_provider(options, [name for listed in lists for name in listed])
    return [[(name, shared[name] | own) for name, own in listed.items()] for listed in lists]


def cpu_and_default() -> list[str]:
    """Two values of `--providers`: onnxruntime's CPU provider, and Mortise's default ones."""
    return [registry.FALLBACKS[0], ",".join(default_names())]


def nodes_by_provider(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{n} on {short_name(name)}" for name, n in counts.items()) or "none"


def title_of(requests: Sequence[Request]) -> str:
    """The providers and their options, spelled as `--providers` takes them."""
    return ",".join(
        word
        for name, own in requests
        for word in (short_name(name), *(f"{key}={value}" for key, value in own.items()))
    )


def _parse_providers(entry: str) -> dict[str, dict[str, str]]:
    listed: dict[str, dict[str, str]] = {}
    for word in map(str.strip, entry.split(",")):
        if "=" in word and listed:
            name = next(reversed(listed))
            listed[name] |= (_spelled(name, *x) for x in assignments([word], "--providers").items())
            continue
        name = full_name(word)
        # A session would warn and go on, and the command would report on another provider.
        if reason := registry.unavailable_reason(name):
            raise Unsupported(f"{name} cannot run here: {reason}")
        listed[name] = listed.pop(name, {})
    return listed


def _options_by_provider(
    options: Sequence[str] | None, names: Sequence[str]
) -> dict[str, dict[str, str]]:
    chosen: dict[str, dict[str, str]] = {name: {} for name in names}
    installed = filter(registry.contains, chosen)
    offered = {n: [option.name for option in registry.find(n).accepted_options] for n in installed}
    for spelled, value in assignments(options, "--option").items():
        owner, _, key = spelled.rpartition(".")
        owners = [full_name(owner)] if owner else chosen
        accepting = [n for n in owners if key.lower() in map(str.lower, offered.get(n, ()))]
        if not accepting:
            known = "; ".join(
                f"{short_name(name)} has {', '.join(keys) or 'none'}"
                for name, keys in offered.items()
            )
            raise InvalidArgument(f"no chosen provider has the option {spelled!r}: {known}")
        for name in accepting:
            chosen[name].update([_spelled(name, key, value)])
    return chosen


def _spelled(provider: str, key: str, value: str) -> tuple[str, str]:
    """An option and its value as the provider writes them, if only their case differs."""
    for option in registry.find(provider).accepted_options:
        if option.name.lower() == key.lower():
            choices = {choice.lower(): choice for choice in option.choices}
            return option.name, choices.get(value.lower(), value)
    return key, value


def ignore_preferred_providers() -> None:
    """Unset MORTISE_PROVIDERS, which would put other providers ahead of a list such as `cpu`."""
    os.environ.pop("MORTISE_PROVIDERS", None)


def open_session(
    model: Path,
    requests: Sequence[Request],
    threads: int = 0,
    *,
    no_fallback: bool = False,
    is_cached: bool = False,
) -> InferenceSession:
    ignore_preferred_providers()
    if not is_cached:  # Writing a session would disturb the timings.
        os.environ[CACHE_SESSIONS] = "0"
    options = SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry(DISABLE_FALLBACK, str(int(no_fallback)))
    with working(f"loading {model.name}"):
        session = InferenceSession(model, options, requests)
    if session._reason is not None:  # The command would report onnxruntime's work as ours.
        advice = "; give the .onnx file that it was made from" * (".ort" in session._reason)
        raise Unsupported(f"Mortise's providers cannot run the model: {session._reason}{advice}")
    return session
