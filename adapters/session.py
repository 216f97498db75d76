"""onnxruntime's `InferenceSession`, over our runtime."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mortise.adapters.options import DISABLE_FALLBACK, RunOptions, SessionOptions
from mortise.compiler.errors import InvalidArgument
from mortise.providers import Settings, ValueType, raise_if_cancelled, registry
from mortise.providers.host import usable_cores
from mortise.providers.run_state import RunState, current_run
from mortise.runtime.loading.model import Metadata, load
from mortise.runtime.loading.source import Source
from mortise.runtime.partitioning.placement import Placement
from mortise.runtime.selection import Request, create_providers, default_names
from mortise.runtime.session import Session

Providers = Sequence[str | Request]


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as the model declares it."""

    name: str
    type: str
    shape: list[int | str | None]


def get_available_providers() -> list[str]:
    """The providers that can run here, best first."""
    return registry.available()


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, object]] | None = None,
    ) -> None:
        """Load a model and place its nodes. Kernels are compiled by the first run.

        `providers` lists names or `(name, options)` pairs, in order of priority. The two fallback
        providers follow them, unless the config entry `session.disable_cpu_ep_fallback` is "1".
        """
        self._model_path = (
            os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        )
        self._source = path_or_bytes
        self._sess_options = sess_options or SessionOptions()
        self._open(providers, provider_options)

    def _open(
        self, providers: Providers | None, provider_options: Sequence[Mapping[str, object]] | None
    ) -> None:
        options = self._sess_options
        if options.intra_op_num_threads < 0:
            raise InvalidArgument(f"intra_op_num_threads is {options.intra_op_num_threads}")
        settings = Settings(
            options.intra_op_num_threads or usable_cores(), options.graph_optimization_level != 0
        )
        may_fall_back = options._entries.get(DISABLE_FALLBACK) != "1"
        requests = _requests(providers, provider_options)
        created = create_providers(requests, settings, may_fall_back=may_fall_back)
        self._session = Session(load(self._source), created, may_fall_back=may_fall_back)
        self._providers = [provider.name for provider in created]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them. Several threads may call this at once."""
        if run_options is None:
            return self._session.run(output_names, input_feed)
        token = current_run.set(RunState(cancelled=lambda: run_options.terminate))
        try:
            raise_if_cancelled()
            return self._session.run(output_names, input_feed)
        finally:
            current_run.reset(token)

    def get_placement(self) -> Placement:
        """Which provider runs each node and why, and how values pass between the partitions."""
        return self._session.placement()

    def get_inputs(self) -> list[NodeArg]:
        return _arguments(self._session.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _arguments(self._session.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _arguments(self._session.overridable)

    def get_modelmeta(self) -> Metadata:
        return self._session.metadata

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {
            provider.name: {
                k: str(value) for k, value in provider.options.items() if value is not None
            }
            for provider in self._session.providers
        }

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, object]] | None = None,
    ) -> None:
        """Load the model again, for other providers."""
        self._open(providers, provider_options)


def _arguments(types: Mapping[str, ValueType]) -> list[NodeArg]:
    return [NodeArg(name, str(known), list(known.shape or ())) for name, known in types.items()]


def _requests(
    providers: Providers | None, options: Sequence[Mapping[str, object]] | None
) -> list[Request]:
    if isinstance(providers, str):
        raise InvalidArgument(f"providers come as a list: [{providers!r}]")
    listed = list(providers or default_names())
    if options and len(options) != len(listed):
        raise InvalidArgument(f"{len(options)} provider_options came for {len(listed)} providers")
    requests: list[Request] = []
    for entry, own in zip(listed, options or [{}] * len(listed), strict=True):
        match entry:
            case str(name):
                requests.append((name, own))
            case (str(name), Mapping() as paired) if not options:
                requests.append((name, paired))
            case _:
                raise InvalidArgument(
                    f"a provider is a name, or without provider_options a (name, options) pair, "
                    f"not {entry!r}"
                )
    return requests
