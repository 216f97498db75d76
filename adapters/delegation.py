"""Whatever Mortise does not implement is left to a real onnxruntime session."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import numpy as np

from mortise.adapters import environment
from mortise.adapters.options import SessionOptions
from mortise.adapters.stock_options import ONNXRUNTIME_ENTRIES
from mortise.adapters.values import OrtValue
from mortise.compiler.errors import MortiseError, catchable_as
from mortise.providers import Tensor, registry
from mortise.runtime.loading.metadata import Metadata
from mortise.runtime.selection import Request

if TYPE_CHECKING:
    from mortise.runtime.partitioning.placement import Placement


def first_choice(requests: Sequence[Request]) -> str | None:
    """The first provider that can run here, ours or onnxruntime's, apart from the fallbacks."""
    for name, _ in requests:
        if not registry.contains(name):
            if name in environment.stock_accelerators():
                return name
        elif name not in registry.FALLBACKS and not registry.unavailable_reason(name):
            return name
    return None


def reason_in_options(options: SessionOptions, keywords: Mapping[str, Any]) -> str | None:
    """What the options ask for that only onnxruntime does, if anything."""
    if options.optimized_model_filepath:
        return "optimized_model_filepath asks for the model as onnxruntime optimises it"
    for name, _, _ in options._unimplemented:
        return f"Mortise does not implement SessionOptions.{name}"
    for key in ONNXRUNTIME_ENTRIES:
        if options._entries.get(key, "0") not in ("0", ""):
            return f"Mortise does not implement the config entry {key}"
    reads = keywords.get("read_config_from_model", os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL"))
    if reads in (1, "1"):
        return "the session's options are to be read from the model"
    return None


class Delegate:
    """A session's real onnxruntime session, which is opened when it is first needed."""

    def __init__(self, title: str, options: SessionOptions, opener: Callable[[], Any]) -> None:
        self._title, self._options, self._opener = title, options, opener
        self._session: Any = None
        self._lock = threading.Lock()
        self._logged: set[object] = set()

    def session(self) -> Any:
        if self._session is None:
            with self._lock:
                self._session = self._session or self._opener()
        return self._session

    def because(self, reason: str) -> Any:
        session = self.session()
        self._log(reason, reason)
        return session

    def log_failure(self, error: Exception) -> None:
        """Once for each class, since a message may hold sizes that differ in every run."""
        self._log(f"Mortise raised {type(error).__name__}: {error}", type(error))

    def _log(self, reason: str, kind: object) -> None:
        if kind not in self._logged:
            self._logged.add(kind)
            environment.warn(self._options, f"onnxruntime runs {self._title}: {reason}")

    def metadata(self) -> Metadata:
        theirs = self.session().get_modelmeta()
        return Metadata(*(getattr(theirs, field.name) for field in fields(Metadata)))

    def placement(self, reason: str) -> Placement:
        from mortise.runtime.partitioning.placement import Partition, PlacedNode, Placement

        session = self.session()
        whole = PlacedNode(self._title, "whole model", "", {"Mortise": reason})
        inputs = tuple(argument.name for argument in session.get_inputs())
        outputs = tuple(argument.name for argument in session.get_outputs())
        partition = Partition(session.get_providers()[0], (whole,), inputs, outputs, {})
        return Placement((partition,), (), ())


def stock_feeds(feeds: Mapping[str, Any], *, as_values: bool) -> dict[str, Any]:
    """With `OrtValue`s, which onnxruntime takes, for our tensors and perhaps for arrays."""
    kinds = (Tensor, np.ndarray) if as_values else Tensor
    return {name: OrtValue(x) if isinstance(x, kinds) else x for name, x in feeds.items()}


def refused_by_both(ours: Exception, theirs: Exception) -> Exception:
    """Our error, which an `except` for the one that onnxruntime would have raised catches too."""
    if not isinstance(ours, MortiseError):
        return theirs
    if isinstance(theirs, MortiseError):
        return ours
    try:
        kind: type[Exception] = catchable_as(type(ours), type(theirs))
        return kind(f"{ours}; onnxruntime refuses it too: {theirs}")
    except TypeError:  # Some built-in classes cannot be bases together.
        return ours
