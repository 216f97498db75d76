"""The instruction sets that code can be generated for, and which of them this CPU has."""

import platform
import sys
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from mortise.compiler.errors import InvalidArgument
from mortise.providers.simd.native import cpuid
from mortise.providers.simd.native.caches import Caches
from mortise.system import host
from mortise.system.interface import ARM, MICROSOFT, UNKNOWN, ArmCore


@dataclass(frozen=True)
class Target:
    """The machine that code is generated for. Tile and block sizes derive from this alone."""

    isa: str
    lanes: int
    """How many float32 values fill a vector register."""
    registers: int
    """How many vector registers there are."""
    cpu: str
    features: frozenset[str]
    splits_vectors: bool = False
    """Whether the core runs a vector as two halves, one after the other."""
    has_fast_bfloat16: bool = False
    """Whether dot products of bfloat16 beat float32. Intel's run at half its speed."""
    has_fast_matrices: bool = False
    """Whether Arm's matrix instructions beat its dot products."""
    caches: Caches = field(default_factory=Caches)

    @property
    def is_x86(self) -> bool:
        return self.isa != "neon"

    @property
    def is_amd(self) -> bool:
        return "sse4a" in self.features

    @property
    def converts_float16(self) -> bool:
        return not self.is_x86 or "f16c" in self.features

    @property
    def feature_list(self) -> str:
        return ",".join(f"+{feature}" for feature in sorted(self.features))


_AVX2 = frozenset({"avx2", "fma", "f16c", "bmi", "bmi2"})
_AVX512 = _AVX2 | {"avx512f", "avx512vl", "avx512bw", "avx512dq"}

# Best first. These are the baselines; the host's own best set also gets the host's extensions.
BASELINES = {
    "avx512": Target("avx512", 16, 32, "x86-64-v4", _AVX512),
    "avx2": Target("avx2", 8, 16, "x86-64-v3", _AVX2),
    "sse": Target("sse", 4, 16, "x86-64", frozenset({"sse2"})),
    "neon": Target("neon", 4, 32, "generic", frozenset({"neon"})),
}

_ZEN_3_AND_4 = 0x19


def _extended(isa: str, extensions: str, **traits: Any) -> Target:
    base = BASELINES[isa]
    return replace(base, features=base.features.union(extensions.split()), **traits)


NAMED_TARGETS = BASELINES | {
    "avx2-vnni": _extended("avx2", "avxvnni"),
    "avx512-vnni": _extended("avx512", "avx512vnni"),
    "avx512-bf16": _extended("avx512", "avx512vnni avx512vbmi avx512bf16"),
    "avx512-zen": _extended(
        "avx512",
        "avx512vnni avx512vbmi avx512bf16 sse4a",
        splits_vectors=True,
        has_fast_bfloat16=True,
    ),
    "neon-dotprod": _extended("neon", "dotprod"),
    "neon-i8mm": _extended(
        "neon", "dotprod i8mm bf16", has_fast_bfloat16=True, has_fast_matrices=True
    ),
}
"""The other machines that a model can be compiled for."""


def architecture() -> str:
    """That of this process, which may be emulated on a machine of another."""
    if sys.maxsize < 1 << 32:
        return "a 32-bit Python"
    if sys.platform == "win32":  # `platform` would ask for the machine's, and take long.
        return "x86_64" if "AMD64" in sys.version else "Windows on Arm"
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(platform.machine(), platform.machine())


@cache
def host_targets() -> dict[str, Target]:
    """The targets that run here, best first."""
    return {x.isa: replace(x, caches=Caches.of_host()) for x in _host_instruction_sets()}


def _host_instruction_sets() -> list[Target]:
    machine = architecture()
    if machine == "aarch64":
        return [arm_target(host.arm_core())]
    if machine != "x86_64":
        return []
    family, present = cpuid.identify()
    best, *others = (target for target in BASELINES.values() if target.features <= present)
    is_amd = "sse4a" in present
    splits = best.isa == "avx512" and is_amd and family == _ZEN_3_AND_4
    fast = is_amd and "avx512bf16" in present
    return [replace(best, features=present, splits_vectors=splits, has_fast_bfloat16=fast), *others]


def arm_target(core: ArmCore) -> Target:
    """Arm's own designs, which Microsoft's CPUs use too, run a matrix instruction as fast as a dot
    product. Apple's and Qualcomm's cores are assumed to gain nothing from one."""
    is_fast = "i8mm" in core.extensions and core.designer in (ARM, MICROSOFT, UNKNOWN)
    return _extended(
        "neon",
        " ".join(core.extensions),
        has_fast_bfloat16=is_fast and "bf16" in core.extensions,
        has_fast_matrices=is_fast,
    )


def choose_target(isa: str | None) -> Target:
    targets = host_targets()
    if isa is not None and isa not in targets:
        raise InvalidArgument(f"isa={isa} cannot run on this CPU, which has: {', '.join(targets)}")
    return targets[isa or next(iter(targets))]
