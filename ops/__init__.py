"""What each ONNX operator means, written once in the loop IR. Importing a family registers it."""

import importlib
import pkgutil

from mortise.ops.table import Lowering, check_inputs, find

__all__ = ["Lowering", "check_inputs", "find"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
