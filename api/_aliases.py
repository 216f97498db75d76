"""The names and submodules of onnxruntime's that Mortise has no version of."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_SUBMODULES = ("backend", "capi", "datasets", "quantization", "tools", "transformers")
_OWN_FOLDERS = ("adapters", "cli", "compiler", "ops", "providers", "runtime", "system")


def onnxruntime_attribute(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"onnxruntime.{name}")
    if not name.startswith("_") and name not in _OWN_FOLDERS:
        onnxruntime = import_module("onnxruntime")
        if hasattr(onnxruntime, name):
            return getattr(onnxruntime, name)
    raise AttributeError(f"module 'mortise' has no attribute {name!r}")


def onnxruntime_names() -> list[str]:
    return [name for name in dir(import_module("onnxruntime")) if not name.startswith("_")]


class _SubmoduleFinder:
    """Makes `import mortise.capi.X` give `onnxruntime.capi.X` itself, and not a second copy."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.startswith("mortise.") and name.split(".")[1] in _SUBMODULES:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an empty module, which `exec_module` replaces."""

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        sys.modules[name] = import_module(name.replace("mortise", "onnxruntime", 1))


def register() -> None:
    sys.meta_path.insert(0, _SubmoduleFinder())
