"""A compiled stage as data without addresses. `SimdProgram` loads and runs it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from mortise.compiler.dtypes import Array, DType
from mortise.compiler.dump import DumpFolder
from mortise.compiler.kernel.parameters import ValueTable
from mortise.compiler.schedule import layout
from mortise.compiler.schedule.memory import plan_memory
from mortise.compiler.sizes.guards import is_iterated
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, Symbol, round_up, total
from mortise.providers.compiled.profiler import LaunchSummary, summarise
from mortise.providers.compiled.program import StageGraph
from mortise.providers.simd.iterations import CompiledLaunches
from mortise.providers.simd.kernel import CompiledKernel, emitted
from mortise.providers.simd.kernels.jumps import NextIteration
from mortise.providers.simd.microkernels.interface import MicroKernel
from mortise.providers.simd.native import jit
from mortise.providers.simd.native.caches import CACHE_LINE
from mortise.providers.simd.native.dispatch import JUMP, LaunchField
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.target import Target
from mortise.providers.simd.planning.plan import SimdLaunch

FIRST_OPERAND = JUMP + 1

_EMPTY_ASM = re.compile(r"\t(#|//)(NO_)?APP\n")
"""The marks round the empty inline assembly that keeps values in their registers."""


@dataclass(frozen=True)
class ProgramImage:
    """It holds only plain data, symbolic integers and arrays, so it can be pickled.

    Kernels find all that they need in one array of *values*, by place: first the error flag and the
    jump, then the addresses of inputs, outputs and the arena's slots, then sizes and constants.
    """

    kernels: list[CompiledKernel]
    launches: Array
    """Rows of `LaunchField`, where FUNCTION indexes `kernels` and PARAMETERS `parameter_places`."""
    parameter_places: Array
    values: list[Size]
    """Those that are addresses, or that a loop computes, are 0 here."""
    constants: dict[int, Array]
    """By the place of each one's address."""
    microkernels: dict[int, tuple[bytes, ...]]
    """The object code of each `MicroKernel`, by the place of the table's address."""
    symbols: Sequence[Symbol]
    """Those of the stage. Sizes may also depend on `THREADS`."""
    first_arena_slot: int
    arena_slot_bytes: list[Size]
    scratch_bytes: list[Size]
    """What each kernel needs for each thread."""
    parallel_cost: Size
    """Roughly the cycles of the launches that threads can share."""
    output_names: Sequence[str]
    output_dtypes: list[DType]
    output_shapes: list[Shape]
    check_messages: list[str]
    loop_checks: list[int]
    """For each loop, the check that means a failed guard. The next one means a lack of room. The
    message of both is the loop's name."""
    summaries: list[LaunchSummary]


def build_image(launches: Sequence[SimdLaunch], graph: StageGraph, target: Target) -> ProgramImage:
    """It links nothing, so the target need not be this machine."""
    compiled = CompiledLaunches(launches, target)
    launches, kernels = compiled.launches, compiled.kernels
    numbers = {kernel: number for number, kernel in enumerate(dict.fromkeys(kernels))}
    memory = plan_memory([(*x.buffers, *x.keeps_alive) for x in launches], CACHE_LINE)
    operands: list[layout.Buffer] = [*map(layout.InputBuffer, range(len(graph.inputs)))]
    operands += map(layout.OutputBuffer, range(len(graph.outputs)))
    places = {buffer: place for place, buffer in enumerate(operands, FIRST_OPERAND)}
    first_arena_slot = FIRST_OPERAND + len(places)
    places.update((buffer, first_arena_slot + slot) for buffer, slot in memory.slot_of.items())
    table = ValueTable(first_arena_slot + len(memory.slot_bytes), places)

    rows = []
    parameter_places: list[int] = []
    loop_checks = []
    for number, (launch, kernel) in enumerate(zip(launches, kernels, strict=True)):
        if isinstance(launch.kernel, NextIteration):
            loop_checks.append(len(table.check_messages) + launch.kernel.first_check)
        geometry = map(table.place, compiled.geometry(number))
        rows.append([numbers[kernel], len(parameter_places), *geometry])
        own = table.add_launch(kernel.parameters, launch.buffers, launch.check_messages)
        parameter_places += own

    constants, microkernels = {}, {}
    for buffer, place in table.places.items():
        if isinstance(buffer, layout.WeightBuffer):
            constants[place] = buffer.weight.derived("host", buffer.weight.array)
        elif isinstance(buffer, layout.PreparedBuffer):
            constants[place] = buffer.memory
        elif isinstance(buffer, MicroKernel):
            microkernels[place] = _object_codes(buffer)
    summaries = [
        summarise(graph, number, launch.kernel, launch.buffers, launch.origins, launch.flops)
        for number, launch in enumerate(launches)
    ]
    if graph.dump:
        _dump_code(launches, summaries, target, graph.dump)
    return ProgramImage(
        kernels=list(numbers),
        launches=np.array(rows, np.int64).reshape(-1, len(LaunchField)),
        parameter_places=np.array(parameter_places, np.int32),
        values=[0 if is_iterated(value) else value for value in table.values],
        constants=constants,
        microkernels=microkernels,
        symbols=graph.symbols,
        first_arena_slot=first_arena_slot,
        arena_slot_bytes=[round_up(compiled.largest(n), CACHE_LINE) for n in memory.slot_bytes],
        scratch_bytes=[round_up(compiled.largest(x.scratch_bytes), CACHE_LINE) for x in numbers],
        parallel_cost=total(
            compiled.largest(kernel.cost * launch.repeats)
            for launch, kernel in zip(launches, kernels, strict=True)
            if kernel.units != 1
        ),
        output_names=graph.output_names,
        output_dtypes=[tensor.dtype for tensor in graph.outputs],
        output_shapes=[tensor.shape for tensor in graph.outputs],
        check_messages=table.check_messages,
        loop_checks=loop_checks,
        summaries=summaries,
    )


@cache
def _object_codes(table: MicroKernel) -> tuple[bytes, ...]:
    return tuple(map(jit.compiled, table.functions()))


def _dump_code(
    launches: Sequence[SimdLaunch], summaries: list[LaunchSummary], target: Target, dump: DumpFolder
) -> None:
    """The caches hold only object code, so each distinct function is generated again for this."""
    function_of, assembly = cache(emitted), cache(jit.assembly)
    comment = "#" if target.is_x86 else "//"

    def write(stem: str, function: NativeFunction, note: str) -> None:
        dump.write(f"{stem}.ll", f"; {note}\n{jit.source_of(function)}\n")
        dump.write(f"{stem}.s", f"{comment} {note}\n" + _EMPTY_ASM.sub("", assembly(function)))

    tables: set[MicroKernel] = set()
    for launch, summary in zip(launches, summaries, strict=True):
        called = [buffer for buffer in launch.buffers if isinstance(buffer, MicroKernel)]
        tables.update(called)
        calls = "".join(f"; calls microkernels/{table.name}_*" for table in called)
        write(summary.name, function_of(launch.kernel, target), summary.title + calls)
    for table in tables:
        for number, function in enumerate(table.functions(), 1):
            write(
                f"microkernels/{table.name}_{number}",
                function,
                f"Multiplies {(number - 1) % table.mr + 1} rows",
            )
