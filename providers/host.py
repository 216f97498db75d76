"""What the process may use of this machine."""

import contextlib
import ctypes
import math
import mmap
import os
import sys
from functools import cache
from pathlib import Path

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


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores within the process's affinity, held to its container's CPU quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    # Two threads on one core share its multiply-add units, and gain nothing.
    topology = "sys/devices/system/cpu/cpu{}/topology/core_cpus_list"
    cores = {_text(root / topology.format(n)) or str(n) for n in os.sched_getaffinity(0)}
    return max(1, min([len(cores), *_quotas(root)]))


@cache
def level2_bytes() -> int:
    """The size of a core's L2 cache, or 0 where the system does not say."""
    size = _text(Path("/sys/devices/system/cpu/cpu0/cache/index2/size")).removesuffix("K")
    return int(size) * 1024 if size.isdigit() else 0


def may_have_a_gpu(root: Path = Path("/")) -> bool:
    """False only on Linux without a GPU's device file. Asking OpenCL takes as long as a start."""
    if sys.platform != "linux" or any(map(os.environ.get, _OPENCL_REDIRECTS)):
        return True
    with contextlib.suppress(OSError):
        return any(name.startswith(_GPU_FILES) for name in os.listdir(root / "dev"))
    return True


def executable_memory_refusal() -> str | None:
    """Why this thread cannot run code that it has generated; None if it can.

    A process may give up that right at any time, so the answer is found anew by each call, which
    takes a few microseconds.
    """
    if os.name != "posix":
        return None
    with mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as page:
        return make_executable(page)


def make_executable(pages: mmap.mmap) -> str | None:
    """Trade the right to write to the pages for that to run them, or say why that is refused."""
    address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(pages)))
    rights = mmap.PROT_READ | mmap.PROT_EXEC
    if c_library().mprotect(address, ctypes.c_size_t(len(pages)), rights) == 0:
        return None
    return (
        f"the system forbids executable memory (mprotect: {os.strerror(ctypes.get_errno())}); "
        "look for systemd's MemoryDenyWriteExecute, or a seccomp or SELinux policy"
    )


@cache
def c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _quotas(root: Path) -> list[int]:
    """In cores, those of the process's control group and of all above it, in either version."""
    groups, limits = root / "sys/fs/cgroup", []
    entries = [line.split(":", 2) for line in _text(root / "proc/self/cgroup").splitlines()]
    for _, controllers, path in entries or [["", "cpu", ""]]:
        own = Path(path.lstrip("/"))
        for folder in (own, *own.parents):
            if not controllers:
                limits.append(_text(groups / folder / "cpu.max").split())
            elif "cpu" in controllers.split(","):
                for place in (groups / "cpu" / folder, groups / controllers / folder):
                    limits.append([_text(place / f"cpu.cfs_{x}_us") for x in ("quota", "period")])
    given = [limit for limit in limits if len(limit) == 2 and all(map(str.isdigit, limit))]
    return [math.ceil(int(quota) / int(period)) for quota, period in given]


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
