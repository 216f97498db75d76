"""Windows on x86-64."""

import contextlib
import ctypes
import mmap
import os
import re
import signal
import struct
import threading
import weakref
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint32, c_void_p, c_wchar_p
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

from mortise.system import win64_calls
from mortise.system.interface import Executable, System, Waiting

_windows: Any = ctypes
_kernel = _windows.WinDLL("kernel32", use_last_error=True)
_security = _windows.WinDLL("advapi32", use_last_error=True)
_kernel.VirtualAlloc.restype = _kernel.CreateFileW.restype = c_void_p
_msvcrt = import_module("msvcrt")

_THIS_PROCESS = _INVALID_HANDLE = c_void_p(-1)
_COMMIT_AND_RESERVE, _RELEASE, _READ_WRITE, _EXECUTE_READ = 0x3000, 0x8000, 0x04, 0x20
_GENERIC_READ, _SHARE_ALL, _OPEN_EXISTING, _OPEN_LINK_ITSELF = 0x80000000, 7, 3, 0x00200000
_CORE, _CACHE = 0, 2
_RELATION = struct.Struct("<QI4xB3xI8x")
"""SYSTEM_LOGICAL_PROCESSOR_INFORMATION: processors, their relation, a cache's level and size."""
_TICKS_BEFORE_1970 = 116_444_736_000_000_000

_OWNER_AND_RIGHTS, _FILE_OBJECT, _QUERY, _TOKEN_USER = 5, 1, 8, 1
_ADMINISTRATORS = ("BA", "LA", "SY")
_CROWDS = ("AN", "AU", "BG", "BU", "DU", "IU", "WD")
"""How a security descriptor's text names everyone, all who are signed in, and the like."""
_WRITING_NAMES, _WRITING_BITS = {"FA", "FW", "GA", "GW", "WD", "WO", "DC", "LC"}, 0x500C0006


def _checked(result: Any) -> Any:
    if not result:
        raise _windows.WinError(_windows.get_last_error())
    return result


class _Pages:
    def __init__(self, nbytes: int) -> None:
        found = _kernel.VirtualAlloc(None, c_size_t(nbytes), _COMMIT_AND_RESERVE, _READ_WRITE)
        self.address = c_void_p(_checked(found))
        # At exit, the pool's workers are still in their code.
        weakref.finalize(
            self, _kernel.VirtualFree, self.address, c_size_t(), _RELEASE
        ).atexit = False


class Windows(System):
    reserves_freely = False

    def __init__(self) -> None:
        self._adapters: dict[str, Executable] = {}
        self._reading = threading.Lock()

    def usable_cores(self) -> int:
        cores = [mask for mask, relation, _, _ in self._relations if relation == _CORE]
        own, every = c_size_t(), c_size_t()
        _kernel.GetProcessAffinityMask(_THIS_PROCESS, byref(own), byref(every))
        return sum(bool(mask & own.value) for mask in cores) or len(cores) or 1

    def level2_bytes(self) -> int:
        sizes = (
            size for _, relation, level, size in self._relations if (relation, level) == (_CACHE, 2)
        )
        return next(sizes, 0)

    @cached_property
    def _relations(self) -> list[tuple[int, ...]]:
        """Within the process's group of up to 64 processors."""
        nbytes = c_uint32()
        _kernel.GetLogicalProcessorInformation(None, byref(nbytes))
        records = ctypes.create_string_buffer(nbytes.value)
        found = _kernel.GetLogicalProcessorInformation(records, byref(nbytes))
        return list(_RELATION.iter_unpack(records.raw)) if found else []

    def waiting(self) -> Waiting:
        _kernel.QueryPerformanceFrequency(byref(frequency := ctypes.c_int64()))
        clock, give_way = map(self.c_function, ("QueryPerformanceCounter", "SwitchToThread"))
        return Waiting(clock, -1, max(round(1e9 / frequency.value), 1), give_way)

    def at_fork(self, **handlers: Callable[[], object]) -> None:
        """Nothing forks here."""

    def interrupt(self) -> None:
        signal.raise_signal(signal.SIGINT)

    def is_in_foreground(self) -> bool:
        return True  # A console sends it to all of its processes.

    def is_program(self, path: str) -> bool:
        return path.lower().endswith((".bat", ".cmd", ".com", ".exe"))

    def zeroed_pages(self, nbytes: int, *, huge: bool = False) -> mmap.mmap:
        return mmap.mmap(-1, nbytes)

    def drop_pages(self, pages: mmap.mmap, start: int, nbytes: int) -> None:
        """Windows trims the working set by itself."""

    def load_code(self, content: bytes | bytearray) -> Executable:
        pages, nbytes = _Pages(len(content)), c_size_t(len(content))
        ctypes.memmove(pages.address, bytes(content), len(content))
        if not _kernel.VirtualProtect(pages.address, nbytes, _EXECUTE_READ, byref(c_uint32())):
            cause = f"VirtualProtect: {_windows.FormatError(_windows.get_last_error())}"
            advice = "look for the exploit protection Arbitrary Code Guard"
            raise OSError(0, f"the system forbids executable memory ({cause}); {advice}")
        _kernel.FlushInstructionCache(_THIS_PROCESS, pages.address, nbytes)
        return Executable(pages.address.value or 0, pages)

    def c_function(self, name: str) -> int:
        if name not in self._adapters:
            libraries = _kernel, ctypes.pythonapi, ctypes.CDLL("ucrtbase")
            home = next((x for x in libraries if hasattr(x, name)), libraries[-1])
            address = ctypes.cast(home[name], c_void_p).value or 0
            self._adapters.setdefault(name, self.load_code(win64_calls.calling_windows(address)))
        return self._adapters[name].address

    def entry_point(self, address: int) -> Executable:
        return self.load_code(win64_calls.calling_system_v(address))

    def open_shared(self, path: Path, *, follows_links: bool = True) -> BinaryIO:
        return open(self._descriptor(path, 0 if follows_links else _OPEN_LINK_ITSELF), "rb")

    def _descriptor(self, path: Path, flags: int = 0) -> int:
        access = c_uint32(_GENERIC_READ)
        handle = _kernel.CreateFileW(
            str(path), access, _SHARE_ALL, None, _OPEN_EXISTING, flags, None
        )
        _checked(handle != _INVALID_HANDLE.value)
        return int(_msvcrt.open_osfhandle(handle, os.O_RDONLY))

    def replace(self, new: Path, old: Path) -> None:
        """A mapped file cannot be deleted, but it can be moved out of the way."""
        try:
            os.replace(new, old)
        except PermissionError:
            if not old.is_file():
                raise
            os.replace(old, aside := new.with_suffix(".old.part"))
            os.replace(new, old)
            with contextlib.suppress(OSError):
                aside.unlink()

    def read_at(self, file: BinaryIO, start: int, nbytes: int) -> bytes:
        with self._reading:
            file.seek(start)
            return file.read(nbytes)

    def change_time_ns(self, file: Path | int, status: os.stat_result) -> int:
        """Python gives the time of creation in its place. 0 if the file system has none."""
        descriptor = os.dup(file) if isinstance(file, int) else self._descriptor(file)
        times = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO, whose fourth is the time of change.
        _kernel.GetFileInformationByHandleEx(_handle(descriptor), 0, times, ctypes.sizeof(times))
        os.close(descriptor)
        return max(int(times[3]) - _TICKS_BEFORE_1970, 0) * 100

    def distrust(self, file: BinaryIO, path: Path) -> str | None:
        found, text = c_void_p(), c_wchar_p()
        what = _handle(file.fileno()), _FILE_OBJECT, _OWNER_AND_RIGHTS
        if error := _security.GetSecurityInfo(*what, None, None, None, None, byref(found)):
            return f"the owner of one is unknown: {_windows.FormatError(error)}"
        as_text = _security.ConvertSecurityDescriptorToStringSecurityDescriptorW
        as_text(found, 1, _OWNER_AND_RIGHTS, byref(text), None)
        descriptor = text.value or ""
        _kernel.LocalFree(found), _kernel.LocalFree(text)
        return distrust_of(descriptor, self._user)

    @cached_property
    def _user(self) -> str:
        token, record, text = c_void_p(), (c_void_p * 32)(), c_wchar_p()
        _checked(_security.OpenProcessToken(_THIS_PROCESS, _QUERY, byref(token)))
        room = ctypes.sizeof(record)
        _checked(_security.GetTokenInformation(token, _TOKEN_USER, record, room, byref(c_uint32())))
        _kernel.CloseHandle(token)
        _checked(_security.ConvertSidToStringSidW(c_void_p(record[0]), byref(text)))
        return text.value or ""

    def writes_for_others(self) -> bool:
        """New files take their folder's rights."""
        return False


def _handle(descriptor: int) -> c_void_p:
    return c_void_p(_msvcrt.get_osfhandle(descriptor))


def distrust_of(descriptor: str, user: str) -> str | None:
    """For a file's owner and rights, in the Security Descriptor Definition Language."""
    owner, _, rights = descriptor.removeprefix("O:").partition("D:")
    if owner not in (user, *_ADMINISTRATORS):
        return f"one belongs to the user {owner}"
    is_open = "(" not in rights  # A file system without rights, such as FAT.
    for granted, who in re.findall(r"\(A;[^;]*;([^;]*);[^;]*;[^;]*;([^;)]*)\)", rights):
        if who in _CROWDS and granted.startswith("0x"):
            is_open |= bool(int(granted, 16) & _WRITING_BITS)
        elif who in _CROWDS:
            is_open |= not _WRITING_NAMES.isdisjoint(re.findall("..", granted))
    return "other users can write to one" if is_open else None
