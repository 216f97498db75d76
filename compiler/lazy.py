"""Modules that are imported on first use. A stored session runs without onnx and the compiler."""

from importlib import import_module
from typing import Any


class LazyModule:
    """Unlike importlib's `LazyLoader`, it leaves `sys.modules` alone, and is safe for threads."""

    def __init__(self, name: str) -> None:
        self.__name, self.__module = name, None

    def __getattr__(self, attribute: str) -> Any:
        if self.__module is None:
            self.__module = import_module(self.__name)  # type: ignore[assignment]
        return getattr(self.__module, attribute)
