"""The disk cache of code and sessions. It is disposable: any trouble with it only costs time."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Literal

import xxhash

from mortise.compiler.lazy import LazyModule
from mortise.system import host

if TYPE_CHECKING:
    import hashlib
    import logging
    import shutil
    import tempfile

    import platformdirs
else:
    hashlib, logging, platformdirs = map(LazyModule, ("hashlib", "logging", "platformdirs"))
    shutil, tempfile = map(LazyModule, ("shutil", "tempfile"))

_SHARE_OF_DISK, _LEAST_DEFAULT, _MOST_DEFAULT = 10, 512 << 20, 32 << 30
"""By default it may take a tenth of its file system, within these bounds."""
_CHECKSUM_BYTES = 16
_BLOCK_BYTES = 4096
_ABANDONED_AFTER_S = 3600

_HEADROOM = 8
"""A trim frees 1/_HEADROOM of the limit. It reads the whole folder, so it should be rare."""


def folder() -> Path:
    root = os.environ.get("MORTISE_CACHE_DIR") or platformdirs.user_cache_dir("mortise")
    return Path(root) / "kernels"


def path_of(key: str) -> Path:
    return folder() / f"{key}.bin"


def most_bytes() -> int:
    """Call this once the folder exists."""
    given = os.environ.get("MORTISE_CACHE_MB")
    if given and given.strip().isdecimal():
        return int(given) << 20
    if given:
        tell("warning", f"MORTISE_CACHE_MB is {given!r}, which is no whole number of megabytes")
    share = shutil.disk_usage(folder()).total // _SHARE_OF_DISK
    return min(max(share, _LEAST_DEFAULT), _MOST_DEFAULT)


def key_of(*parts: str) -> str:
    """The key for code: give everything that the compiled bytes depend on."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """The cached bytes, or else those from `build`, which are stored for the next time."""
    content = read(key)
    if content is None:
        write(key, content := build())
    return content


def read(key: str) -> bytes | None:
    with reading(key) as file:
        if file is None:
            return None
        checksum, content = file.read(_CHECKSUM_BYTES), file.read()
        if checksum == _checksum(key, content):
            return content
        tell("info", f"an entry in {folder()} is damaged, and is compiled again")
    return None


def write(key: str, content: bytes) -> None:
    try:
        with writing(key, _CHECKSUM_BYTES + len(content)) as file:
            file.write(_checksum(key, content) + content)
    except OSError as error:
        tell("info", f"new code is not kept in {folder()}: {error.strerror}")


@contextlib.contextmanager
def reading(key: str) -> Iterator[BinaryIO | None]:
    """The entry, if there is one that can be trusted. An `OSError` only ends the block."""
    path = path_of(key)
    with contextlib.suppress(OSError), contextlib.ExitStack() as files:
        file: BinaryIO | None = None
        try:
            opened = files.enter_context(host.open_shared(path, follows_links=False))
            _require_trusted(opened, path)
            file = opened
            with contextlib.suppress(OSError):
                os.utime(path)  # What is in use outlives a trim.
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            tell("warning", f"entries in {path.parent} are not used: {error.strerror}")
        yield file


@contextlib.contextmanager
def writing(key: str, nbytes: int, *, is_secret: bool = False) -> Iterator[BinaryIO]:
    """For an entry of about that size. Raises `OSError` if it cannot be kept."""
    place = folder()
    # Root fills a named folder for others, as when an image is built.
    is_shared = host.writes_for_others() and bool(os.environ.get("MORTISE_CACHE_DIR"))
    place.mkdir(mode=0o755 if is_shared else 0o700, parents=True, exist_ok=True)
    if nbytes > (limit := most_bytes()):
        raise OSError(errno.EFBIG, f"it would exceed MORTISE_CACHE_MB, which is {limit >> 20}")
    _make_room(place, nbytes, limit)
    if 2 * nbytes > shutil.disk_usage(place).free:
        raise OSError(errno.ENOSPC, "it would take more than half of the disk's free space")
    with replacing(path_of(key), 0o644 if is_shared and not is_secret else 0o600) as file:
        yield file


@contextlib.contextmanager
def replacing(path: Path, mode: int) -> Iterator[BinaryIO]:
    """A file that takes the path's place once it is whole. A mapping of the old one stays valid."""
    handle, unfinished = tempfile.mkstemp(".part", dir=path.parent)
    try:
        with open(handle, "wb") as file:
            os.chmod(unfinished, mode)
            yield file
        host.replace(Path(unfinished), path)
    finally:
        Path(unfinished).unlink(missing_ok=True)


def remove_abandoned() -> None:
    """Delete what writers have left behind when they were killed."""
    for path in folder().glob("*.part"):
        with contextlib.suppress(OSError):
            if path.lstat().st_mtime < time.time() - _ABANDONED_AFTER_S:
                path.unlink()


@functools.cache
def tell(level: Literal["info", "warning"], message: str) -> None:
    """Each message is logged once. A program that turns warnings into errors must not fail."""
    getattr(logging.getLogger("mortise"), level)("[mortise] %s", message)


def _checksum(key: str, content: bytes) -> bytes:
    return xxhash.xxh3_128_digest(key.encode() + content)


def _require_trusted(file: BinaryIO, path: Path) -> None:
    """An entry is run as code, so nobody but this user or root may have been able to write it."""
    is_plain = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    if reason := host.distrust(file, path) if is_plain else "one is not a plain file":
        raise PermissionError(errno.EPERM, reason)


def _open_plainly(path: str, flags: int) -> int:
    """Refuses a symbolic link, and does not block on a named pipe, where there are such flags."""
    careful = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
    return os.open(path, flags | careful, 0o600)


def _blocks(nbytes: int) -> int:
    return -(-nbytes // _BLOCK_BYTES)


def _make_room(place: Path, nbytes: int, limit_bytes: int) -> None:
    """All processes add to one tally, a byte for each block written since the last trim."""
    limit = _blocks(limit_bytes)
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
            with contextlib.suppress(OSError):  # Windows keeps a file that is mapped.
                path.unlink()
