"""Names a model's files by their content, without reading an unchanged file twice."""

from __future__ import annotations

import os
import stat
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from mortise.compiler import cache
from mortise.compiler.lazy import LazyModule
from mortise.providers.storable import NotStorable
from mortise.runtime.loading.locations import Stamp, stamp_of

if TYPE_CHECKING:
    import hashlib
else:
    hashlib = LazyModule("hashlib")

_PIECE = 4 << 20
"""Threads hash pieces of this size, and the digest is that of theirs."""

_SECOND, _SETTLED_AFTER_NS = 10**9, 2 * 10**9
"""A younger file could be written again within the same tick of its file system's clock."""


def digest_of_bytes(content: bytes, threads: int) -> str:
    view = memoryview(content)
    return _digest(lambda start: view[start : start + _PIECE], len(view), threads)


def digest_of_file(path: Path, threads: int) -> tuple[str, Stamp]:
    """The cache remembers the digest by the stamp, which no change of the file leaves alone."""
    if not stat.S_ISREG(path.stat().st_mode):  # A pipe can be read only once.
        raise NotStorable(f"{str(path)!r} is no plain file")
    with path.open("rb", buffering=0) as file:
        handle, now = file.fileno(), time.time_ns()
        stamp = stamp_of(handle)
        key = "-".join(["digest", *map(str, stamp)])
        # Images and network drives that make up their time stamps give whole seconds.
        is_telling = stamp.changed_ns % _SECOND and stamp.changed_ns < now - _SETTLED_AFTER_NS
        if is_telling and (known := cache.read(key)):
            return known.decode(), stamp
        digest = _digest(lambda start: os.pread(handle, _PIECE, start), stamp.nbytes, threads)
        if stamp_of(handle) != stamp:
            raise NotStorable(f"{str(path)!r} is being changed")
    if is_telling:
        cache.write(key, digest.encode())
    return digest, stamp


def _digest(read: Callable[[int], bytes | memoryview], nbytes: int, threads: int) -> str:
    starts = range(0, nbytes, _PIECE)
    pending, found = iter(starts), {}

    def work() -> None:
        for start in pending:
            found[start] = hashlib.sha256(read(start)).digest()

    helpers = [threading.Thread(target=work) for _ in range(min(threads, len(starts)) - 1)]
    for helper in helpers:
        helper.start()
    try:
        work()
    finally:
        for helper in helpers:
            helper.join()
    if len(found) < len(starts):
        raise NotStorable("the model could not be read to its end")
    return hashlib.sha256(b"".join(map(found.__getitem__, starts))).hexdigest()
