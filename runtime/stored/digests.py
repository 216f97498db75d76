"""Names a model's files by their content, without reading an unchanged file twice."""

from __future__ import annotations

import contextlib
import stat
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from mortise.compiler import cache
from mortise.compiler.lazy import LazyModule
from mortise.providers.storable import NotStorable
from mortise.runtime.loading.locations import Stamp, stamp_of
from mortise.system import host

if TYPE_CHECKING:
    import hashlib
else:
    hashlib = LazyModule("hashlib")

_PIECE, _PIECES_PER_THREAD = 1 << 20, 4
"""Threads hash pieces of this size, and the digest is that of theirs."""

_QUICKLY_HASHED = 128 << 20
"""For a smaller file, the quick hash costs no more than a first write to the cache."""

_SECOND, _SETTLED_AFTER_NS = 10**9, 2 * 10**9
"""A younger file could be written again within the same tick of its file system's clock."""


class Digester(NamedTuple):
    is_secure: bool
    """Whether nobody can make up a model with another's digest. The cache needs that, since it
    runs whatever it finds under a digest. To notice a change, a far quicker hash will do."""
    threads: int = 1

    def of_bytes(self, content: bytes) -> str:
        view = memoryview(content)
        return self._digest(lambda start: view[start : start + _PIECE], len(view))

    def of_file(self, path: Path) -> tuple[str, Stamp]:
        """The cache remembers the digest by the file's stamp."""
        if not stat.S_ISREG(path.stat().st_mode):  # A pipe can be read only once.
            raise NotStorable(f"{str(path)!r} is no plain file")
        with host.open_shared(path) as file:
            handle, now = file.fileno(), time.time_ns()
            stamp = stamp_of(handle)
            key = "-".join(["sha256" if self.is_secure else "xxh3", *map(str, stamp)])
            # Images and network drives that make up their time stamps give whole seconds.
            is_telling = stamp.changed_ns % _SECOND and stamp.changed_ns < now - _SETTLED_AFTER_NS
            is_kept = is_telling and (self.is_secure or stamp.nbytes > _QUICKLY_HASHED)
            if is_kept and (known := cache.read(key)):
                return known.decode(), stamp
            digest = self._digest(lambda start: host.read_at(file, start, _PIECE), stamp.nbytes)
            if stamp_of(handle) != stamp:
                raise NotStorable(f"{str(path)!r} is being changed")
        if is_kept:
            cache.write(key, digest.encode())
        return digest, stamp

    def _digest(self, read: Callable[[int], bytes | memoryview], nbytes: int) -> str:
        hashed: Callable[[Any], Any] = hashlib.sha256 if self.is_secure else xxhash.xxh3_128
        starts = range(0, nbytes, _PIECE)
        pending, found = iter(starts), {}

        def work() -> None:
            for start in pending:
                digest = hashed(b"")
                digest.update(read(start))
                found[start] = digest.digest()

        helpers = []
        with contextlib.suppress(RuntimeError):  # No more threads can be had.
            for _ in range(min(self.threads, len(starts) // _PIECES_PER_THREAD) - 1):
                (helper := threading.Thread(target=work)).start()
                helpers.append(helper)
        try:
            work()
        finally:
            for helper in helpers:
                helper.join()
        if len(found) < len(starts):
            raise NotStorable("the model could not be read to its end")
        return str(hashed(b"".join(map(found.__getitem__, starts))).hexdigest())
