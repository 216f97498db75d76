"""SimdExecutionProvider."""

import os
import platform
import sys
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from mortise.compiler.dtypes import BF16
from mortise.providers.compiled.program import Program, StageGraph
from mortise.providers.compiled.provider import ALLOCATOR, CompilingProvider
from mortise.providers.compiled.workspace import Workspace
from mortise.providers.contract import Device, Option, Settings
from mortise.providers.host import executable_memory_refusal
from mortise.providers.simd.image import build_image
from mortise.providers.simd.microkernels.instructions import instructions_for
from mortise.providers.simd.native.caches import CACHE_LINE
from mortise.providers.simd.native.memory import Slabs, allocate
from mortise.providers.simd.native.pool import MOST_THREADS
from mortise.providers.simd.native.target import BASELINES, choose_target, host_targets
from mortise.providers.simd.planning.plan import SimdOptions
from mortise.providers.simd.planning.planner import plan_launches
from mortise.providers.simd.program import SimdProgram
from mortise.providers.tensors import HOST, Allocator, Block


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
        if os.name != "posix":
            return "its worker pool needs a POSIX system, such as Linux or macOS"
        if not host_targets():
            return f"it generates code for x86-64 and AArch64, and this is {platform.machine()}"
        return executable_memory_refusal()

    @classmethod
    def priority(cls) -> int:
        return 50

    @classmethod
    def devices(cls) -> list[Device]:
        return [Device("cpu:0", f"{platform.machine()} with {', '.join(host_targets())}")]

    def __init__(
        self, options: Mapping[str, object] | None = None, settings: Settings | None = None
    ) -> None:
        super().__init__(options, settings)
        self._target = choose_target(self.options["isa"])
        self._bfloat16 = self.options["precision"] == "bf16"
        if self._bfloat16 and not instructions_for(self._target, BF16):
            self._bfloat16 = False
            lack = "precision=bf16 needs the avx512 instruction set with its BF16 extension"
            warnings.warn(f"{lack}; computing in fp32", stacklevel=2)
        self._slabs = Slabs(self.allocator)
        new_arena = partial(_new_arena, self.allocator)
        self._workspace = Workspace(
            self.name, HOST, new_arena, sys.maxsize, CACHE_LINE, self.settings.keep_host_arenas
        )

    def build(self, graph: StageGraph) -> Program:
        winograd = self.options["winograd"] == "auto"
        options = SimdOptions(self.settings.optimize, winograd, self._bfloat16)
        launches = plan_launches(graph, self._target, self._slabs, options)
        image = build_image(launches, graph, self._target)
        return SimdProgram(image, min(self.settings.threads, MOST_THREADS), self._workspace)


def _new_arena(allocator: Allocator | None, nbytes: int) -> Block:
    if allocator is not None:
        return HOST.allocate(nbytes, allocator)
    # Untouched pages cost nothing, and room to grow saves faulting in a new arena for each size.
    return HOST.over(allocate(nbytes + min(3 * nbytes, 1 << 30)))
