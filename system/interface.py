"""What Mortise asks of an operating system.

Generated code follows the System V calling convention everywhere, so that a compiled model does not
depend on the system. `c_function` and `entry_point` adapt the calls that leave it and enter it.
"""

import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple


class Executable(NamedTuple):
    address: int
    owner: object
    """The memory is freed with it."""


class Waiting(NamedTuple):
    """The C functions with which the worker pool waits. 0 stands for one that the system lacks."""

    clock: int
    """It is called with `clock_id`, and the address of two words that sum to the time."""
    clock_id: int
    """If it is negative, that address is passed in its place."""
    clock_scale: int
    """The nanoseconds in a unit of the first word. The second word counts nanoseconds."""
    give_way: int
    current_cpu: int = 0
    get_affinity: int = 0
    set_affinity: int = 0


UNKNOWN, ARM, APPLE, MICROSOFT = 0, 0x41, 0x61, 0x6D


class ArmCore(NamedTuple):
    extensions: frozenset[str]
    """Those of dotprod, i8mm and bf16 that a program may use. The names are LLVM's."""
    designer: int = UNKNOWN
    """The field Implementer of the register MIDR_EL1."""


class System(ABC):
    reserves_freely = True
    """Whether memory costs nothing until it is touched."""

    # The processor

    def usable_cores(self) -> int:
        """The fast physical cores that the process may use."""
        return os.cpu_count() or 1

    def level2_bytes(self) -> int:
        """A core's share of its L2 cache, or 0 where the system does not say."""
        return 0

    def arm_core(self) -> ArmCore:
        """Only for AArch64, where a program cannot ask the CPU itself."""
        import numpy as np

        found = np.show_config(mode="dicts")["SIMD Extensions"]
        has_dot = "ASIMDDP" in (*found.get("baseline", ()), *found.get("found", ()))
        return ArmCore(frozenset(["dotprod"] * has_dot))

    def may_have_a_gpu(self) -> bool:
        """Asking OpenCL itself takes as long as a warm start."""
        return True

    # Threads and processes

    @abstractmethod
    def waiting(self) -> Waiting: ...

    @abstractmethod
    def at_fork(self, **handlers: Callable[[], object]) -> None:
        """Like `os.register_at_fork`."""

    @abstractmethod
    def interrupt(self) -> None:
        """As if Ctrl-C had been pressed. It also wakes a main thread that sleeps."""

    @abstractmethod
    def is_in_foreground(self) -> bool:
        """Whether a Ctrl-C that reaches this process also reaches its children."""

    @abstractmethod
    def is_program(self, path: str) -> bool:
        """Whether the system would start the file by itself."""

    def hold_over_forks(self, lock: Any, *, waits: bool = True) -> None:
        """A child finds the `RLock` free. With `waits`, no fork happens while a thread holds it."""
        self.at_fork(after_in_child=lambda: lock._at_fork_reinit())
        if waits:
            self.at_fork(before=lock.acquire, after_in_parent=lock.release)

    # Memory and code

    @abstractmethod
    def zeroed_pages(self, nbytes: int, *, huge: bool = False) -> mmap.mmap: ...

    @abstractmethod
    def drop_pages(self, pages: mmap.mmap, start: int, nbytes: int) -> None:
        """Take part of a file's mapping out of the resident set, if the system can."""

    @abstractmethod
    def load_code(self, content: bytes | bytearray) -> Executable:
        """On pages of its own, which are never both writable and executable. Else `OSError`."""

    def executable_memory_refusal(self) -> str | None:
        """A process may give up that right at any time, so each call finds the answer anew."""
        try:
            self.load_code(b"\0")
        except OSError as error:
            return str(error.strerror)
        return None

    @abstractmethod
    def c_function(self, name: str) -> int:
        """The address at which generated code calls a function of the C library or of Python."""

    def entry_point(self, address: int) -> Executable:
        """Where C calls a generated function of up to four integers."""
        return Executable(address, None)

    # Files

    @abstractmethod
    def open_shared(self, path: Path, *, follows_links: bool = True) -> BinaryIO:
        """For reading and mapping, while others may replace the file."""

    @abstractmethod
    def replace(self, new: Path, old: Path) -> None:
        """Rename a file over one that may be mapped. That may leave a `.part` file behind."""

    @abstractmethod
    def read_at(self, file: BinaryIO, start: int, nbytes: int) -> bytes:
        """Several threads may call this at once."""

    @abstractmethod
    def change_time_ns(self, file: Path | int, status: os.stat_result) -> int:
        """Unlike the time of modification, programs do not set this back."""

    @abstractmethod
    def distrust(self, file: BinaryIO, path: Path) -> str | None:
        """Why someone other than this user and the administrator could have written the file."""

    @abstractmethod
    def writes_for_others(self) -> bool:
        """Whether files that it makes readable would be trusted by the other users."""
