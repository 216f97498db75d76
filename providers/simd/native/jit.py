"""From functions' instructions to machine code, through the disk cache and on several cores."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Self

from mortise.compiler import cache, progress
from mortise.compiler.kernel.llvm import render
from mortise.providers.run_state import raise_if_cancelled
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.linker import link
from mortise.providers.simd.native.llvm_module import TOOLCHAIN, LlvmModule, triple
from mortise.providers.simd.native.loader import Code, MachineCode

_MOST_HELPERS = 6
"""Python cannot write kernels for more."""

Receiver = Callable[[MachineCode], object]


class _Job(NamedTuple):
    key: str
    module: LlvmModule


class Batch:
    """LLVM compiles on other threads, while this one goes on to write the next functions.

    Those threads do nothing else, because each return to Python has to wait for the GIL.
    """

    def __init__(self, threads: int = 1) -> None:
        self._most_helpers = min(threads - 1, _MOST_HELPERS)
        self._helpers: list[threading.Thread] = []
        self._waiting: deque[_Job] = deque()
        self._compiled: deque[_Job] = deque()
        self._receivers: dict[str, list[Receiver]] = {}
        self._count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._waiting.clear()
        for helper in self._helpers:
            helper.join()

    def add(self, function: NativeFunction, receiver: Receiver) -> None:
        """The receiver is called on this thread, at the latest by `finish`."""
        raise_if_cancelled()
        target, source = function.target, source_of(function)
        key = cache.key_of(
            source, triple(target), target.feature_list, TOOLCHAIN, str(function.needs_loop_passes)
        )
        if key in self._receivers:
            self._receivers[key].append(receiver)
        elif (known := cache.read(key)) is not None:
            receiver(link(known))
        else:
            self._waiting.append(_Job(key, LlvmModule(source, target, function.needs_loop_passes)))
            self._receivers[key], self._count = [receiver], self._count + 1
            self._start_helper()
        self._deliver()

    def finish(self) -> None:
        while self._compile_next():
            self._deliver()
            raise_if_cancelled()
        for helper in self._helpers:
            helper.join()
        self._deliver()
        assert not self._receivers, "a thread of the compiler has failed"

    def _start_helper(self) -> None:
        self._helpers = [helper for helper in self._helpers if helper.is_alive()]
        if len(self._helpers) < self._most_helpers:
            helper = threading.Thread(target=self._help, name="mortise-llvm")
            with contextlib.suppress(RuntimeError):  # No thread can be had, so this one compiles.
                helper.start()
                self._helpers.append(helper)
        if not self._helpers:
            self._compile_next()

    def _help(self) -> None:
        while self._compile_next():
            pass

    def _compile_next(self) -> bool:
        try:
            job = self._waiting.popleft()
        except IndexError:
            return False
        job.module.compile()
        self._compiled.append(job)
        return True

    def _deliver(self) -> None:
        while self._compiled:
            key, module = self._compiled.popleft()
            cache.write(key, elf := module.take_output())
            code = link(elf)
            for receiver in self._receivers.pop(key):
                receiver(code)
        progress.report("compiling kernel", self._count - len(self._receivers), self._count)


def compiled(function: NativeFunction) -> MachineCode:
    found: list[MachineCode] = []
    with Batch() as batch:
        batch.add(function, found.append)
        batch.finish()
    return found[0]


def load(function: NativeFunction) -> Code:
    return Code([compiled(function)])


def assembly(function: NativeFunction) -> str:
    """The function as the target's assembly language. The target need not be this machine."""
    module = LlvmModule(source_of(function), function.target, function.needs_loop_passes)
    module.compile(assembly=True)
    return module.take_output().decode()


def source_of(function: NativeFunction) -> str:
    bits = 32 * function.lanes
    # Without the widths, LLVM splits 512-bit vectors on CPUs for which it prefers 256.
    widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
    # Windows grows a stack one page at a time, and keeps nothing below the stack pointer.
    stack = 'noredzone "probe-stack"="inline-asm"' * function.target.is_x86
    return render(function, f'"target-cpu"="{function.target.cpu}" {widths} {stack}')
