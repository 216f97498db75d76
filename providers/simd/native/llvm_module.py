"""One function on its way through LLVM. Several may be compiled at once, on any threads."""

import ctypes
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from mortise.compiler.kernel.llvm import ENTRY
from mortise.providers.simd.native.target import Target

TOOLCHAIN = f"{llvmlite.__version__} 2"
"""Part of the cache's keys: change the number with the passes or the machine's settings."""


class LlvmModule:
    def __init__(self, source: str, target: Target, needs_loop_passes: bool) -> None:
        self._machine = machine = _new_machine(target)
        self._module = module = llvm.parse_assembly(source, llvm.create_context())
        for declared in module.functions:  # LLVM gives attributes to each intrinsic that it knows.
            if declared.name.startswith("llvm.") and not any(declared.attributes):
                raise ValueError(f"LLVM has no intrinsic named {declared.name}")
        module.triple, module.data_layout = triple(target), str(machine.target_data)
        # Kernels are vectorised and unrolled by hand, and call nothing that could be inlined. So
        # the passes that simplify a function give code as fast as all of -O2, in half the time.
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling = False
        self._builder = llvm.create_pass_builder(machine, tuning)
        if needs_loop_passes:
            self._passes = self._builder.getFunctionPassManager()
        else:
            self._passes = llvm.create_new_function_pass_manager()
            self._passes.add_sroa_pass()
            self._passes.add_instruction_combine_pass()
            self._passes.add_simplify_cfg_pass()
        self._function = module.get_function(ENTRY)
        self._output: Any = None

    def compile(self, *, assembly: bool = False) -> None:
        """The slow part. llvmlite's lock is left out, since no two modules share anything."""
        optimise = ffi.lib.LLVMPY_RunNewFunctionPassManager._cfn
        generate = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
        optimise(self._passes, self._function, self._builder)
        self._error = ctypes.c_char_p()
        self._output = generate(self._machine, self._module, not assembly, self._error)

    def take_output(self) -> bytes:
        """The object file or the assembly, once."""
        # llvmlite's own `close` reaches a base class that frees nothing, and 60 KB would be lost.
        llvm.newpassmanagers.NewPassManager._dispose(self._passes)
        self._passes.detach()
        if not (output := self._output):
            raise RuntimeError(f"LLVM could not compile a kernel: {self._error.value!r}")
        start, size = ffi.lib.LLVMPY_GetBufferStart(output), ffi.lib.LLVMPY_GetBufferSize(output)
        content = ctypes.string_at(start, size)
        ffi.lib.LLVMPY_DisposeMemoryBuffer(output)
        return content


def triple(target: Target) -> str:
    """Our linker reads ELF, whatever the system."""
    return f"{'x86_64' if target.is_x86 else 'aarch64'}-unknown-unknown-elf"


def _new_machine(target: Target) -> Any:
    # macOS and Windows keep that register for themselves.
    features = target.feature_list + ",+reserve-x18" * (not target.is_x86)
    return _back_end(triple(target)).create_target_machine(
        target.cpu, features, opt=2, reloc="pic", codemodel="small"
    )


@cache
def _back_end(name: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(name)
