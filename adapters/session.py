"""onnxruntime's `InferenceSession`, over our runtime."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

from mortise.adapters.binding import IOBinding
from mortise.adapters.opening import (
    ProviderOptions,
    Providers,
    open_session,
    own_options,
    requests_of,
)
from mortise.adapters.options import DISABLE_FALLBACK, RunOptions, SessionOptions
from mortise.adapters.origin import Origin
from mortise.adapters.profiling import Profile
from mortise.adapters.values import OrtValue
from mortise.compiler.errors import InvalidArgument
from mortise.providers import ValueType, raise_if_cancelled
from mortise.providers.run_state import AmendedRun
from mortise.runtime.feeds import check_names
from mortise.runtime.loading.model import Metadata
from mortise.runtime.loading.source import Source
from mortise.runtime.partitioning.placement import Placement
from mortise.runtime.selection import Request

T = TypeVar("T")
Feeds = Mapping[str, Any]
ModelMetadata = Metadata


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as the model declares it."""

    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
        **kwargs: Any,
    ) -> None:
        """Load a model and place its nodes. Kernels are compiled by the first run.

        `providers` lists names or `(name, options)` pairs, in order of priority. The two fallback
        providers follow them, unless the config entry `session.disable_cpu_ep_fallback` is "1".
        """
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None
        self._origin = Origin(path_or_bytes)
        self._sess_options = own_options(sess_options)
        self._enable_fallback = bool(int(kwargs.get("enable_fallback", True)))
        self._begin_profile()
        self._open(path_or_bytes, self._requests(providers, provider_options))

    def _begin_profile(self) -> None:
        options = self._sess_options
        self._profile = Profile(options.profile_file_prefix) if options.enable_profiling else None

    def _requests(
        self, providers: Providers | None, provider_options: ProviderOptions | None
    ) -> list[Request]:
        return requests_of(providers, provider_options)

    def _open(self, source: Source, requests: list[Request]) -> None:
        profile = self._profile
        with profile.span("session_initialization") if profile else contextlib.nullcontext():
            self._runtime = open_session(source, self._sess_options, requests)
        self._runtime.may_hand_on &= self._enable_fallback
        self._requested = requests
        self._providers = [provider.name for provider in self._runtime.providers]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them. Several threads may call this at once."""
        if run_options is None and self._profile is None:
            return self._runtime.run(output_names, input_feed)
        return self._call(run_options, self._runtime.run, output_names, input_feed)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        outputs = self._call(run_options, self._runtime.run, output_names, input_dict_ort_values)
        return list(map(OrtValue, outputs))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], object] | None = None,
        user_data: Any = None,
        run_options: RunOptions | None = None,
    ) -> Future[list[Any]]:
        """Run on another thread, which calls `callback(outputs, user_data, error)`.

        `error` is empty after a success. The future has the same outputs, or the exception.
        """
        runtime = self._runtime
        check_names(input_feed, runtime.inputs, runtime.inputs | runtime.overridable)
        feeds = dict(input_feed)

        def report(done: Future[list[Any]]) -> None:
            if callback is not None and not done.cancelled():
                error = done.exception()
                problem = "" if error is None else f"{type(error).__name__}: {error}"
                callback([] if problem else done.result(), user_data, problem)

        call = partial(self._call, run_options, runtime.run, output_names, feeds)
        future = _background(os.getpid()).submit(contextvars.copy_context().run, call)
        future.add_done_callback(report)
        return future

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if getattr(iobinding, "_session", None) is not self:
            raise InvalidArgument("the IOBinding was made for another session")
        self._call(run_options, iobinding._run)

    def get_working_memory(self, input_feed: Feeds | IOBinding) -> dict[str, int]:
        """By provider, the bytes that `RunOptions.working_memory` needs for inputs like these.

        It runs the model once, since sizes may depend on data.
        """
        needs: dict[str, int] = {}
        with AmendedRun(memory_needs=needs):
            if isinstance(input_feed, IOBinding):
                self.run_with_iobinding(input_feed)
            else:
                self._runtime.run(None, input_feed)
        return needs

    def _call(self, options: RunOptions | None, run: Callable[..., T], *arguments: Any) -> T:
        if options is None:
            if self._profile is None:
                return run(*arguments)
            with self._profile.span("model_run"):
                return run(*arguments)
        memory = getattr(options, "working_memory", {})  # onnxruntime's own class has none.
        for name in memory:
            able = [p.name for p in self._runtime.providers if p.capabilities.external_memory]
            if name not in able:
                raise InvalidArgument(f"working memory came for {name}; only {able} take any")
        with AmendedRun(cancelled=lambda: options.terminate, working_memory=memory):
            raise_if_cancelled()
            return self._call(None, run, *arguments)

    def end_profiling(self) -> str:
        """Write the Chrome trace, and give its path; or '' if the session is not profiling."""
        path = self._profile.write() if self._profile else ""
        self._profile = None
        return path

    def get_profiling_start_time_ns(self) -> int:
        return self._profile.start_time_ns if self._profile else 0

    def get_placement(self) -> Placement:
        """Which provider runs each node and why, and how values pass between the partitions."""
        return self._runtime.placement()

    def get_inputs(self) -> list[NodeArg]:
        return _arguments(self._runtime.inputs)

    def get_outputs(self) -> list[NodeArg]:
        by_name = {argument.name: argument for argument in _arguments(self._runtime.outputs)}
        return [by_name[name] for name in self._runtime.output_names]  # A model may repeat one.

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _arguments(self._runtime.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return self._runtime.metadata

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {
            provider.name: {k: str(v) for k, v in provider.options.items() if v is not None}
            for provider in self._runtime.providers
        }

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        """Load the model again, for other providers."""
        self._open(self._origin.source(), self._requests(providers, provider_options))

    def disable_fallback(self) -> None:
        """From now on a device's fault is raised, and moves no nodes."""
        self._enable_fallback = self._runtime.may_hand_on = False

    def enable_fallback(self) -> None:
        self._enable_fallback = True
        self._runtime.may_hand_on = self._sess_options._entries.get(DISABLE_FALLBACK) != "1"

    def __getstate__(self) -> dict[str, Any]:
        """The model and what was asked for. The receiver places and compiles it for itself."""
        return {k: v for k, v in vars(self).items() if k not in ("_runtime", "_profile")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._begin_profile()
        self._open(self._origin.source(), self._requested)


def _arguments(types: Mapping[str, ValueType]) -> list[NodeArg]:
    return [NodeArg(name, str(known), list(known.shape or ())) for name, known in types.items()]


@cache
def _background(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(thread_name_prefix="mortise-run")
