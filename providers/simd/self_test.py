"""Simd proves that it works on this machine before it is given a model, and before it compiles."""

import ctypes
import math
from functools import cache

import numpy as np

from mortise.compiler.errors import DeviceFault
from mortise.providers.run_state import raise_if_cancelled
from mortise.providers.simd.native.loader import Code, MachineCode
from mortise.providers.simd.native.target import architecture, host_targets
from mortise.system import host

_STORE_SECOND_AT_FIRST = {
    "x86_64": "488937 c3",  # mov [rdi], rsi; ret
    "aarch64": "010000f9 c0035fd6",  # str x1, [x0]; ret
}

_compiler_failure: list[str] = []


def failure() -> str | None:
    """Why Simd cannot run here, as far as is known. It needs no LLVM."""
    if architecture() not in _STORE_SECOND_AT_FIRST:
        return f"it generates code for x86-64 and AArch64, and this is {architecture()}"
    return (
        host.executable_memory_refusal()
        or _running_failure()
        or next(iter(_compiler_failure), None)
    )


@cache
def _running_failure() -> str | None:
    try:
        word = np.zeros(1, np.int64)
        code = MachineCode(bytes.fromhex(_STORE_SECOND_AT_FIRST[architecture()]))
        _call(Code([code]), word.ctypes.data, 42)
        host.waiting(), host.c_function("PyThread_acquire_lock"), host_targets()
    except Exception as error:
        return f"its self-test failed: {error}"
    return None if word[0] == 42 else "its self-test failed: a call lost its arguments"


@cache
def require_compiler() -> None:
    """Raises `DeviceFault` unless LLVM's code, its constants and its calls of libm all work."""
    try:
        from mortise.compiler.dtypes import F32
        from mortise.providers.simd.native import jit
        from mortise.providers.simd.native.function import NativeFunction

        k = NativeFunction(next(iter(host_targets().values())))
        memory = k.pointer_argument(F32)
        memory.store(0, memory.load(0, k.lanes) * 1.5 + memory.load(0).call("sin"))
        x = np.arange(1, k.lanes + 1, dtype=np.float32)
        wanted = x * 1.5 + math.sin(1)
        _call(jit.load(k), x.ctypes.data)
        problem = None if np.allclose(x, wanted) else "a kernel gave wrong values"
    except (ImportError, OSError, AttributeError, RuntimeError) as error:
        raise_if_cancelled()
        problem = str(error)
    if problem is not None:
        _compiler_failure[:] = [f"its compiler's self-test failed: {problem}"]
        raise DeviceFault(_compiler_failure[0])


def _call(code: Code, first: int, second: int = 0) -> None:
    ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(*code.entry_points())(first, second)
