"""What Linux, macOS and other POSIX systems have in common."""

import contextlib
import ctypes
import mmap
import os
import stat
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from mortise.system.interface import Executable, System, Waiting

_ROOT = 0


class Posix(System):
    forbidders = "a security policy"

    @cached_property
    def libc(self) -> Any:
        return ctypes.CDLL(None, use_errno=True)

    def waiting(self) -> Waiting:
        clock, give_way = map(self.c_function, ("clock_gettime", "sched_yield"))
        return Waiting(clock, time.CLOCK_MONOTONIC, 10**9, give_way)

    def at_fork(self, **handlers: Callable[[], object]) -> None:
        os.register_at_fork(**handlers)

    def interrupt(self) -> None:
        import signal

        os.kill(os.getpid(), signal.SIGINT)

    def is_in_foreground(self) -> bool:
        try:
            with open("/dev/tty", "rb") as terminal:
                return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
        except OSError:
            return False

    def is_program(self, path: str) -> bool:
        return os.access(path, os.X_OK)

    def zeroed_pages(self, nbytes: int, *, huge: bool = False) -> mmap.mmap:
        return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)

    def drop_pages(self, pages: mmap.mmap, start: int, nbytes: int) -> None:
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_DONTNEED, start, nbytes)

    def load_code(self, content: bytes | bytearray) -> Executable:
        pages = self.zeroed_pages(len(content))
        pages[:] = content
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        span = ctypes.c_void_p(address), ctypes.c_size_t(len(content))
        if self.libc.mprotect(*span, mmap.PROT_READ | mmap.PROT_EXEC):
            cause = f"mprotect: {os.strerror(number := ctypes.get_errno())}"
            problem = f"the system forbids executable memory ({cause}); look for {self.forbidders}"
            raise OSError(number, problem)
        return Executable(address, pages)

    def c_function(self, name: str) -> int:
        return ctypes.cast(self.libc[name], ctypes.c_void_p).value or 0

    def open_shared(self, path: Path, *, follows_links: bool = True) -> BinaryIO:
        more = os.O_NONBLOCK | (0 if follows_links else os.O_NOFOLLOW)  # A pipe must not block.
        return open(path, "rb", opener=lambda name, flags: os.open(name, flags | more))

    def replace(self, new: Path, old: Path) -> None:
        os.replace(new, old)

    def read_at(self, file: BinaryIO, start: int, nbytes: int) -> bytes:
        return os.pread(file.fileno(), nbytes, start)

    def change_time_ns(self, file: Path | int, status: os.stat_result) -> int:
        return status.st_ctime_ns

    def distrust(self, file: BinaryIO, path: Path) -> str | None:
        status = os.fstat(file.fileno())
        reason = _distrust(status, "one")
        if reason is None and status.st_uid != os.geteuid():
            # Others could move any of root's files into the folder.
            return _distrust(path.parent.stat(), "the folder")
        return reason

    def writes_for_others(self) -> bool:
        return os.geteuid() == _ROOT


def _distrust(status: os.stat_result, what: str) -> str | None:
    if status.st_uid not in (os.geteuid(), _ROOT):
        return f"{what} belongs to the user {status.st_uid}"
    is_open = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return f"other users can write to {what}" if is_open else None
