import os

import pytest

from mortise.providers.host import usable_cores

GROUPS = "sys/fs/cgroup"


def nested_v1(mount, limited):
    return {
        "proc/self/cgroup": "5:cpuset:/other\n4:cpu,cpuacct:/pod/app\n0::/",
        f"{GROUPS}/{mount}/{limited}/cpu.cfs_quota_us": "300",
        f"{GROUPS}/{mount}/{limited}/cpu.cfs_period_us": "100",
    }


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"proc/self/cgroup": "0::/", f"{GROUPS}/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/", f"{GROUPS}/cpu.max": "250000 100000"}, 3),
        ({"proc/self/cgroup": "0::/", f"{GROUPS}/cpu.max": "10000 100000"}, 1),
        ({"proc/self/cgroup": "0::/pod/app", f"{GROUPS}/pod/cpu.max": "200000 100000"}, 2),
        ({f"{GROUPS}/cpu/cpu.cfs_quota_us": "400", f"{GROUPS}/cpu/cpu.cfs_period_us": "100"}, 4),
        ({f"{GROUPS}/cpu/cpu.cfs_quota_us": "-1", f"{GROUPS}/cpu/cpu.cfs_period_us": "100"}, 8),
        (nested_v1("cpu", "pod/app"), 3),
        (nested_v1("cpu,cpuacct", "pod"), 3),
        (nested_v1("cpu,cpuacct", ""), 3),
        (nested_v1("cpu", "other"), 8),
        ({f"sys/devices/system/cpu/cpu{n}/topology/core_cpus_list": "0,4" for n in (0, 4)}, 7),
    ],
)
def test_threads_follow_affinity_siblings_and_quota(files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == expected
