"""Writes what the compiler makes into the folder that `MORTISE_DUMP` names."""

import os
from collections.abc import Callable
from pathlib import Path


def is_enabled() -> bool:
    return bool(os.environ.get("MORTISE_DUMP"))


def write(name: str, text: Callable[[], str]) -> None:
    """`name` is a path within the folder. `text` is called only if dumps are enabled."""
    if is_enabled():
        path = Path(os.environ["MORTISE_DUMP"], name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text(), encoding="utf-8")
