"""Puts linked functions into this process's executable memory."""

import ctypes
import mmap
import struct
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from mortise.compiler.errors import DeviceFault
from mortise.providers.host import c_library, make_executable


class MachineCode(NamedTuple):
    """A function with its constants."""

    content: bytes
    entry: int = 0
    alignment: int = 16
    imports: tuple[tuple[int, str], ...] = ()
    """Where the addresses of the C library's functions go, and their names."""


class Code:
    """Functions in memory, for as long as this object lives."""

    def __init__(self, functions: Sequence[MachineCode]) -> None:
        starts, end = [], 0
        for function in functions:
            starts.append(end + -end % function.alignment)
            end = starts[-1] + len(function.content)
        self._pages = mmap.mmap(-1, max(end, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        base = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        for start, function in zip(starts, functions, strict=True):
            self._pages[start : start + len(function.content)] = function.content
            for place, name in function.imports:
                struct.pack_into("<Q", self._pages, start + place, c_function(name))
        if reason := make_executable(self._pages):
            raise DeviceFault(f"a kernel cannot be loaded: {reason}")
        self.addresses = [base + n + x.entry for n, x in zip(starts, functions, strict=True)]


@cache
def c_function(name: str) -> int:
    return ctypes.cast(c_library()[name], ctypes.c_void_p).value or 0
