"""The session behind an `onnxruntime.InferenceSession`. It fails only where onnxruntime would."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import onnxruntime
from onnxruntime.capi import onnxruntime_inference_collection as stock_classes
from onnxruntime.capi import onnxruntime_pybind11_state as native

from mortise.adapters import binding, metadata, session, values
from mortise.adapters.delegation import Delegate
from mortise.adapters.environment import WITHOUT_KERNELS
from mortise.adapters.stock_options import counterpart
from mortise.compiler.errors import DeviceFault
from mortise.providers import registry
from mortise.runtime.feeds import is_refused_by_onnxruntime
from mortise.runtime.selection import Request, default_names, warn_caller, with_defaults

_REFERENCE = registry.FALLBACKS[1]


class OrtValue(values.OrtValue, stock_classes.OrtValue):  # type: ignore[misc]
    """Ours, and an instance of onnxruntime's class too."""


class IOBinding(binding.IOBinding, stock_classes.IOBinding):  # type: ignore[misc]
    """Ours, and an instance of onnxruntime's class too."""


class NodeArg(metadata.NodeArg):
    """A native class cannot be a base, but `isinstance` also goes by `__class__`."""

    __class__ = native.NodeArg


class ModelMetadata(metadata.ModelMetadata):
    __class__ = native.ModelMetadata

    def __reduce__(self) -> tuple[object, ...]:
        return metadata.ModelMetadata, astuple(self)


class TakeoverSession(session.InferenceSession):
    _argument_type = NodeArg
    _value_type = OrtValue

    def __init__(self, ahead: Sequence[Request], *arguments: Any, **keywords: Any) -> None:
        """The providers `ahead`, or else the default ones, go before those in the arguments."""
        self._ahead = ahead
        super().__init__(*arguments, **keywords)

    def _in_order(self, requests: list[Request]) -> list[Request]:
        known = [request for request in requests if registry.contains(request[0])]
        for name, _ in requests:
            if not registry.contains(name) and name != WITHOUT_KERNELS:
                available = ", ".join(onnxruntime.get_available_providers())
                warn_caller(f"{name} cannot run here: this onnxruntime has {available}")
        # The defaults are found only now, because a process that has used OpenCL cannot fork.
        return [*(self._ahead or [(name, {}) for name in default_names()]), *known]

    def _open_ours(self, source: Any, requests: list[Request], whole: Delegate) -> str | None:
        options = self._sess_options  # onnxruntime takes a negative number to mean the default.
        options.intra_op_num_threads = max(options.intra_op_num_threads, 0)
        if reason := super()._open_ours(source, requests, whole):
            return reason
        asked_for = _REFERENCE in dict(with_defaults([*self._ahead, *requests]))
        if asked_for or _REFERENCE not in self._runtime.first_providers:
            return None
        try:
            whole.session()
        except Exception:  # So this is a model that only Mortise runs.
            return None
        return f"Mortise would run some of its nodes on the slow {_REFERENCE}"

    def _is_seeded(self) -> bool:
        return True  # `onnxruntime.set_seed` may have been called at any time.

    def _is_worth_retrying(self, error: Exception) -> bool:
        return not isinstance(error, DeviceFault) and not is_refused_by_onnxruntime(error)

    def _note_failure(self, error: Exception, *, needed: bool) -> None:
        """Later runs would likely fail too, perhaps after compiling again, so onnxruntime stays."""
        if needed or self._profile is not None:
            super()._note_failure(error, needed=needed)
        else:
            self._reason, self._is_plain = f"Mortise failed to run it: {error}", False
            self._delegate.because(self._reason)

    def io_binding(self) -> Any:
        self._finish_compiling()
        return IOBinding(self) if self._reason is None else self._delegate.session().io_binding()

    def get_modelmeta(self) -> Any:
        if self._reason is not None:
            return self._delegate.session().get_modelmeta()
        if type(self._runtime.metadata) is not ModelMetadata:
            self._runtime.metadata = ModelMetadata(*astuple(self._runtime.metadata))
        return self._runtime.metadata

    def get_session_options(self) -> Any:
        if self._reason is not None:
            return self._stock_options or self._delegate.session().get_session_options()
        return self._sess_options._counterpart or counterpart(self._sess_options)
