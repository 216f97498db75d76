"""Builds OpenCL programs: once for a context, and from the disk cache where it can."""

import contextlib
import sqlite3
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import cast

import pyopencl as cl

from mortise.compiler import cache
from mortise.compiler.kernel.opencl import HELPERS
from mortise.providers.opencl.driver.context import OpenCLContext
from mortise.providers.opencl.driver.devices import DeviceInfo, driver_call, require_usable
from mortise.providers.opencl.driver.division import with_exact_division

_building = threading.Lock()
"""Runs that need the same kernels at once build them once. The warning filters, which a build
changes and restores, also belong to all threads."""


class BuiltProgram:
    def __init__(self, program: cl.Program) -> None:
        self._program = program

    def binary(self, context: OpenCLContext) -> bytes | None:
        """None where the driver has a cache of its own, and would compile more to make one."""
        if context.info.caches_programs:
            return None
        with driver_call("read a program's binary"):
            return _binary_of(self._program, context)

    def kernel(self, name: str) -> cl.Kernel:
        """A kernel object with arguments of its own."""
        try:
            return cl.Kernel(self._program, name)
        except (OSError, sqlite3.Error):  # pyopencl keeps its argument setters on the disk.
            cl._PYOPENCL_NO_CACHE = True
            return cl.Kernel(self._program, name)


def program_source(info: DeviceInfo, kernels: Sequence[str]) -> str:
    """The kernels, after the definitions that they use."""
    source = "\n".join(kernels)
    features = "".join(x.source for x in info.features if x.marker in source)
    return features + HELPERS * ("_half(" in source) + with_exact_division(source, info)


def build_options(info: DeviceInfo, source: str) -> list[str]:
    standard = max(["CL1.2", *(x.standard for x in info.features if x.marker in source)])
    exact = ["-cl-fp32-correctly-rounded-divide-sqrt"] * info.divides_exactly
    # Later versions let the last work-group be smaller, and their code has to allow for that.
    uniform = ["-cl-uniform-work-group-size"] * (standard != "CL1.2")
    return [f"-cl-std={standard}", "-w", *uniform, *exact]


def build(
    context: OpenCLContext, kernels: Sequence[str], binary: bytes | None = None
) -> BuiltProgram:
    """`binary` is what the same driver has made of these kernels before."""
    info, source = context.info, program_source(context.info, kernels)
    options = build_options(info, source)
    key = cache.key_of("opencl", info.name, info.driver, info.version, *options, source)
    built: BuiltProgram | None = context.programs.get(key)
    if built is not None:
        return built
    require_usable(context.queue.device)
    with _building, driver_call(f"build a program for {info.name!r}"), warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        built = context.programs.get(key) or BuiltProgram(
            _load(context, source, options, key, binary)
        )
        context.programs[key] = built
    return built


def _load(
    context: OpenCLContext, source: str, options: list[str], key: str, binary: bytes | None
) -> cl.Program:
    device = context.queue.device
    is_cached_by_us = not context.info.caches_programs
    for code in filter(None, _stored_binaries(key, binary)) if is_cached_by_us else ():
        # A driver may change without changing any version, and then rejects its old binaries.
        with contextlib.suppress(cl.Error):
            return cast(cl.Program, cl.Program(context.cl_context, [device], [code]).build(options))
    context.programs_built += 1
    # Given text, pyopencl's own class would keep a second cache of binaries.
    bare = cl._cl._Program(context.cl_context, source)
    program: cl.Program = cl.Program(bare).build(options, [device])
    if is_cached_by_us:
        cache.write(key, _binary_of(program, context))
    return program


def _stored_binaries(key: str, given: bytes | None) -> Iterator[bytes | None]:
    yield given
    yield cache.read(key)


def _binary_of(program: cl.Program, context: OpenCLContext) -> bytes:
    return program.binaries[list(program.devices).index(context.queue.device)]
