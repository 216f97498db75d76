"""Estimates how fast the NEON micro-kernels are, with llvm-mca's models of Arm's cores."""

import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from models.benchmark.tables import Cell, Table
from models.benchmark.track import Track
from mortise.compiler.dtypes import BF16, F16, F32, U8
from mortise.providers.simd.microkernels.broadcast import BroadcastMicroKernel
from mortise.providers.simd.microkernels.in_place import InPlaceMicroKernel
from mortise.providers.simd.microkernels.instructions import best_instruction
from mortise.providers.simd.microkernels.interface import MicroKernel
from mortise.providers.simd.microkernels.matrix import MatrixMicroKernel
from mortise.providers.simd.microkernels.weight_only import WeightOnlyMicroKernel
from mortise.providers.simd.native import jit
from mortise.providers.simd.native.target import NAMED_TARGETS
from mortise.providers.simd.planning.weight_only import weight_only_kernel

MCA = "llvm-mca-19"
CORES = {"N1": NAMED_TARGETS["neon-dotprod"], "V2": NAMED_TARGETS["neon-i8mm"]}
_PASSES = 100


class Multiplier(NamedTuple):
    mnemonics: str
    """A regular expression."""
    products: int
    sample: str
    """llvm-mca is asked for the rate of this line."""


MULTIPLIERS = {
    "fma": Multiplier("fmla", 4, "fmla v0.4s, v1.4s, v2.4s"),
    "smull": Multiplier("smull2?", 8, "smull v0.8h, v1.8b, v2.8b"),
    "sdot": Multiplier("sdot", 16, "sdot v0.4s, v1.16b, v2.16b"),
    "usdot": Multiplier("usdot|sudot", 16, "usdot v0.4s, v1.16b, v2.16b"),
    "bfdot": Multiplier("bfdot", 8, "bfdot v0.4s, v1.8h, v2.8h"),
    "smmla": Multiplier("smmla", 32, "smmla v0.4s, v1.16b, v2.16b"),
    "usmmla": Multiplier("usmmla", 32, "usmmla v0.4s, v1.16b, v2.16b"),
    "bfmmla": Multiplier("bfmmla", 16, "bfmmla v0.4s, v1.8h, v2.8h"),
}
"""By the `name` of the instruction."""


def estimates(_: Track) -> Table:
    table = Table(
        "Estimates for Arm",
        "**These figures are estimates, and none was measured on an Arm CPU.** "
        f"`{MCA}` simulates each NEON micro-kernel's loop on Neoverse N1 (Graviton 2) and V2 "
        "(Graviton 4), as if all data were in the L1 cache. The peak is the model's rate for the "
        "kernel's multiplying instruction alone. There is a figure for each tile, and a dash "
        "where the core lacks the instruction. The last two columns count multiply-adds in a "
        "cycle, for the first tile and for a single row.",
    )
    if not shutil.which(MCA):
        table.findings.append(f"Not estimated: {MCA} is missing; it is in Debian's llvm-19.")
        return table
    for title, tiles in kernels():
        widest = tiles[-1]
        row: dict[str, Cell] = {
            "micro-kernel": title,
            "tiles": ", ".join(f"{x.mr}x{x.nr}" for x in reversed(tiles)),
        }
        for core, target in CORES.items():
            runs = widest.target.features <= target.features
            shares = [round(100 * share_of_peak(x, core)) for x in reversed(tiles) if runs]
            row[f"% of peak on {core}"] = ", ".join(map(str, shares)) or None
        row["V2, first tile"] = products_per_cycle(widest, widest.mr, "V2")
        row["V2, one row"] = products_per_cycle(widest, 1, "V2")
        table.rows.append(row)
    table.findings.append("[Simd](simd.md#arm) explains the figures that are below 90%.")
    return table


def kernels() -> Iterator[tuple[str, Sequence[MicroKernel]]]:
    """Each variant of each micro-kernel, with the tiles that the planner can give it."""
    plain, dotprod, i8mm = (NAMED_TARGETS[x] for x in ("neon", "neon-dotprod", "neon-i8mm"))
    for target, dtype in ((plain, F32), (plain, U8), (dotprod, U8), (i8mm, U8), (i8mm, BF16)):
        dot = best_instruction(target, dtype)
        tiles = BroadcastMicroKernel.tiles(target, dot, has_column_sums=bool(dot.a_bias))
        yield f"`{dot.name}`", tiles
        if dtype != BF16:
            yield f"`{dot.name}`, convolution", [replace(x, indirect=True) for x in tiles]
        if dtype == F32:
            yield "`fma`, widening float16 weights", [replace(x, b_storage=F16) for x in tiles]
        if dot.a_bias:
            yield f"`{dot.name}`, B not constant", BroadcastMicroKernel.tiles(target, dot)
    matrices = MatrixMicroKernel.tiles(i8mm, U8)
    yield "`usmmla`", matrices
    yield "`usmmla`, convolution", [replace(x, indirect=True) for x in matrices]
    yield "`bfmmla`", MatrixMicroKernel.tiles(i8mm, BF16)
    without_matrices = replace(i8mm, has_fast_matrices=False)
    for target, is_int8 in (
        (plain, False),
        *((x, True) for x in (plain, dotprod, without_matrices, i8mm)),
    ):
        for bits, block in ((4, 32), (4, 128), (8, 128)):
            micro = weight_only_kernel(target, bits, block, quantises_a=is_int8)
            yield f"`{_name(micro)}`, {bits}-bit weights in blocks of {block}", [micro]


def share_of_peak(micro: MicroKernel, core: str) -> float:
    multiplier = MULTIPLIERS[_name(micro)]
    peak = multiplier.products / _reciprocal_throughput(multiplier.sample, core)
    return products_per_cycle(micro, micro.mr, core) / peak


@cache
def products_per_cycle(micro: MicroKernel, rows: int, core: str) -> float:
    """Only the products that the result needs count."""
    steps = micro.unroll if isinstance(micro, InPlaceMicroKernel) else 1
    report = _simulate("\n".join(one_pass(micro, rows)), core)
    cycles = int(report.partition("Total Cycles:")[2].split()[0])
    return rows * micro.nr * micro.k_group * steps * _PASSES / cycles


@cache
def one_pass(micro: MicroKernel, rows: int) -> list[str]:
    """The instructions that a pass of the main loop runs."""
    assembly = jit.assembly(micro.function(rows))
    lines = [line.partition("//")[0].strip() for line in assembly.splitlines()]
    multiplier = MULTIPLIERS[_name(micro)]

    def count(loop: slice) -> int:
        return sum(bool(re.match(rf"({multiplier.mnemonics})\s", x)) for x in lines[loop])

    loops = [loop for loop in _loops(lines) if count(loop)]
    innermost = [x for x in loops if not any(x.start < y.start < x.stop for y in loops)]
    inner = max(innermost, key=count)
    body = lines[inner]
    if isinstance(micro, WeightOnlyMicroKernel):  # A pass is one block, with its scaling.
        outer = max(loops, key=lambda loop: loop.stop - loop.start)
        before, after = lines[outer.start : inner.start], lines[inner.stop : outer.stop]
        body = before + body * micro.passes_in_block(rows) + after
    return [line for line in body if line and not line.startswith(".")]


def _loops(lines: list[str]) -> Iterator[slice]:
    for end, line in enumerate(lines):
        label = re.fullmatch(r"\w\S*\s.*?(\.LBB\w+)", line)
        if label and (start := lines.index(f"{label[1]}:")) < end:
            yield slice(start, end + 1)


def _name(micro: MicroKernel) -> str:
    dot = getattr(micro, "dot", None)
    return dot.name if dot else "fma"


@cache
def _reciprocal_throughput(instruction: str, core: str) -> float:
    table = _simulate(instruction, core, "-instruction-info").partition("Instructions:\n")[2]
    return float(table.split()[2])


def _simulate(code: str, core: str, *views: str) -> str:
    model = "-mtriple=aarch64", f"-mcpu=neoverse-{core.lower()}", f"-iterations={_PASSES}"
    command = MCA, *model, "-all-views=false", "-summary-view", *views
    return subprocess.run(command, input=code, capture_output=True, text=True, check=True).stdout
