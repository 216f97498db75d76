"""The disk cache of compiled code. It is disposable: any trouble with it only costs time."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

_MOST_BYTES = 512 << 20
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_WRITES_BETWEEN_TRIMS = 500

_writes = 0


def folder() -> Path:
    root = os.environ.get("MORTISE_CACHE_DIR") or platformdirs.user_cache_dir("mortise")
    return Path(root) / "kernels"


def key_of(*parts: str) -> str:
    """The key for code: give everything that the compiled bytes depend on."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """The cached bytes, or else those from `build`, which are stored for the next time."""
    path = folder() / f"{key}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum == _checksum(key, code):
            return code
    code = build()
    with contextlib.suppress(OSError):
        _store(path, _checksum(key, code) + code)
    return code


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _store(path: Path, content: bytes) -> None:
    global _writes
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if _writes % _WRITES_BETWEEN_TRIMS == 0:
        _trim(path.parent)
    _writes += 1
    # Renamed into place, so that another process never reads half an entry.
    handle, unfinished = tempfile.mkstemp(".bin", dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(content)
        os.replace(unfinished, path)
    finally:
        Path(unfinished).unlink(missing_ok=True)


def _trim(place: Path) -> None:
    entries = [(path.stat(), path) for path in place.glob("*.bin")]
    kept = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        kept += status.st_size
        if kept > _MOST_BYTES:
            path.unlink(missing_ok=True)
