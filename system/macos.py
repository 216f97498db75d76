"""macOS, on Apple silicon and on Intel."""

import ctypes
import mmap

from mortise.system.interface import APPLE, ArmCore, Executable, Waiting
from mortise.system.posix import Posix

_CLOCK_UPTIME_RAW = 8
"""It is the clock of `time.perf_counter`, which profiles use."""
_MAP_JIT = 0x800


class MacOS(Posix):
    forbidders = "a hardened runtime without the entitlement com.apple.security.cs.allow-jit"

    def usable_cores(self) -> int:
        """Only the performance cores, since every launch waits for its slowest thread."""
        return self._sysctl("hw.perflevel0.physicalcpu") or self._sysctl("hw.physicalcpu") or 1

    def level2_bytes(self) -> int:
        sharers = self._sysctl("hw.perflevel0.cpusperl2") or 1
        return self._sysctl("hw.perflevel0.l2cachesize") // sharers or self._sysctl(
            "hw.l2cachesize"
        )

    def arm_core(self) -> ArmCore:
        """All of Apple's cores in Macs have dot products, even where an old macOS does not say."""
        found = (x for x in ("i8mm", "bf16") if self._sysctl(f"hw.optional.arm.FEAT_{x.upper()}"))
        return ArmCore(frozenset({"dotprod", *found}), APPLE)

    def waiting(self) -> Waiting:
        return super().waiting()._replace(clock_id=_CLOCK_UPTIME_RAW)

    def load_code(self, content: bytes | bytearray) -> Executable:
        """A hardened runtime may allow only `MAP_JIT`, and then only few such regions."""
        try:
            code = super().load_code(content)
        except OSError as refusal:
            try:
                code = self._load_into_jit_region(content)
            except OSError:
                raise refusal from None
        self.libc.sys_icache_invalidate(
            ctypes.c_void_p(code.address), ctypes.c_size_t(len(content))
        )
        return code

    def _load_into_jit_region(self, content: bytes | bytearray) -> Executable:
        """Each thread sees such a region as either writable or executable."""
        pages = self._jit_pages(len(content))
        self.libc.pthread_jit_write_protect_np(0)
        try:
            pages[:] = content
        finally:
            self.libc.pthread_jit_write_protect_np(1)
        return Executable(ctypes.addressof(ctypes.c_char.from_buffer(pages)), pages)

    def _jit_pages(self, nbytes: int) -> mmap.mmap:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_JIT
        return mmap.mmap(-1, nbytes, flags, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)

    def _sysctl(self, name: str) -> int:
        """0 for an unknown name. A value of 32 bits fills the lower half."""
        value, size = ctypes.c_int64(), ctypes.c_size_t(8)
        found = ctypes.pointer(value), ctypes.pointer(size)
        return (
            0
            if self.libc.sysctlbyname(name.encode(), *found, None, ctypes.c_size_t())
            else value.value
        )
