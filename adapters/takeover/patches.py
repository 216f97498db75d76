"""The changes that `install` makes to onnxruntime's classes."""

import threading
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any
from weakref import WeakValueDictionary

from onnxruntime.capi import onnxruntime_inference_collection as stock_classes
from onnxruntime.capi import onnxruntime_pybind11_state as native

from mortise.adapters.options import SessionOptions
from mortise.adapters.session import InferenceSession
from mortise.adapters.stock_options import twins
from mortise.adapters.takeover.session import IOBinding, TakeoverSession
from mortise.adapters.values import OrtValue
from mortise.providers.stock import CPU, STAYS_STOCK
from mortise.runtime.selection import Request

StockSession, StockBase = stock_classes.InferenceSession, stock_classes.Session

_lock = threading.RLock()
_ahead: list[Request] = []
_originals: dict[tuple[type, str], Any] = {}
_mixtures: dict[tuple[type, type], type] = {}
_taken_over: WeakValueDictionary[int, Any] = WeakValueDictionary()


class TakenOver(StockBase, InferenceSession):  # type: ignore[misc, valid-type]
    """After `install`, the base of `onnxruntime.InferenceSession`.

    An instance that holds a session of ours passes every call on to it. The others are stock.
    """

    _mortise: TakeoverSession | None = None

    @wraps(StockBase.run)
    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        if self._mortise is None:
            return StockBase.run(self, output_names, input_feed, run_options)
        return self._mortise.run(output_names, input_feed, run_options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._mortise is None or type(self).__reduce__ is not object.__reduce__:
            return super().__reduce_ex__(protocol)
        # The receiver may not have called `install`.
        return _empty_session, (getattr(self, "_unmixed", type(self)),), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)


class _Attribute:
    """A private attribute of a stock session, or a method that only ours has."""

    def __init__(self, name: str, read: Callable[[TakeoverSession], Any] | None = None) -> None:
        self._name, self._read = name, read

    def __get__(self, instance: TakenOver | None, kind: type) -> Any:
        if instance is None:
            return getattr(TakeoverSession, self._name, self)
        if instance._mortise is None:
            raise AttributeError(f"a stock onnxruntime session has no attribute {self._name!r}")
        ours = instance._mortise
        return getattr(ours, self._name) if self._read is None else self._read(ours)


def _forwarded(name: str) -> Callable[..., Any]:
    theirs = getattr(StockBase, name)

    @wraps(theirs)
    def method(self: TakenOver, *arguments: Any, **keywords: Any) -> Any:
        ours = self._mortise
        if ours is None:
            return theirs(self, *arguments, **keywords)
        if hasattr(ours, name):
            return getattr(ours, name)(*arguments, **keywords)
        return ours._ask_stock(name, *arguments, **keywords)

    return method


def _public(kind: type) -> set[str]:
    return {name for name in dir(kind) if name[0] != "_" and callable(getattr(kind, name))}


for _name in _public(StockBase) - {"run"}:
    setattr(TakenOver, _name, _forwarded(_name))
for _name in (*(_public(TakeoverSession) - _public(StockBase)), "_providers", "_runtime", "_sess"):
    setattr(TakenOver, _name, _Attribute(_name))
_STOCK_ATTRIBUTES = {
    "_input_epdevices": TakeoverSession.get_input_epdevices,
    "_input_meminfos": TakeoverSession.get_input_memory_infos,
    "_inputs_meta": TakeoverSession.get_inputs,
    "_model_meta": TakeoverSession.get_modelmeta,
    "_output_meminfos": TakeoverSession.get_output_memory_infos,
    "_outputs_meta": TakeoverSession.get_outputs,
    "_overridable_initializers": TakeoverSession.get_overridable_initializers,
    "_profiling_start_time_ns": TakeoverSession.get_profiling_start_time_ns,
    "_provider_options": TakeoverSession.get_provider_options,
    "_sess_options": TakeoverSession.get_session_options,
    "_sess_options_initial": TakeoverSession.get_session_options,
}
for _name, _getter in _STOCK_ATTRIBUTES.items():
    setattr(TakenOver, _name, _Attribute(_name, _getter))


def _mixed(kind: type, ours: type) -> type:
    """`kind`, with our class just in front of onnxruntime's methods."""
    if issubclass(kind, ours) and ours is not TakenOver:
        return kind
    if issubclass(ours, kind):
        return ours
    if (kind, ours) not in _mixtures:
        members = {"__module__": kind.__module__, "_unmixed": kind}
        _mixtures[kind, ours] = type(kind.__name__, (kind, ours), members)
    return _mixtures[kind, ours]


def _empty_session(kind: type) -> object:
    session: Any = object.__new__(kind if issubclass(kind, TakenOver) else _mixed(kind, TakenOver))
    _taken_over[id(session)] = session
    return session


def _creating(original: Callable[..., None]) -> Callable[..., None]:
    """For the step at which a stock session has noted its arguments, and would load the model."""

    def create(self: Any, providers: Any, provider_options: Any, *rest: Any, **named: Any) -> None:
        state = vars(self)
        is_reopened = "_inputs_meta" in state
        if STAYS_STOCK in state or (is_reopened and self._mortise is None):
            return original(self, providers, provider_options, *rest, **named)
        keywords = {
            "disabled_optimizers": rest[0] if rest else named.get("disabled_optimizers"),
            "enable_fallback": self._enable_fallback,
            "read_config_from_model": self._read_config_from_model,
        }
        source = self._model_bytes if self._model_path is None else self._model_path
        try:
            self._mortise = TakeoverSession(
                list(_ahead), source, self._sess_options, providers, provider_options, **keywords
            )
        except Exception:
            self._enable_fallback = False  # The real session has had its second try already.
            raise
        for name in (*_STOCK_ATTRIBUTES, "_providers", "_sess"):
            state.pop(name, None)
        self._fallback_providers = [CPU]
        _taken_over[id(self)] = self
        return None

    return create


def _binding(original: Callable[..., None]) -> Callable[..., None]:
    def initialise(self: Any, session: Any) -> None:
        ours = getattr(session, "_mortise", session)
        if not isinstance(ours, InferenceSession) or ours._reason is not None:
            return original(self, session)
        self.__class__ = _mixed(type(self), IOBinding)
        return IOBinding.__init__(self, ours)

    return initialise


def _taking_our_values(original: Callable[..., None]) -> Callable[..., None]:
    """For the one method of onnxruntime's that checks a value's class, and not its attributes."""

    def update_inplace(self: Any, data: Any) -> None:
        original(self, data._as_stock() if isinstance(data, OrtValue) else data)

    return update_inplace


def _with_twin(original: Callable[..., None]) -> Callable[..., None]:
    def initialise(self: Any) -> None:
        original(self)
        twins[self] = SessionOptions()

    return initialise


def _noting(original: Callable[..., Any]) -> Callable[..., Any]:
    name = original.__name__

    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = original(self, *arguments, **keywords)
        if (twin := twins.get(self)) is not None:
            try:
                getattr(twin, name)(*arguments, **keywords)
            except Exception:  # onnxruntime has accepted the call, so it can have the session.
                twin._unimplemented.append((name, arguments, keywords))
        return result

    return method


def apply(ahead: Sequence[Request]) -> None:
    with _lock:
        _ahead[:] = ahead
        if _originals:
            return
        setters = _public(native.SessionOptions) - {"get_session_config_entry", "has_providers"}
        wrappers = {
            (StockSession, "_create_inference_session"): _creating,
            (stock_classes.IOBinding, "__init__"): _binding,
            (stock_classes.OrtValue, "update_inplace"): _taking_our_values,
            (native.SessionOptions, "__init__"): _with_twin,
            **{(native.SessionOptions, name): _noting for name in setters},
        }
        StockSession.__bases__ = (TakenOver,)
        for (kind, name), wrapper in wrappers.items():
            _originals[kind, name], original = vars(kind)[name], getattr(kind, name)
            setattr(kind, name, wraps(original)(wrapper(original)))


def revert() -> None:
    with _lock:
        if not _originals:
            return
        while _originals:
            (kind, name), original = _originals.popitem()
            setattr(kind, name, original)
        twins.clear()  # Their options may change unseen from now on.
        for session in list(_taken_over.values()):
            if "_unmixed" not in vars(type(session)):
                session.__class__ = _mixed(type(session), TakenOver)
        StockSession.__bases__ = (StockBase,)
