"""The disk cache of compiled code. It is disposable: any trouble with it only costs time."""

import contextlib
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

MOST_BYTES = 512 << 20

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 4096
_HEADROOM = 8
"""A trim frees 1/_HEADROOM of the limit. It reads the whole folder, so it should be rare."""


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
        stored = _read_own(path)
        checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum == _checksum(key, code):
            with contextlib.suppress(OSError):
                os.utime(path)  # What is in use outlives a trim.
            return code
    code = build()
    with contextlib.suppress(OSError):
        _store(path, _checksum(key, code) + code)
    return code


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _open_plainly(path: str, flags: int) -> int:
    """Refuses a symbolic link, and does not block on a named pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _read_own(path: Path) -> bytes:
    """An entry is run as code, so one that another user could have written counts as empty."""
    with open(path, "rb", opener=_open_plainly) as file:
        status = os.fstat(file.fileno())
        others_may_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        is_own = status.st_uid == os.geteuid() and not others_may_write
        return file.read() if is_own and stat.S_ISREG(status.st_mode) else b""


def _store(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _make_room(path.parent, len(content))
    # Renamed into place, so that another process never reads half an entry.
    handle, unfinished = tempfile.mkstemp(".bin", dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(content)
        os.replace(unfinished, path)
    finally:
        Path(unfinished).unlink(missing_ok=True)


def _blocks(nbytes: int) -> int:
    return -(-nbytes // _BLOCK_BYTES)


def _make_room(place: Path, nbytes: int) -> None:
    """All processes add to one tally, a byte for each block written since the last trim."""
    headroom = _blocks(MOST_BYTES) // _HEADROOM
    with open(place / "tally", "ab", buffering=0, opener=_open_plainly) as tally:
        if tally.tell() + _blocks(nbytes) > headroom:
            tally.truncate(0)
            _trim(place, _blocks(MOST_BYTES) - max(headroom, _blocks(nbytes)))
        tally.write(bytes(_blocks(nbytes)))


def _trim(place: Path, most_blocks: int) -> None:
    entries = []
    for path in place.glob("*.bin"):
        with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
            entries.append((path.lstat(), path))
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        most_blocks -= _blocks(status.st_size)
        if most_blocks < 0:
            path.unlink(missing_ok=True)
