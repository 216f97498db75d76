"""From a function's instructions to machine code, through the disk cache."""

from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from mortise.compiler import cache as disk
from mortise.compiler.kernel.llvm import render
from mortise.providers.run_state import raise_if_cancelled
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.linker import link
from mortise.providers.simd.native.loader import Code, MachineCode
from mortise.providers.simd.native.target import Target

_RECIPE = "1"
"""Part of the cache key: change it with the passes in `_optimised`."""


def load(function: NativeFunction) -> Code:
    return Code([compiled(function)])


def compiled(function: NativeFunction) -> MachineCode:
    raise_if_cancelled()
    target, source = function.target, source_of(function)
    key = disk.key_of(source, _triple(target), target.feature_list, toolchain())
    return link(disk.fetch(key, lambda: _machine(target).emit_object(_optimised(source, target))))


def toolchain() -> str:
    return f"{llvmlite.__version__} {_RECIPE}"


def assembly(function: NativeFunction) -> str:
    """The function as the target's assembly language. The target need not be this machine."""
    module = _optimised(source_of(function), function.target)
    return str(_machine(function.target).emit_assembly(module))


def source_of(function: NativeFunction) -> str:
    bits = 32 * function.lanes
    # Without the widths, LLVM splits 512-bit vectors on CPUs for which it prefers 256.
    widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
    return render(function, f'"target-cpu"="{function.target.cpu}" {widths}')


def _triple(target: Target) -> str:
    """Our linker reads ELF, whatever the system."""
    return f"{'x86_64' if target.is_x86 else 'aarch64'}-unknown-unknown-elf"


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # macOS and Windows keep that register for themselves.
    features = target.feature_list + ",+reserve-x18" * (not target.is_x86)
    return llvm.Target.from_triple(_triple(target)).create_target_machine(
        target.cpu, features, opt=2, reloc="pic", codemodel="small"
    )


def _optimised(source: str, target: Target) -> Any:
    machine = _machine(target)
    module = llvm.parse_assembly(source, llvm.create_context())  # The global one only grows.
    for declared in module.functions:  # LLVM gives attributes to each intrinsic that it knows.
        if declared.name.startswith("llvm.") and not any(declared.attributes):
            raise ValueError(f"LLVM has no intrinsic named {declared.name}")
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    # Kernels are vectorised and unrolled by hand.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_unrolling = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    manager = passes.getModulePassManager()
    manager.run(module, passes)
    # llvmlite's own `close` reaches a base class that frees nothing, and 60 KB would be lost.
    llvm.newpassmanagers.NewPassManager._dispose(manager)
    manager.detach()
    return module
