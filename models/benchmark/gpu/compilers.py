"""Four GPUs, each with the compiler that turns a kernel into its machine code.

`make gpu-tools` installs the compilers. None of them needs the GPU.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from os import environ
from pathlib import Path
from typing import NamedTuple

from models.benchmark.gpu.assembly import MainLoop, Syntax, main_loop
from mortise.providers.opencl.driver.devices import DeviceInfo
from mortise.providers.opencl.driver.features import features_of
from mortise.providers.opencl.driver.programs import build_options

_TOOLS = Path(sys.prefix) / "gpu-tools"
_CLANG = ["clang-19", "-x", "cl", "-O3", "-S", "hot.cl", "-o", "hot.s"]

_SASS = Syntax(
    r"\s+/\*[0-9a-f]+\*/\s+(?!NOP)", r"(\.L_x_\d+):", r"BRA.*`\((.+)\)", r"\b(FFMA|HFMA2 |IDP)"
)
_GCN = Syntax(
    r"\t[a-z]", r"(\.LBB\w+):", r"s_c?branch\w* (\S+)", r"v_(pk_)?(fma|mac|mad)\w*_f(16|32)|v_dot4"
)
_XE = Syntax(
    r"[ (].*?\w",
    r"(\w+):",
    r"\b(?:while|jmpi|goto\S*) .*?(\w+)\s*(?:{.*)?//",
    r" mad .*?>:h?f |dp4a",
)


class Compiled(NamedTuple):
    registers: int
    """For a work-item, in 32-bit words."""
    spilled: int
    """In bytes."""
    occupancy: float
    """The part of a compute unit's work-items that registers and local memory leave room for."""
    loop: MainLoop
    assembly: str


class Target(NamedTuple):
    device: DeviceInfo
    compile_in: Callable[[Path, list[str], int], Compiled]

    def compile(self, source: str, group: int) -> Compiled:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "hot.cl").write_text(source)
            return self.compile_in(Path(folder), build_options(self.device, source), group)


def _run(folder: Path, *command: str | Path, **variables: str) -> str:
    finished = subprocess.run(
        command, cwd=folder, env=environ | variables, capture_output=True, text=True
    )
    if finished.returncode:
        raise RuntimeError(
            f"{finished.stdout}{finished.stderr}\n{command[0]} ended with {finished.returncode}"
        )
    return finished.stdout + finished.stderr


def _number(pattern: str, text: str, default: int | None = None) -> int:
    found = re.search(pattern, text)
    if not found and default is not None:
        return default
    if not found:
        raise RuntimeError(f"the compiler's output has nothing like {pattern!r}")
    return int(found[1])


def _occupancy(group: int, most: int, by_registers: int, local: int, local_room: int) -> float:
    """`most` and `by_registers` count work-items, of which only whole groups can be resident."""
    return min(min(most, by_registers) // group, local_room // max(local, 1)) * group / most


def _nvidia(folder: Path, options: list[str], group: int) -> Compiled:
    target = ["-target", "nvptx64--nvidiacl", "-march=sm_90", "-nogpulib"]
    library = ["-mlink-builtin-bitcode", "/usr/lib/clc/nvptx64--nvidiacl.bc"]
    inner = [
        y
        for x in ("-target-feature", "+ptx80", "-cl-ext=+cl_khr_fp16", *library)
        for y in ("-Xclang", x)
    ]
    _run(folder, *_CLANG, *options, *target, *inner, "-Dget_global_offset(d)=0")
    # Unlike NVIDIA's own front end, clang does not pass the size of the group on.
    ptx = (folder / "hot.s").read_text()
    ptx = re.sub(r"(\.entry hot\([^)]*\))", rf"\1 .reqntid {group}, 1, 1", ptx)
    (folder / "hot.ptx").write_text(ptx)
    limit = [f"--maxrregcount={x.split('=')[1]}" for x in options if "maxrregcount" in x]
    log = _run(folder, _TOOLS / "bin/ptxas", "-v", "-arch=sm_90", *limit, "hot.ptx", "-o", "hot")
    assembly = _run(folder, _TOOLS / "bin/nvdisasm", "-c", "hot")
    registers, local = _number(r"Used (\d+) registers", log), _number(r"(\d+) bytes smem", log, 0)
    room = 65536 // (-(-registers // 8) * 8)
    occupancy = _occupancy(group, 2048, room, local + 1024, 228 << 10)
    spilled = _number(r"(\d+) bytes spill stores", log)
    return Compiled(registers, spilled, occupancy, main_loop(assembly, _SASS), assembly)


def _amd(name: str, waves: int, folder: Path, options: list[str], group: int) -> Compiled:
    library = f"--rocm-device-lib-path={_TOOLS}/lib/amdgcn/bitcode"
    _run(folder, *_CLANG, *options, "-target", "amdgcn-amd-amdhsa", f"-mcpu={name}", library)
    assembly = (folder / "hot.s").read_text()
    kernel = assembly[assembly.index("\nhot:") :]
    spilled = 4 * _number(r"\.vgpr_spill_count: +(\d+)", kernel)
    occupancy = _number(r"; Occupancy: (\d+)", kernel) / waves
    loop = main_loop(kernel[: kernel.index("\n.Lfunc_end")], _GCN)
    return Compiled(_number(r"\.vgpr_count: +(\d+)", kernel), spilled, occupancy, loop, assembly)


def _intel(folder: Path, options: list[str], group: int) -> Compiled:
    command = ["ocloc", "compile", "-file", "hot.cl", "-device", "tgllp"]
    dump = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(folder)}
    _run(folder, *command, "-options", " ".join(options), **dump)
    # The compiler tries several widths, and may try again after a spill. The last stands.
    path = max(folder.glob("*_simd*.asm"), key=lambda x: x.stat().st_mtime_ns)
    assembly, width = path.read_text(), _number(r"simd(\d+)", path.name)
    local = _number(r"LocalMemorySize = (\d+)", path.with_suffix(".cos").read_text(), 0)
    occupancy = _occupancy(group, 112 * width, 112 * width, local, 128 << 10)
    spilled = _number(r"\.spill size (\d+)", assembly, 0) // width
    # A thread's 128 registers of 32 bytes are divided among its work-items.
    return Compiled(128 * 8 // width, spilled, occupancy, main_loop(assembly, _XE), assembly)


def _gpu(name: str, vendor: str, units: int, group: int, local: int, has: str) -> DeviceInfo:
    return DeviceInfo(
        name=name,
        vendor=vendor,
        driver="",
        is_cpu=False,
        compute_units=units,
        largest_group=group,
        local_bytes=local << 10,
        largest_buffer=1 << 32,
        alignment=128,
        has_doubles=True,
        divides_exactly=True,
        caches_programs=False,
        features=features_of(name, has.split(), has_images=False),
    )


_AMD, _ROCM = "Advanced Micro Devices, Inc.", "cl_amd_device_attribute_query cl_khr_fp16"
_NEO = "cl_intel_subgroups cl_khr_fp16"
"""Debian's `ocloc` is too old to use the instruction for integer dot products."""

TARGETS = {
    "sm_90": Target(_gpu("H100", "NVIDIA", 132, 1024, 48, "cl_nv_compiler_options"), _nvidia),
    "gfx1030": Target(_gpu("gfx1030", _AMD, 40, 256, 64, _ROCM), partial(_amd, "gfx1030", 16)),
    "gfx90a": Target(_gpu("gfx90a", _AMD, 104, 256, 64, _ROCM), partial(_amd, "gfx90a", 8)),
    "Intel Xe": Target(_gpu("Iris Xe", "Intel(R) Corporation", 96, 512, 64, _NEO), _intel),
}
