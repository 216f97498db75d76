"""Starts every Python below `mortise exec`, which puts this folder first on `PYTHONPATH`.

It imports nothing until the program imports onnxruntime. That Python may be an older one, and may
have no Mortise, so this file keeps to old syntax and to the standard library.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class ImportWatcher:
    def __init__(self, settings: str) -> None:
        self._settings = settings

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != "onnxruntime" or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or not hasattr(spec.loader, "exec_module") or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_take_over(module: "ModuleType") -> None:
            execute(module)
            if module.__name__ == name:  # A loader may serve other modules too.
                self._take_over()

        spec.loader.exec_module = execute_and_take_over  # type: ignore[method-assign]
        return spec

    def _take_over(self) -> None:
        try:
            from mortise.adapters.takeover.children import take_over

            take_over(self._settings)
        except Exception as error:
            if not (isinstance(error, ImportError) and error.name == "mortise"):
                sys.stderr.write("[mortise] this process keeps stock onnxruntime: ")
                sys.stderr.write(repr(error) + "\n")


def run_hidden_sitecustomize() -> None:
    """Python imports only the first on its path, which is this one."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    if "MORTISE_EXEC" in os.environ:
        sys.meta_path.insert(0, ImportWatcher(os.environ["MORTISE_EXEC"]))
    run_hidden_sitecustomize()
