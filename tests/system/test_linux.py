import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

from mortise.providers.simd.native.target import NAMED_TARGETS, arm_target
from mortise.system.linux import Linux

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
    assert Linux(tmp_path).usable_cores() == expected


def test_opencl_is_not_asked_for_a_gpu_without_a_device_file(tmp_path, monkeypatch):
    for name in ("OCL_ICD_FILENAMES", "OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "dev" / "shm").mkdir(parents=True)
    assert not Linux(tmp_path).may_have_a_gpu()
    (tmp_path / "dev" / "nvidia0").touch()
    assert Linux(tmp_path).may_have_a_gpu()


DOT_PRODUCTS, I8MM_AND_BF16, THEIR_SVE_FORMS = 0x10_0000, 0x6000, 0x1200
SLOW_MATRICES = {"has_fast_matrices": False, "has_fast_bfloat16": False}


@pytest.mark.parametrize(
    ("hwcap", "hwcap2", "midr", "name", "traits"),
    [
        (0x887, 0, "0x00000000410fd083", "neon", {}),  # Cortex-A72
        (DOT_PRODUCTS, THEIR_SVE_FORMS, "0x00000000413fd0c1", "neon-dotprod", {}),
        (DOT_PRODUCTS, I8MM_AND_BF16, "0x00000000411fd401", "neon-i8mm", {}),  # Neoverse V1
        (DOT_PRODUCTS, I8MM_AND_BF16, "", "neon-i8mm", {}),
        (DOT_PRODUCTS, I8MM_AND_BF16, "0x00000000610f0000", "neon-i8mm", SLOW_MATRICES),  # Apple
    ],
)
def test_an_arm_core_gets_the_target_that_suits_it(hwcap, hwcap2, midr, name, traits, tmp_path):
    system, folder = Linux(tmp_path), tmp_path / "sys/devices/system/cpu/cpu0/regs/identification"
    system.libc = SimpleNamespace(getauxval=lambda entry: {16: hwcap, 26: hwcap2}[entry.value])
    if midr:
        folder.mkdir(parents=True)
        (folder / "midr_el1").write_text(midr + "\n")
    assert arm_target(system.arm_core()) == replace(NAMED_TARGETS[name], **traits)
