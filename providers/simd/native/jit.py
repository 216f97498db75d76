"""From a function's instructions to machine code in this process, through the disk cache."""

import itertools
from functools import cache, lru_cache
from typing import Any
from weakref import WeakValueDictionary

import llvmlite
import llvmlite.binding as llvm

from mortise.compiler import cache as disk
from mortise.compiler.errors import DeviceFault
from mortise.compiler.kernel.llvm import ENTRY, render
from mortise.providers.host import executable_memory_refusal
from mortise.providers.run_state import raise_if_cancelled
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.target import Target

_RECIPE = "1"
"""Part of the cache key: change it with the passes in `_optimised`."""

_LIBRARIES_PER_ENGINE = 64
"""An engine keeps some 7 KB for each library that it ever had, so engines are retired."""

_library_numbers = itertools.count()


class Code:
    """A function in memory, for as long as this object lives."""

    def __init__(self, object_code: bytes) -> None:
        # LLVM aborts the process if it cannot make the code executable.
        if reason := executable_memory_refusal():
            raise DeviceFault(f"a kernel cannot be loaded: {reason}")
        builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
        number = next(_library_numbers)
        engine = _engine(number // _LIBRARIES_PER_ENGINE)
        self._library = builder.export_symbol(ENTRY).link(engine, f"mortise{number}")
        self.address: int = self._library[ENTRY]


_linked: WeakValueDictionary[bytes, Code] = WeakValueDictionary()


def load(function: NativeFunction) -> Code:
    return link(compiled(function))


def compiled(function: NativeFunction) -> bytes:
    """The function as an object file."""
    raise_if_cancelled()
    target, source = function.target, source_of(function)
    key = disk.key_of(source, _triple(target), target.feature_list, toolchain())
    return disk.fetch(key, lambda: _machine(target).emit_object(_optimised(source, target)))


def link(object_code: bytes) -> Code:
    code = _linked.get(object_code)
    if code is None:
        code = _linked[object_code] = Code(object_code)
    return code


def toolchain() -> str:
    return f"{llvm.get_process_triple()} {llvmlite.__version__} {_RECIPE}"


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
    _, system = llvm.get_process_triple().split("-", 1)
    return f"{'x86_64' if target.is_x86 else 'aarch64'}-{system}"


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(_triple(target)).create_target_machine(
        target.cpu, target.feature_list, opt=2, reloc="pic", codemodel="small"
    )


@lru_cache(maxsize=1)
def _engine(generation: int) -> Any:
    """An engine lives on for as long as any of its libraries does."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink keeps a kernel's code and constants in one mapping, and calls out through stubs. The
    # default linker maps them apart, and aborts if they land beyond a 32-bit offset of each other.
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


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
