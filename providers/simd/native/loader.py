"""Puts linked functions into this process's executable memory."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from mortise.compiler.errors import DeviceFault
from mortise.system import host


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
        content, entries = bytearray(), []
        try:
            for function in functions:
                content += bytes(-len(content) % function.alignment)
                start = len(content)
                content += function.content
                entries.append(start + function.entry)
                for place, name in function.imports:
                    struct.pack_into("<Q", content, start + place, host.c_function(name))
            self._memories = [host.load_code(content or b"\0")]
        except OSError as error:
            raise DeviceFault(f"a kernel cannot be loaded: {error.strerror}") from None
        self.addresses = [self._memories[0].address + entry for entry in entries]
        """Where generated code calls them."""

    def entry_points(self) -> list[int]:
        """Where Python calls them, with up to four integers."""
        entries = list(map(host.entry_point, self.addresses))
        self._memories += entries
        return [entry.address for entry in entries]
