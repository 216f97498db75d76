"""onnxruntime's `InferenceSession`, over our runtime or else over a real onnxruntime session."""

from __future__ import annotations

import contextvars
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, ClassVar

from mortise.adapters.binding import IOBinding
from mortise.adapters.metadata import ModelMetadata, NodeArg
from mortise.adapters.opening import ProviderOptions, Providers
from mortise.adapters.options import (
    DISABLE_FALLBACK,
    REQUIRE_COMPILED_MODEL,
    RunOptions,
    SessionOptions,
)
from mortise.adapters.routing import Feeds, RoutedSession
from mortise.adapters.shapes import declared_shape
from mortise.adapters.stock_options import is_opaque, own_options
from mortise.adapters.values import OrtValue, is_stock_device
from mortise.compiler.errors import InvalidArgument, Unsupported
from mortise.compiler.lazy import LazyModule
from mortise.providers import ValueType, stock
from mortise.providers.run_state import AmendedRun
from mortise.runtime.feeds import check_names

if TYPE_CHECKING:
    from concurrent import futures

    from mortise.adapters.examples import Example
    from mortise.runtime.partitioning.placement import Placement
else:
    futures = LazyModule("concurrent.futures")

_NOT_PICKLED = (
    "_runtime",
    "_saver",
    "_background",
    "_store",
    "_spare",
    "_shapes",
    "_delegate",
    "_profile",
    "_stock_options",
)


class _NativeSession:
    """For onnxruntime's own `IOBinding`, and programs that reach in. Subclasses may set it."""

    def __get__(self, session: InferenceSession | None, kind: type) -> Any:
        if session is None:
            return self
        return session._stock_session("the program uses onnxruntime's native session")._sess


class InferenceSession(RoutedSession):
    _argument_type: ClassVar[type[NodeArg]] = NodeArg

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them. Several threads may call this at once."""
        if run_options is None and self._is_plain:
            try:
                return self._runtime.run(output_names, input_feed)
            except Exception as error:
                return self._run_again(error, "run", output_names, input_feed, None)
        return self._run_anywhere("run", output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        outputs = self._run_anywhere(
            "run_with_ort_values", output_names, input_dict_ort_values, run_options
        )
        return [y if stock.is_value(y) else self._value_type(y) for y in outputs]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], object] | None = None,
        user_data: Any = None,
        run_options: RunOptions | None = None,
    ) -> futures.Future[list[Any]]:
        """Run on another thread, which calls `callback(outputs, user_data, error)`.

        `error` is empty after a success. The future has the same outputs, or the exception.
        """
        if self._reason is None:
            runtime = self._runtime
            check_names(input_feed, runtime.inputs, runtime.inputs | runtime.overridable)
        feeds = dict(input_feed)

        def report(done: futures.Future[list[Any]]) -> None:
            if callback is not None and not done.cancelled():
                error = done.exception()
                problem = "" if error is None else f"{type(error).__name__}: {error}"
                callback([] if problem else done.result(), user_data, problem)

        call = partial(self._run_anywhere, "run", output_names, feeds, run_options)
        future = _background(os.getpid()).submit(contextvars.copy_context().run, call)
        future.add_done_callback(report)
        return future

    def warm_up(self, *examples: Example) -> None:
        """Compile now, so that no request has to wait for it. The model runs once for each example.

        An example gives arrays or shapes for inputs, and lengths for named dimensions. All else is
        made up, at sizes whose code serves as many others as it can.
        """
        from mortise.adapters.examples import run_examples

        run = partial(self._run_anywhere, "run", None, options=None)
        optional = [x.name for x in InferenceSession.get_overridable_initializers(self)]
        run_examples(run, InferenceSession.get_inputs(self), examples, optional)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if not isinstance(iobinding, IOBinding):
            session = self._stock_session("the IOBinding is onnxruntime's own")
            session.run_with_iobinding(iobinding, run_options)
        elif iobinding._session is not self:
            raise InvalidArgument("the IOBinding was made for another session")
        else:
            iobinding._run(run_options)

    def get_working_memory(self, input_feed: Feeds | IOBinding) -> dict[str, int]:
        """By provider, the bytes that `RunOptions.working_memory` needs for inputs like these.

        It runs the model once, since sizes may depend on data.
        """
        self._finish_compiling()
        needs: dict[str, int] = {}
        with AmendedRun(memory_needs=needs):
            if isinstance(input_feed, IOBinding):
                InferenceSession.run_with_iobinding(self, input_feed)
            else:
                self._run_anywhere("run", None, input_feed, None)
        return needs

    def end_profiling(self) -> str:
        """Write the Chrome trace, and give its path; or '' if the session is not profiling."""
        if self._reason is not None:
            return str(self._delegate.session().end_profiling())
        path = self._profile.write() if self._profile else ""
        self._profile = None
        return path

    def get_profiling_start_time_ns(self) -> int:
        if self._reason is not None:
            return int(self._delegate.session().get_profiling_start_time_ns())
        return self._profile.start_time_ns if self._profile else 0

    def get_placement(self) -> Placement:
        """Which provider runs each node and why, and how values pass between the partitions."""
        if self._reason is not None:
            return self._delegate.placement(self._reason)
        return self._runtime.placement()

    def get_compile_counts(self) -> dict[str, int]:
        """How often a stage was compiled, and how often one ran on code that the session had."""
        counts = [] if self._reason else [provider.counts for provider in self._runtime.providers]
        compilations = sum(x.compilations for x in counts)
        hits = max(sum(x.runs for x in counts) - compilations, 0)
        return {"compilations": compilations, "cache_hits": hits}

    def get_compiled_model_path(self) -> str | None:
        """The file that the session was mapped from, perhaps one of the cache's, or else None."""
        return self._found_in

    def get_inputs(self) -> list[NodeArg]:
        if self._reason is not None:
            return self._copied(self._delegate.session().get_inputs())
        return self._declared(self._runtime.inputs)

    def get_outputs(self) -> list[NodeArg]:
        if self._reason is not None:
            return self._copied(self._delegate.session().get_outputs())
        types, infer = self._runtime.outputs, self._shapes.of
        return [
            self._argument_type._inferred(name, str(types[name]), partial(infer, name))
            for name in self._runtime.output_names  # A model may repeat one.
        ]

    def get_overridable_initializers(self) -> list[NodeArg]:
        if self._reason is not None:
            return self._copied(self._delegate.session().get_overridable_initializers())
        return self._declared(self._runtime.overridable)

    def _declared(self, types: Mapping[str, ValueType]) -> list[NodeArg]:
        return [self._argument_type(name, str(t), declared_shape(t)) for name, t in types.items()]

    def _copied(self, arguments: Sequence[Any]) -> list[NodeArg]:
        return [self._argument_type(x.name, x.type, x.shape) for x in arguments]

    def get_modelmeta(self) -> ModelMetadata:
        return self._runtime.metadata if self._reason is None else self._delegate.metadata()

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        if self._reason is not None:  # After a provider's failure, it changes them by itself.
            return list(self._delegate.session().get_providers())
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        if self._reason is not None:
            return dict(self._delegate.session().get_provider_options())
        return {
            provider.name: {k: str(v) for k, v in provider.options.items() if v is not None}
            for provider in self._runtime.providers
        }

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        """Load the model again, for other providers."""
        self._open(self._origin.source(), providers, provider_options)

    def disable_fallback(self) -> None:
        """From now on a device's fault is raised, and moves no nodes."""
        self._enable_fallback = self._keywords["enable_fallback"] = False
        if self._reason is None:
            self._runtime.may_hand_on = False
        else:
            self._delegate.session().disable_fallback()

    def enable_fallback(self) -> None:
        self._enable_fallback = self._keywords["enable_fallback"] = True
        if self._reason is None:
            self._runtime.may_hand_on = self._sess_options._entries.get(DISABLE_FALLBACK) != "1"
        else:
            self._delegate.session().enable_fallback()

    # A real onnxruntime session of the same model answers the rest of its API.

    def _ask_stock(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        session = self._stock_session(f"Mortise does not implement {method}")
        return getattr(session, method)(*arguments, **keywords)

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> Any:
        arguments = shape, element_type, device_type, device_id, vendor_id
        if device_type != "cpu" and not is_stock_device(device_type):
            self._finish_compiling()
        if self._reason is None and not is_stock_device(device_type):
            return self._value_type.ortvalue_from_shape_and_type(*arguments)
        return self._ask_stock("create_ortvalue_from_shape_and_type", *arguments)

    def get_input_epdevices(self) -> Any:
        return self._ask_stock("get_input_epdevices")

    def get_input_memory_infos(self) -> Any:
        return self._ask_stock("get_input_memory_infos")

    def get_output_memory_infos(self) -> Any:
        return self._ask_stock("get_output_memory_infos")

    def get_provider_graph_assignment_info(self) -> Any:
        return self._ask_stock("get_provider_graph_assignment_info")

    def get_tuning_results(self) -> Any:
        return self._ask_stock("get_tuning_results")

    def set_tuning_results(self, results: Any, *, error_on_invalid: bool = False) -> None:
        self._ask_stock("set_tuning_results", results, error_on_invalid=error_on_invalid)

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        self._ask_stock("set_ep_dynamic_options", options)

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        self._ask_stock("release_captured_graph", graph_annotation_id)

    def run_with_ortvaluevector(
        self,
        run_options: Any,
        feed_names: Sequence[str],
        feeds: Any,
        fetch_names: Sequence[str],
        fetches: Any,
        fetch_devices: Any,
    ) -> None:
        arguments = run_options, feed_names, feeds, fetch_names, fetches, fetch_devices
        self._ask_stock("run_with_ortvaluevector", *arguments)

    _sess = _NativeSession()

    def __getstate__(self) -> dict[str, Any]:
        """The model and what was asked for. The receiver places and compiles it for itself."""
        if self._reason is not None and is_opaque(self._stock_options):
            raise Unsupported("the session cannot be pickled, since its options cannot be read")
        return {k: v for k, v in vars(self).items() if k not in _NOT_PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _stock_options=None)
        self._sess_options = own_options(self._sess_options)
        # A model whose external data has come along is no longer the one that was compiled.
        self._sess_options._entries.pop(REQUIRE_COMPILED_MODEL, None)
        self._begin_profile()
        self._open(self._origin.source(), *self._requested)


@cache
def _background(process: int) -> futures.ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    return futures.ThreadPoolExecutor(thread_name_prefix="mortise-run")
