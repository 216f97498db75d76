"""onnxruntime's functions that concern the whole process."""

import sys

from mortise.compiler.errors import InvalidArgument
from mortise.providers import registry

_INFO, _WARNING, _FATAL = 1, 2, 4
_default_severity = _WARNING


def get_available_providers() -> list[str]:
    """The providers that can run here, best first."""
    return registry.available()


def get_all_providers() -> list[str]:
    return registry.names()


def get_device() -> str:
    """`GPU` if a session that names no provider would use one, and otherwise `CPU`."""
    return "GPU" if registry.OPENCL in registry.defaults() else "CPU"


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


def log(logid: str, message: str) -> None:
    print(f"[mortise{f':{logid}' if logid else ''}] {message}", file=sys.stderr)
