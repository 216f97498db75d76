"""From the arguments of onnxruntime's `InferenceSession` to a session of ours, or of its own."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mortise.adapters import seeds
from mortise.adapters.environment import is_informative, log
from mortise.adapters.options import (
    DATA_FOLDER,
    DISABLE_FALLBACK,
    PROTECTED_CONTENT,
    SessionOptions,
)
from mortise.adapters.origin import Origin
from mortise.adapters.shapes import OutputShapes
from mortise.adapters.stock_options import hides_changes, to_stock
from mortise.adapters.store import Store
from mortise.compiler.errors import Fail, InvalidArgument
from mortise.compiler.lazy import LazyModule
from mortise.compiler.memo import memo_scope
from mortise.providers import Provider, Settings, registry, stock
from mortise.runtime.loading.source import NeedsOnnxruntime, Source
from mortise.runtime.selection import Request, create_providers, with_defaults
from mortise.runtime.session import Session
from mortise.system import host

if TYPE_CHECKING:
    from mortise.adapters import loading
else:
    loading = LazyModule("mortise.adapters.loading")

Providers = Sequence[str | Request]
ProviderOptions = Sequence[Mapping[str, object]]
Opened = tuple[Session, OutputShapes]

_CLOCK_TICK_NS = 10_000_000
"""A file's time stamp may lag behind the clock by this much."""


def requests_of(providers: Providers | None, options: ProviderOptions | None) -> list[Request]:
    if isinstance(providers, str):
        raise InvalidArgument(f"providers come as a list: [{providers!r}]")
    listed = list(providers or ())
    if listed and options and len(options) != len(listed):
        raise InvalidArgument(f"{len(options)} provider_options came for {len(listed)} providers")
    requests: list[Request] = []
    for entry, own in zip(listed, options or [{}] * len(listed), strict=False):
        match entry:
            case str(name) if isinstance(own, Mapping):
                requests.append((name, dict(own)))
            case (str(name), Mapping() as paired) if not options:
                requests.append((name, dict(paired)))
            case _:
                raise InvalidArgument(
                    "a provider is a name, with a dict if there are provider_options, or else a "
                    f"(name, options) pair, not {(entry, own) if options else entry!r}"
                )
    return requests


def stock_opener(
    options: SessionOptions,
    providers: Any,
    provider_options: Any,
    keywords: Mapping[str, Any],
    source: Callable[[], Source],
    stock_options: Any = None,
    *,
    spare: bool = False,
) -> Callable[[], Any]:
    """What opens a real onnxruntime session with these arguments, less our own providers.

    A `spare` one only takes the calls that our runtime cannot, so it writes no files.
    """
    with contextlib.suppress(InvalidArgument, TypeError):  # Else onnxruntime judges the list.
        requests = requests_of(providers, provider_options)
        theirs = [r for r in requests if r[0] == stock.CPU or not registry.contains(r[0])]
        providers, provider_options = theirs or None, None

    def opener() -> Any:
        given = stock_options or to_stock(options)
        if spare:
            given.enable_profiling, given.optimized_model_filepath = False, ""
        return stock.open_session(source(), given, providers, provider_options, **keywords)

    return opener


class Opener:
    """Opens our runtime: from a stored session if one serves, and else from the model."""

    def __init__(
        self,
        source: Source,
        options: SessionOptions,
        providers: Sequence[Provider],
        opaque_options: Any = None,
        seeded: bool = False,
    ) -> None:
        """`opaque_options` are onnxruntime's, of which `options` may be only a part."""
        self._source, self._options, self._providers = source, options, providers
        self._opaque_options, self._seeded = opaque_options, seeded
        self._may_fall_back = options._entries.get(DISABLE_FALLBACK) != "1"
        # As with onnxruntime, the caller may reuse this memory once the session is open.
        for supplied in (options._external_values, options._external_files):
            supplied.update({name: array.copy() for name, array in supplied.items()})
        self.store = Store(source, options, providers, is_opaque=opaque_options is not None)

    def restored(self) -> Opened | None:
        opened: Opened | None = self.store.restore(seeded=self._seeded)
        if opened is not None:
            opened[0].may_hand_on = self._may_fall_back
            self._announce(opened[0])
        return opened

    def for_later(self, origin: Origin) -> Callable[[], Opened]:
        """Loads the model as it is now, whatever becomes of the working folder, or raises."""
        now, entries = time.time_ns(), self._options._entries
        if folder := entries.get(DATA_FOLDER):
            entries[DATA_FOLDER] = os.path.abspath(folder)

        def load() -> Opened:
            self._source = origin.source()
            opened = self.loaded(unchanged_since_ns=now)
            origin.source()
            return opened

        return load

    @memo_scope()
    def loaded(self, unchanged_since_ns: float = math.inf) -> Opened:
        options, opaque = self._options, self._opaque_options
        model = loading.load_with_options(self._source, options)
        for location, stamp in model.data_files.items():
            if stamp.changed_ns > unchanged_since_ns - _CLOCK_TICK_NS:
                raise Fail(f"the model's data in {location!r} has changed since it was opened")
        unseeded = seeds.unseeded_nodes(model.graph)
        if opaque is not None and self._may_fall_back and hides_changes(opaque, model):
            raise NeedsOnnxruntime(
                "its SessionOptions change the model in a way that Mortise cannot read back; "
                "make them after mortise.install()"
            )
        self.store.note_loaded(model.data_files, needs_seeds=bool(unseeded))
        if unseeded and self._seeded:
            seeds.follow_onnxruntime(unseeded)
            self.store.give_up("its random operators follow onnxruntime's seed")
        loading.apply_overrides(model, options)
        shapes = OutputShapes(model, options._libraries)
        session = Session(model, self._providers, may_fall_back=self._may_fall_back)
        self._announce(session)
        return session, shapes

    def _announce(self, session: Session) -> None:
        if is_informative(self._options.log_severity_level):
            log(self._options.logid, f"placement:\n{session.placement()}")


def providers_for(options: SessionOptions, requests: Sequence[Request]) -> list[Provider]:
    if options.intra_op_num_threads < 0:
        raise InvalidArgument(f"intra_op_num_threads is {options.intra_op_num_threads}")
    settings = Settings(
        threads=options.intra_op_num_threads or host.usable_cores(),
        optimize=options.graph_optimization_level != 0,
        custom_op_libraries=tuple(options._libraries),
        keep_host_arenas=options.enable_cpu_mem_arena,
    )
    may_fall_back = options._entries.get(DISABLE_FALLBACK) != "1"
    protected = options._entries.get(PROTECTED_CONTENT) == "1"
    listed = with_defaults(requests)
    return create_providers(listed, settings, may_fall_back=may_fall_back, protected=protected)
