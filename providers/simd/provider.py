"""SimdExecutionProvider."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from mortise.compiler.lazy import LazyModule
from mortise.providers.compiled.provider import ALLOCATOR, CompilingProvider
from mortise.providers.compiled.workspace import Workspace
from mortise.providers.contract import Device, Option, Settings
from mortise.providers.simd import self_test
from mortise.providers.simd.native.caches import CACHE_LINE, Caches
from mortise.providers.simd.native.memory import Slabs, allocate
from mortise.providers.simd.native.pool import MOST_THREADS
from mortise.providers.simd.native.target import (
    BASELINES,
    Target,
    architecture,
    choose_target,
    host_targets,
)
from mortise.providers.simd.program import SimdProgram
from mortise.providers.storable import Fingerprint, difference
from mortise.providers.tensors import HOST, Allocator, Block
from mortise.system import host

if TYPE_CHECKING:
    from mortise.providers.compiled.program import Program, StageGraph
    from mortise.providers.simd import codegen
    from mortise.providers.simd.image import ProgramImage
else:
    codegen = LazyModule("mortise.providers.simd.codegen")

_TRAITS = "splits_vectors", "has_fast_bfloat16", "has_fast_matrices"


class SimdProvider(CompilingProvider):
    name = "SimdExecutionProvider"
    capabilities = replace(CompilingProvider.capabilities, control_flow=True)
    accepted_options = (
        Option("isa", "The instruction set; by default the CPU's best.", choices=tuple(BASELINES)),
        Option(
            "precision",
            "With bf16, the weights of matrix products are stored in bfloat16.",
            default="fp32",
            choices=("fp32", "bf16"),
        ),
        Option(
            "winograd",
            "With off, no convolution uses Winograd's faster but less accurate algorithm.",
            default="auto",
            choices=("auto", "off"),
        ),
        ALLOCATOR,
    )

    @classmethod
    def unavailable_reason(cls) -> str | None:
        return self_test.failure()

    @classmethod
    def priority(cls) -> int:
        return 50

    @classmethod
    def devices(cls) -> list[Device]:
        return [Device("cpu:0", f"{architecture()} with {', '.join(host_targets())}")]

    def __init__(
        self, options: Mapping[str, object] | None = None, settings: Settings | None = None
    ) -> None:
        super().__init__(options, settings)
        self.target = self._chosen_target()
        self._bfloat16 = self.options["precision"] == "bf16"
        if self._bfloat16 and not _multiplies_bfloat16(self.target):
            self._bfloat16 = False
            lack = "precision=bf16 needs the avx512 or neon instruction set with its BF16 extension"
            warnings.warn(f"{lack}; computing in fp32", stacklevel=2)
        self._slabs = Slabs(self.allocator)
        self.threads = min(self.settings.threads, MOST_THREADS)
        # Plans are made for a power of two, so that similar thread counts share a cached one.
        self._thread_class = 1 << self.threads.bit_length() - 1 if self.threads >= 4 else 1
        new_arena = partial(_new_arena, self.allocator)
        self.workspace = Workspace(
            self.name, HOST, new_arena, sys.maxsize, CACHE_LINE, self.settings.keep_host_arenas
        )

    def _chosen_target(self) -> Target:
        return choose_target(self.options["isa"])

    def fingerprint(self) -> Fingerprint:
        target = self.target
        return super().fingerprint() | {
            "isa": target.isa,
            "precision": "bf16" if self._bfloat16 else "fp32",
            "winograd": self.options["winograd"],
            "features": sorted(target.features),
            "traits": (*(getattr(target, name) for name in _TRAITS), target.caches.l2),
            "threads": self._thread_class,
        }

    def mismatch(self, stored: Fingerprint) -> str | None:
        """Code for the same vectors serves, if the CPU has the extensions that it uses."""
        free = {name: stored[name] for name in ("features", "traits", "threads")}
        lacking = ", ".join(sorted(set(stored["features"]) - self.target.features))
        reason = difference(stored, self.fingerprint() | free)
        return reason or (f"its code needs a CPU with {lacking}" if lacking else None)

    def adopt(self, stored: Fingerprint) -> None:
        *traits, l2 = stored["traits"]
        self.target = replace(
            self.target,
            features=frozenset(stored["features"]),
            caches=Caches(l2),
            **dict(zip(_TRAITS, traits, strict=True)),
        )

    def build(self, graph: StageGraph) -> Program:
        return SimdProgram(self.image_of(graph), self)

    def image_of(self, graph: StageGraph) -> ProgramImage:
        self_test.require_compiler()
        from mortise.providers.simd.planning.plan import SimdOptions

        winograd = self.options["winograd"] == "auto"
        options = SimdOptions(self.settings.optimize, winograd, self._bfloat16, self._thread_class)
        threads = min(self.threads, host.usable_cores())
        return codegen.build_image(graph, self.target, self._slabs, options, threads)


def _multiplies_bfloat16(target: Target) -> bool:
    from mortise.compiler.dtypes import BF16
    from mortise.providers.simd.microkernels.instructions import instructions_for

    return bool(instructions_for(target, BF16))


def _new_arena(allocator: Allocator | None, nbytes: int) -> Block:
    if allocator is not None:
        return HOST.allocate(nbytes, allocator)
    # Untouched pages cost nothing, and room to grow saves faulting in a new arena for each size.
    room = min(3 * nbytes, 1 << 30) if host.reserves_freely else nbytes // 4
    return HOST.over(allocate(nbytes + room))
