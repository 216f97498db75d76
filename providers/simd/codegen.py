"""Generates the code of a stage's launches, and lays them out as a program image."""

import re
from collections.abc import Sequence
from functools import cache

import numpy as np

from mortise.compiler.dump import DumpFolder
from mortise.compiler.kernel.parameters import ValueTable
from mortise.compiler.schedule import layout
from mortise.compiler.schedule.memory import plan_memory
from mortise.compiler.sizes.bounds import wrapped
from mortise.compiler.sizes.evaluation import evaluator
from mortise.compiler.sizes.guards import is_iterated
from mortise.compiler.sizes.symbolic import round_up, total
from mortise.providers.compiled.profiler import LaunchSummary, Profiler, summarise
from mortise.providers.compiled.program import StageGraph
from mortise.providers.registry import SIMD
from mortise.providers.simd.image import ProgramImage
from mortise.providers.simd.iterations import CompiledLaunches
from mortise.providers.simd.kernel import StageCode, emitted
from mortise.providers.simd.kernels.jumps import NextIteration
from mortise.providers.simd.kernels.task import THREADS
from mortise.providers.simd.microkernels.interface import MicroKernel
from mortise.providers.simd.native import jit
from mortise.providers.simd.native.caches import CACHE_LINE
from mortise.providers.simd.native.function import NativeFunction
from mortise.providers.simd.native.memory import Slabs
from mortise.providers.simd.native.records import FIRST_OPERAND, LaunchField
from mortise.providers.simd.native.target import Target
from mortise.providers.simd.planning import planner
from mortise.providers.simd.planning.plan import SimdLaunch, SimdOptions

_EMPTY_ASM = re.compile(r"\t(#|//)(NO_)?APP\n")
"""The marks round the empty inline assembly that keeps values in their registers."""


def build_image(
    graph: StageGraph, target: Target, slabs: Slabs, options: SimdOptions, threads: int
) -> ProgramImage:
    """It loads nothing, so the target need not be this machine."""
    with jit.Batch(threads) as batch:
        code = StageCode(target, batch)
        launches = planner.plan_launches(graph, target, slabs, options, code.prepare)
        return _image(CompiledLaunches(launches, code), graph, code)


def _image(compiled: CompiledLaunches, graph: StageGraph, code: StageCode) -> ProgramImage:
    launches, kernels = compiled.launches, compiled.kernels
    distinct = {launch.kernel: kernel for launch, kernel in zip(launches, kernels, strict=True)}
    numbers = {description: number for number, description in enumerate(distinct)}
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
        rows.append([numbers[launch.kernel], len(parameter_places), *geometry])
        own = table.add_launch(kernel.parameters, launch.buffers, launch.check_messages)
        parameter_places += own

    constants, microkernels = {}, {}
    for buffer, place in table.places.items():
        if isinstance(buffer, layout.WeightBuffer):
            constants[place] = buffer.weight.derived("host", buffer.weight.array)
        elif isinstance(buffer, layout.PreparedBuffer):
            constants[place] = buffer.memory
        elif isinstance(buffer, MicroKernel):
            microkernels[place] = buffer
    summaries = [
        summarise(graph, number, launch.kernel, launch.buffers, launch.origins, launch.flops)
        for number, launch in enumerate(launches)
    ]
    if graph.dump:
        _dump_code(launches, summaries, code.target, graph.dump)
    values = [0 if is_iterated(value) else value for value in table.values]
    changing = [place for place, size in enumerate(values) if not isinstance(size, int)]
    parallel_cost = total(
        compiled.largest(kernel.cost * launch.repeats)
        for launch, kernel in zip(launches, kernels, strict=True)
        if kernel.units != 1
    )
    sizes = [
        [values[place] for place in changing],
        [round_up(compiled.largest(n), CACHE_LINE) for n in memory.slot_bytes],
        [0, *(round_up(compiled.largest(x.scratch_bytes), CACHE_LINE) for x in distinct.values())],
        [parallel_cost],
        *(tensor.shape for tensor in graph.outputs),
    ]
    function = evaluator([THREADS, *graph.symbols], sizes)
    code.finish()
    return ProgramImage(
        kernels=[kernel.code for kernel in distinct.values()],
        scheduler=code.scheduler(),
        launches=np.array(rows, np.int64).reshape(-1, len(LaunchField)),
        parameter_places=np.array(parameter_places, np.int32),
        values=np.array([wrapped(x) if isinstance(x, int) else 0 for x in values], np.int64),
        changing=np.array(changing, np.int64),
        constants=constants,
        microkernels={place: code.functions_of(x) for place, x in microkernels.items()},
        sizes=function,
        arena_slots=slice(first_arena_slot, first_arena_slot + len(memory.slot_bytes)),
        output_names=graph.output_names,
        output_dtypes=[tensor.dtype for tensor in graph.outputs],
        check_messages=table.check_messages,
        loop_checks=loop_checks,
        profiler=Profiler(SIMD, graph.symbols, summaries),
    )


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
