"""A compiled stage as data without addresses. `SimdProgram` loads and runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mortise.compiler.arrays import Array, DType
from mortise.compiler.deferred import deferring
from mortise.providers.simd.native.loader import MachineCode

if TYPE_CHECKING:
    from mortise.providers.compiled.profiler import Profiler


@deferring("profiler")
@dataclass(eq=False, repr=False)
class ProgramImage:
    """Kernels find all that they need in one array of *values*, by place: first those of `records`,
    then the addresses of inputs, outputs and the arena's slots, then sizes and constants.
    """

    kernels: list[MachineCode]
    scheduler: tuple[MachineCode, ...]
    launches: Array
    """Rows of `LaunchField`, where FUNCTION indexes `kernels` and PARAMETERS `parameter_places`."""
    parameter_places: Array
    values: Array
    """Those that are addresses, that depend on a run's sizes, or that a loop computes are 0."""
    changing: Array
    """The places of those that depend on a run's sizes."""
    constants: dict[int, Array]
    """By the place of each one's address."""
    microkernels: dict[int, tuple[MachineCode, ...]]
    """The functions of each `MicroKernel`, by the place of their table's address."""
    sizes: Callable[..., tuple[tuple[int, ...], ...]]
    """Takes the number of threads and the stage's symbols. Gives the changing values, the bytes of
    the arena's slots, each kernel's scratch for a thread, the cycles of the launches that threads
    can share, and then each output's shape."""
    arena_slots: slice
    """The places of their addresses."""
    output_names: Sequence[str]
    output_dtypes: list[DType]
    check_messages: list[str]
    loop_checks: list[int]
    """For each loop, the check that means a failed guard. The next one means a lack of room. The
    message of both is the loop's name."""
    profiler: Profiler
