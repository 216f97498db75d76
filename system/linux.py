"""Linux, which tells about the machine and the process's limits in files."""

import contextlib
import ctypes
import math
import mmap
import os
from pathlib import Path

from mortise.system.interface import ArmCore, Waiting
from mortise.system.posix import Posix

_GPU_FILES = (
    "accel",
    "dri",
    "dxg",
    "galcore",
    "kfd",
    "kgsl",
    "mali",
    "nvgpu",
    "nvhost",
    "nvidia",
    "pvr",
)
_OPENCL_REDIRECTS = ("OCL_ICD_FILENAMES", "OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH")
"""They may name a remote or simulated device."""
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_EXTENSIONS = {"dotprod": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13), "bf16": (_AT_HWCAP2, 14)}
"""The bits of `asm/hwcap.h`. The kernel sets those that all cores have."""


class Linux(Posix):
    forbidders = "systemd's MemoryDenyWriteExecute, or a seccomp or SELinux policy"

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def usable_cores(self) -> int:
        """Those within the process's affinity, held to its container's CPU quota."""
        # Two threads on one core share its multiply-add units, and gain nothing.
        topology = "sys/devices/system/cpu/cpu{}/topology/core_cpus_list"
        cores = {self._text(topology.format(n)) or str(n) for n in os.sched_getaffinity(0)}
        return max(1, min([len(cores), *self._quotas()]))

    def level2_bytes(self) -> int:
        size = self._text("sys/devices/system/cpu/cpu0/cache/index2/size").removesuffix("K")
        return int(size) * 1024 if size.isdigit() else 0

    def arm_core(self) -> ArmCore:
        found = (
            name
            for name, (entry, bit) in _ARM_EXTENSIONS.items()
            if self.libc.getauxval(ctypes.c_ulong(entry)) >> bit & 1
        )
        midr = self._text("sys/devices/system/cpu/cpu0/regs/identification/midr_el1")
        return ArmCore(frozenset(found), int(midr or "0", 16) >> 24 & 0xFF)

    def may_have_a_gpu(self) -> bool:
        if not any(map(os.environ.get, _OPENCL_REDIRECTS)):
            with contextlib.suppress(OSError):
                return any(name.startswith(_GPU_FILES) for name in os.listdir(self._root / "dev"))
        return True

    def waiting(self) -> Waiting:
        plain = super().waiting()
        # Hardened services have a filter that ends the process if it sets an affinity.
        if "Seccomp:\t0" not in self._text("proc/self/status"):
            return plain
        return plain._replace(
            current_cpu=self.c_function("sched_getcpu"),
            get_affinity=self.c_function("sched_getaffinity"),
            set_affinity=self.c_function("sched_setaffinity"),
        )

    def zeroed_pages(self, nbytes: int, *, huge: bool = False) -> mmap.mmap:
        pages = super().zeroed_pages(nbytes)
        if huge:
            with contextlib.suppress(OSError):  # They may be turned off.
                pages.madvise(mmap.MADV_HUGEPAGE)
        return pages

    def _quotas(self) -> list[int]:
        """In cores, those of the process's control group and all above it, in either version."""
        groups, limits = Path("sys/fs/cgroup"), []
        entries = [line.split(":", 2) for line in self._text("proc/self/cgroup").splitlines()]
        for _, controllers, path in entries or [["", "cpu", ""]]:
            own = Path(path.lstrip("/"))
            for folder in (own, *own.parents):
                if not controllers:
                    limits.append(self._text(groups / folder / "cpu.max").split())
                elif "cpu" in controllers.split(","):
                    for place in (groups / "cpu" / folder, groups / controllers / folder):
                        names = "cpu.cfs_quota_us", "cpu.cfs_period_us"
                        limits.append([self._text(place / name) for name in names])
        given = [limit for limit in limits if len(limit) == 2 and all(map(str.isdigit, limit))]
        return [math.ceil(int(quota) / int(period)) for quota, period in given]

    def _text(self, path: Path | str) -> str:
        with contextlib.suppress(OSError):
            return os.fsdecode((self._root / path).read_bytes()).strip()
        return ""
