"""onnxruntime's functions that concern the whole process."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from mortise.adapters.options import SessionOptions
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.lazy import LazyModule
from mortise.providers import registry

if TYPE_CHECKING:
    import logging
else:
    logging = LazyModule("logging")

WITHOUT_KERNELS = "AzureExecutionProvider"
"""onnxruntime lists it first among those available, and callers pass that list on."""

_INFO, _WARNING, _FATAL = 1, 2, 4
_default_severity = _WARNING


def stock_accelerators() -> list[str]:
    """The providers, such as CUDA's, that the installed onnxruntime can use besides the CPU's."""
    import onnxruntime

    # Its sessions ask the native module, and programs ask the package; either may be replaced.
    names = [*onnxruntime.get_available_providers()]
    names += onnxruntime.capi._pybind_state.get_available_providers()
    names += [device.ep_name for device in onnxruntime.get_ep_devices()]
    return [n for n in dict.fromkeys(names) if n != WITHOUT_KERNELS and not registry.contains(n)]


def get_available_providers() -> list[str]:
    """The providers that can run here, best first. Those of onnxruntime's GPU builds lead."""
    return [*stock_accelerators(), *registry.available()]


def get_all_providers() -> list[str]:
    return [*stock_accelerators(), *registry.names()]


def get_device() -> str:
    """`GPU` if a session that names no provider would use one, and otherwise onnxruntime's word."""
    if registry.OPENCL in registry.defaults():
        return "GPU"
    import onnxruntime

    return str(onnxruntime.get_device())


def set_default_logger_severity(severity: int) -> None:
    """From 0, verbose, to 4, fatal. At 0 or 1, each new session prints its placement."""
    global _default_severity
    if not 0 <= severity <= _FATAL:
        raise InvalidArgument(f"a severity lies between 0 and {_FATAL}, unlike {severity}")
    _default_severity = severity


def set_default_logger_verbosity(verbosity: int) -> None:
    """There is only one level of detail."""


def disable_telemetry_events() -> None:
    """Mortise reports nothing. This is for the onnxruntime behind CPUExecutionProvider."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()


def enable_telemetry_events() -> None:
    import onnxruntime

    onnxruntime.enable_telemetry_events()


def is_informative(severity: int) -> bool:
    return (_default_severity if severity < 0 else severity) <= _INFO


def warn(options: SessionOptions, message: str) -> None:
    """Through `logging`, because a program that turns warnings into errors must not fail."""
    severity = options.log_severity_level
    is_shown = (_default_severity if severity < 0 else severity) <= _WARNING
    level = logging.WARNING if is_shown else logging.INFO
    logging.getLogger("mortise").log(level, "%s %s", _prefix(options.logid), message)


def _prefix(logid: str) -> str:
    return f"[mortise:{logid}]" if logid else "[mortise]"


def log(logid: str, message: str) -> None:
    print(_prefix(logid), message, file=sys.stderr)
