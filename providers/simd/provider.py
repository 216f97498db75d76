"""SimdExecutionProvider."""

import os
import platform
from collections.abc import Mapping, Sequence

from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.sizes.formula import Symbol
from mortise.providers.compiled.provider import CompilingProvider, Program
from mortise.providers.contract import Device, Option, Settings
from mortise.providers.simd.native.memory import Slabs
from mortise.providers.simd.native.pool import MOST_THREADS
from mortise.providers.simd.native.target import BASELINES, choose_target, host_targets
from mortise.providers.simd.planning.planner import plan_launches
from mortise.providers.simd.program import SimdProgram, Workspace


class SimdProvider(CompilingProvider):
    name = "SimdExecutionProvider"
    accepted_options = (
        Option("isa", "The instruction set; by default the CPU's best.", choices=tuple(BASELINES)),
    )

    @classmethod
    def unavailable_reason(cls) -> str | None:
        if os.name != "posix":
            return "its worker pool needs a POSIX system, such as Linux or macOS"
        if not host_targets():
            return f"it generates code for x86-64 and AArch64, and this is {platform.machine()}"
        return None

    @classmethod
    def devices(cls) -> list[Device]:
        return [Device("cpu:0", f"{platform.machine()} with {', '.join(host_targets())}")]

    def __init__(
        self, options: Mapping[str, object] | None = None, settings: Settings | None = None
    ) -> None:
        super().__init__(options, settings)
        self._target = choose_target(self.options["isa"])
        self._slabs = Slabs()
        self._workspace = Workspace()

    def build(
        self, symbols: Sequence[Symbol], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Program:
        launches = plan_launches(outputs, self._target, self._slabs, fusion=self.settings.optimize)
        threads = min(self.settings.threads, MOST_THREADS)
        return SimdProgram(
            launches, symbols, inputs, outputs, self._target, threads, self._workspace
        )
