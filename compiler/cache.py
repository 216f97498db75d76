"""The disk cache of compiled code. It is disposable: any trouble with it only costs time."""

import contextlib
import errno
import functools
import hashlib
import logging
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

_DEFAULT_MEGABYTES = 512

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 4096
_ROOT = 0
_HEADROOM = 8
"""A trim frees 1/_HEADROOM of the limit. It reads the whole folder, so it should be rare."""


def folder() -> Path:
    root = os.environ.get("MORTISE_CACHE_DIR") or platformdirs.user_cache_dir("mortise")
    return Path(root) / "kernels"


def most_bytes() -> int:
    given = os.environ.get("MORTISE_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if given.strip().isdecimal():
        return int(given) << 20
    _tell(logging.WARNING, f"MORTISE_CACHE_MB is {given!r}, which is no whole number of megabytes")
    return _DEFAULT_MEGABYTES << 20


def key_of(*parts: str) -> str:
    """The key for code: give everything that the compiled bytes depend on."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """The cached bytes, or else those from `build`, which are stored for the next time."""
    path = folder() / f"{key}.bin"
    try:
        stored = _read_trusted(path)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        _tell(logging.WARNING, f"entries in {path.parent} are not used: {error.strerror}")
    else:
        checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum == _checksum(key, code):
            with contextlib.suppress(OSError):
                os.utime(path)  # What is in use outlives a trim.
            return code
        _tell(logging.INFO, f"an entry in {path.parent} is damaged, and is compiled again")
    code = build()
    try:
        _store(path, _checksum(key, code) + code)
    except OSError as error:
        _tell(logging.INFO, f"new code is not kept in {path.parent}: {error.strerror}")
    return code


@functools.cache
def _tell(level: int, message: str) -> None:
    """Each message is logged once. A program that turns warnings into errors must not fail."""
    logging.getLogger("mortise").log(level, "[mortise] %s", message)


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _open_plainly(path: str, flags: int) -> int:
    """Refuses a symbolic link, and does not block on a named pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _read_trusted(path: Path) -> bytes:
    """An entry is run as code, so nobody but this user or root may have been able to write it."""
    with open(path, "rb", opener=_open_plainly) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise PermissionError(errno.EPERM, "one is not a plain file")
        _require_trusted(status, "one")
        if status.st_uid != os.geteuid():  # Others could move any of root's files into the folder.
            _require_trusted(path.parent.stat(), "the folder")
        return file.read()


def _require_trusted(status: os.stat_result, what: str) -> None:
    if status.st_uid not in (os.geteuid(), _ROOT):
        raise PermissionError(errno.EPERM, f"{what} belongs to the user {status.st_uid}")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(errno.EPERM, f"other users can write to {what}")


def _store(path: Path, content: bytes) -> None:
    if len(content) > most_bytes():
        return
    # Root fills a named folder for others, as when an image is built.
    is_shared = os.geteuid() == _ROOT and bool(os.environ.get("MORTISE_CACHE_DIR"))
    path.parent.mkdir(mode=0o755 if is_shared else 0o700, parents=True, exist_ok=True)
    _make_room(path.parent, len(content))
    # Renamed into place, so that another process never reads half an entry.
    handle, unfinished = tempfile.mkstemp(".bin", dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(content)
            if is_shared:
                os.fchmod(handle, 0o644)
        os.replace(unfinished, path)
    finally:
        Path(unfinished).unlink(missing_ok=True)


def _blocks(nbytes: int) -> int:
    return -(-nbytes // _BLOCK_BYTES)


def _make_room(place: Path, nbytes: int) -> None:
    """All processes add to one tally, a byte for each block written since the last trim."""
    limit = _blocks(most_bytes())
    headroom = limit // _HEADROOM
    with open(place / "tally", "ab", buffering=0, opener=_open_plainly) as tally:
        if tally.tell() + _blocks(nbytes) > headroom:
            tally.truncate(0)
            _trim(place, limit - max(headroom, _blocks(nbytes)))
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
