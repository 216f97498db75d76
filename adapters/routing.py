"""Decides whether our runtime or a real onnxruntime session takes a model, and each of its runs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from mortise.adapters import delegation, opening, seeds
from mortise.adapters.delegation import Delegate
from mortise.adapters.opening import ProviderOptions, Providers
from mortise.adapters.options import (
    COMPILE_IN_BACKGROUND,
    DISABLE_FALLBACK,
    PROTECTED_CONTENT,
    REQUIRE_COMPILED_MODEL,
    RunOptions,
    SessionOptions,
    asks_to_shrink,
)
from mortise.adapters.origin import Origin
from mortise.adapters.profiling import Profile
from mortise.adapters.stock_options import has_adapters, is_opaque, own_options
from mortise.adapters.store import Store
from mortise.adapters.values import OrtValue
from mortise.compiler.errors import Fail, InvalidArgument, Unsupported
from mortise.providers import raise_if_cancelled, registry, stock
from mortise.providers.run_state import AmendedRun
from mortise.runtime.loading.source import NeedsOnnxruntime, Source
from mortise.runtime.selection import Request, warn_caller
from mortise.runtime.stored.saver import Saver

if TYPE_CHECKING:
    from mortise.adapters.background import Background

T = TypeVar("T")
Feeds = Mapping[str, Any]

_COMPILING = "Mortise is compiling it in the background"

on_open: list[Callable[[Any], object]] = []
on_first_run: list[Callable[[Any], object]] = []
"""For `mortise exec`, which reports on sessions that it does not make."""


class RoutedSession:
    """What `InferenceSession` and `IOBinding` are both built on."""

    _value_type: ClassVar[type[OrtValue]] = OrtValue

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
        self._model_bytes = None if is_path else path_or_bytes
        self._origin = Origin(path_or_bytes)
        self._sess_options = own_options(sess_options)
        self._stock_options = None if isinstance(sess_options, SessionOptions) else sess_options
        self._enable_fallback = bool(int(kwargs.get("enable_fallback", True)))
        self._keywords = kwargs
        self._begin_profile()
        self._open(path_or_bytes, providers, provider_options)

    def _begin_profile(self) -> None:
        options = self._sess_options
        self._profile = Profile(options.profile_file_prefix) if options.enable_profiling else None

    def _open(
        self, source: Source, providers: Providers | None, options: ProviderOptions | None
    ) -> None:
        title = "a model in memory" if self._model_path is None else repr(str(self._model_path))
        opener = partial(
            opening.stock_opener, self._sess_options, providers, options, self._keywords
        )
        whole = Delegate(title, self._sess_options, opener(lambda: source, self._stock_options))
        spare = Delegate(title, self._sess_options, opener(self._origin.source, spare=True))
        self._background: Background | None = None
        try:
            reason = self._open_ours(source, opening.requests_of(providers, options), whole)
        except NeedsOnnxruntime as need:
            if not self._may_fall_back:
                raise
            reason = str(need)
        except Exception as error:
            # Options that we cannot read may hold what is missing, such as custom operators.
            self._try_stock(error, whole.session, needed=is_opaque(self._stock_options))
            reason = f"Mortise cannot open it: {error}"
        if reason is None:
            self._use_ours(spare)
        else:
            self._require_unprotected(reason)
            if self._sess_options._entries.get(REQUIRE_COMPILED_MODEL) == "1":
                raise Fail(f"{REQUIRE_COMPILED_MODEL} is set, and none is used: {reason}")
            stock_session = whole.session() if self._background else whole.because(reason)
            self._providers = stock_session.get_providers()
            self._delegate, self._profile, self._spare = whole, None, spare
            vars(self).pop("_runtime", None)
            self._saver: Saver | None = None
            self._found_in: str | None = None
        self._reason = reason
        """Why onnxruntime runs the whole model; None if our runtime does."""
        self._requested = providers, options
        self._has_run = self._is_plain = False
        for observer in on_open:
            observer(self)

    def _use_ours(self, spare: Delegate) -> None:
        self._runtime.may_hand_on &= self._enable_fallback
        self._providers = [provider.name for provider in self._runtime.providers]
        self._delegate = spare

    def _open_ours(self, source: Source, requests: list[Request], whole: Delegate) -> str | None:
        """Open our runtime, or say why onnxruntime has to have the model."""
        options = self._sess_options
        unimplemented = delegation.reason_in_options(options, self._keywords)
        is_foreign = not all(registry.contains(name) for name, _ in requests)
        first = delegation.first_choice(requests) if unimplemented or is_foreign else None
        if first is not None and not registry.contains(first):
            return f"{first} is available, and is onnxruntime's own"
        if unimplemented:
            if first is None and (self._may_fall_back or options.has_providers()):
                return unimplemented
            # The caller insists on our providers, so onnxruntime may at most write its files.
            if self._may_fall_back:
                whole.session()
            else:
                warn_caller(f"with fallback disabled, this is ignored: {unimplemented}")
        opaque = self._stock_options if is_opaque(self._stock_options) else None
        profile = self._profile
        with profile.span("session_initialization") if profile else contextlib.nullcontext():
            providers = opening.providers_for(options, self._in_order(requests))
            opener = opening.Opener(source, options, providers, opaque, self._is_seeded())
            opened = opener.restored()
            if opened is None and self._may_start_on(whole):
                self._begin_background(opener)
                return _COMPILING
            self._take(opened or opener.loaded(), opener.store)
        return None

    def _take(self, opened: opening.Opened, store: Store) -> None:
        self._runtime, self._shapes = opened
        self._found_in, recipe = store.found_in, store.recipe
        self._saver = Saver(self, recipe, *opened) if recipe and store.uses_cache else None

    def _may_start_on(self, whole: Delegate) -> bool:
        """Whether onnxruntime is to answer, and can, until the model has been compiled."""
        default = os.environ.get("MORTISE_COMPILE_IN_BACKGROUND")
        asked = self._sess_options._entries.get(COMPILE_IN_BACKGROUND, default)
        if asked == "1" and self._may_fall_back and self._profile is None:
            with contextlib.suppress(Exception):  # Mortise may run what onnxruntime cannot.
                return whole.session() is not None
        return False

    def _begin_background(self, opener: opening.Opener) -> None:
        from mortise.adapters.background import Background

        self._background = Background(opener.for_later(self._origin), self._switch)
        self._store = opener.store

    def _switch(self, background: Background, outcome: opening.Opened | Exception) -> None:
        if background is not self._background:  # The session has been opened again.
            return
        if isinstance(outcome, Exception):
            self._reason = f"Mortise cannot run it: {outcome}"
        elif registry.FALLBACKS[1] in outcome[0].first_providers:
            self._reason = (
                f"Mortise would run some of its nodes on the slow {registry.FALLBACKS[1]}"
            )
        else:
            self._take(outcome, self._store)
            self._reason = None  # Before the delegate goes, since other threads may be running.
            self._use_ours(self._spare)
            self._note_run()
        self._background = None
        if self._reason is not None:
            self._delegate.because(self._reason)

    def _finish_compiling(self) -> None:
        """For what has to stay with one runtime, such as an `IOBinding`."""
        if background := self._background:
            background.work()

    def _in_order(self, requests: list[Request]) -> list[Request]:
        return requests

    def _is_seeded(self) -> bool:
        return seeds.was_set

    def _is_worth_retrying(self, error: Exception) -> bool:
        """Whether onnxruntime gets whatever raised this. The takeover says yes far more often."""
        return False

    @property
    def _may_fall_back(self) -> bool:
        entries = self._sess_options._entries
        return "1" not in (entries.get(DISABLE_FALLBACK), entries.get(PROTECTED_CONTENT))

    def _require_unprotected(self, reason: str) -> None:
        if self._sess_options._entries.get(PROTECTED_CONTENT) == "1":
            raise Unsupported(f"the content is protected, so onnxruntime cannot have it: {reason}")

    def _stock_session(self, reason: str) -> Any:
        self._require_unprotected(reason)
        return self._delegate.because(self._reason or reason)

    def _try_stock(
        self,
        error: Exception,
        attempt: Callable[[], T],
        *,
        needed: bool = False,
    ) -> T:
        """After our error, try onnxruntime if an argument `needed` it, or if that may help."""
        if not (self._may_fall_back and (needed or self._is_worth_retrying(error))):
            raise error
        try:
            return attempt()
        except Exception as theirs:
            raise delegation.refused_by_both(error, theirs) from error

    def _run_anywhere(
        self, method: str, names: Sequence[str] | None, feeds: Feeds, options: RunOptions | None
    ) -> list[Any]:
        delegate = self._delegate
        if (background := self._background) and self._reason == _COMPILING:
            outputs = self._run_stock(delegate.session(), method, names, feeds, options)
            background.offer(feeds)
            return outputs
        if reason := self._reason_for_run(options):
            return self._run_stock(self._stock_session(reason), method, names, feeds, options)
        try:
            return self._call(options, self._runtime.run, names, feeds)
        except Exception as error:
            return self._run_again(error, method, names, feeds, options)

    def _reason_for_run(self, options: RunOptions | None) -> str | None:
        if self._reason is not None or options is None:
            return self._reason
        # An adapter's parameters override initializers, so other models need not be asked about.
        if self._runtime.overridable and has_adapters(options):
            return "Mortise does not implement LoRA adapters"
        return None

    def _run_again(
        self,
        error: Exception,
        method: str,
        names: Sequence[str] | None,
        feeds: Feeds,
        options: RunOptions | None,
    ) -> list[Any]:
        if (options is not None and options.terminate) or not isinstance(feeds, Mapping):
            raise error
        needed = any(map(stock.is_beyond_us, feeds.values()))
        outputs = self._try_stock(
            error,
            lambda: self._run_stock(self._delegate.session(), method, names, feeds, options),
            needed=needed,
        )
        self._note_failure(error, needed=needed)
        return outputs

    def _note_failure(self, error: Exception, *, needed: bool) -> None:
        """onnxruntime has done what our runtime failed to."""
        self._delegate.log_failure(error)

    @staticmethod
    def _run_stock(
        session: Any, method: str, names: Sequence[str] | None, feeds: Feeds, options: Any
    ) -> list[Any]:
        given = delegation.stock_feeds(feeds, as_values=method != "run")
        outputs: list[Any] = getattr(session, method)(names, given, options)
        return outputs

    def _call(self, options: RunOptions | None, run: Callable[..., T], *arguments: Any) -> T:
        if options is None:
            if self._is_plain:
                return run(*arguments)
            with self._profile.span("model_run") if self._profile else contextlib.nullcontext():
                result = run(*arguments)
            self._note_run()
            return result
        memory = getattr(options, "working_memory", {})  # onnxruntime's own class has none.
        for name in memory:
            able = [p.name for p in self._runtime.providers if p.capabilities.external_memory]
            if name not in able:
                raise InvalidArgument(f"working memory came for {name}; only {able} take any")
        shrinks = asks_to_shrink(options)
        with AmendedRun(
            cancelled=lambda: options.terminate, working_memory=memory, shrinks_arenas=shrinks
        ):
            raise_if_cancelled()
            return self._call(None, run, *arguments)

    def _note_run(self) -> None:
        """From now on, a run without options or a profile goes straight to our runtime."""
        is_first, self._has_run = not self._has_run, True
        self._is_plain = self._profile is None and self._reason is None
        if is_first and self._saver:
            self._saver.start(is_stored=self._found_in is not None)
        for observer in on_first_run if is_first else ():
            observer(self)
