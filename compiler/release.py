"""Tells this release's compiled code from that of all others, and of edited copies."""

import os
import sys
from collections.abc import Iterator
from functools import cache

import xxhash

_FOLDERS = ("adapters", "compiler", "ops", "providers", "runtime", "system")
_PIECE = 1 << 16


@cache
def release() -> str:
    """Every warm start waits for this, so it uses the plainest calls."""
    digest, root = xxhash.xxh3_64(), os.path.dirname(os.path.dirname(__file__))
    for path in sorted(x for folder in _FOLDERS for x in _sources(f"{root}/{folder}")):
        handle = os.open(path, os.O_RDONLY)
        while piece := os.read(handle, _PIECE):
            digest.update(piece)
        os.close(handle)
    return f"{sys.modules['mortise'].__version__}+{digest.hexdigest()}"


def _sources(folder: str) -> Iterator[str]:
    """A frozen application has none."""
    for entry in os.scandir(folder) if os.path.isdir(folder) else ():
        if entry.name.endswith(".py"):
            yield f"{folder}/{entry.name}"
        elif entry.name != "__pycache__":
            yield from _sources(f"{folder}/{entry.name}")
