"""How much of this machine the process may use."""

import contextlib
import math
import os
from functools import cache
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores within the process's affinity, held to its container's CPU quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    # Two threads on one core share its multiply-add units, and gain nothing.
    cores = {
        _text(root / f"sys/devices/system/cpu/cpu{cpu}/topology/core_cpus_list") or str(cpu)
        for cpu in os.sched_getaffinity(0)
    }
    return max(1, min([len(cores), *_quotas(root)]))


@cache
def level2_bytes() -> int:
    """The size of a core's L2 cache, or 0 where the system does not say."""
    size = _text(Path("/sys/devices/system/cpu/cpu0/cache/index2/size")).removesuffix("K")
    return int(size) * 1024 if size.isdigit() else 0


def _quotas(root: Path) -> list[int]:
    groups = root / "sys/fs/cgroup"
    limits = [[_text(groups / f"cpu/cpu.cfs_{part}_us") for part in ("quota", "period")]]
    for line in _text(root / "proc/self/cgroup").splitlines():
        if line.startswith("0::/"):
            own = Path(line.removeprefix("0::/"))
            limits += [_text(groups / folder / "cpu.max").split() for folder in (own, *own.parents)]
    return [
        math.ceil(int(limit[0]) / int(limit[1]))
        for limit in limits
        if len(limit) == 2 and all(map(str.isdigit, limit))
    ]


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
