"""The launch table: a stage's kernels, and what a run enqueues for its sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import pyopencl as cl

from mortise.compiler import progress
from mortise.compiler.deferred import state_of
from mortise.compiler.dtypes import F16, F32, Array, DType
from mortise.compiler.errors import DeviceFault
from mortise.compiler.kernel.parameters import ValueTable
from mortise.compiler.schedule.starts import resolved
from mortise.compiler.sizes.bounds import wrapped
from mortise.compiler.sizes.evaluation import evaluator
from mortise.compiler.sizes.symbolic import Size
from mortise.providers.compiled.profiler import LaunchSummary, summarise
from mortise.providers.compiled.program import StageGraph
from mortise.providers.opencl.driver.context import OpenCLContext
from mortise.providers.opencl.driver.programs import BuiltProgram, build, program_source
from mortise.providers.opencl.kernels.rendering import PLACEHOLDER, RenderedKernel, rendered
from mortise.providers.opencl.planning.binding import OpenCLLaunch, main_launch
from mortise.providers.opencl.planning.plan import TunableOp
from mortise.providers.opencl.refusals import Choice, KernelRefused
from mortise.providers.opencl.tuning.rules import Rule

COST_UNIT = 1024
"""Costs are counted in so many operations, which keeps them small integers."""

_NARROW_LIMIT = 2**31 - 2**20
"""Beyond this, indices need 64 bits. The margin is for tiles that reach past a tensor's end."""

Alternatives = Sequence[tuple[Rule, list[OpenCLLaunch]]]
"""The ways to run one op. A run takes the first whose rule covers its sizes."""


@dataclass(frozen=True, eq=False)
class TableEntry:
    """One launch."""

    number: int
    choice: Choice
    kernel_name: str
    group_size: int
    first_parameter: int
    arguments: list[int]
    """The numbers of its buffers among the table's."""
    images: Mapping[int, DType]
    """By position, the arguments that are constants which it reads as images, and their types."""
    geometry: tuple[int, int]
    """The places of its number of work-groups, and of the cost of one, among the values."""
    index_bounds: list[int]
    """The places of all values that its indices have to hold."""


class Selection:
    """The launches that the rules choose for some sizes."""

    def __init__(self, entries: Sequence[TableEntry]) -> None:
        self.entries = entries
        self.geometry = np.array([x.geometry for x in entries], np.intp).reshape(-1, 2).T.copy()
        self.group_sizes = np.array([x.group_size for x in entries], np.int64)


class LaunchTable:
    """Its values begin with the offset of each of its `buffers`, which a frame fills in."""

    def __init__(
        self,
        context: OpenCLContext,
        ops: Mapping[TunableOp, Alternatives],
        graph: StageGraph,
        *,
        general: bool = False,
    ) -> None:
        self.context, self._graph, self._general, self._ops = context, graph, general, ops
        launches = [one for ways in ops.values() for _, way in ways for one in way]
        self.buffers = list(dict.fromkeys(b for launch in launches for b in launch.buffers))
        self.buffer_count, self._launch_count = len(self.buffers), len(launches)
        self._parts: dict[tuple[str, ...], bytes | None] = {}
        """The kernels of each program so far, with its binary if that was stored."""
        self._programs: dict[tuple[str, ...], BuiltProgram] = {}
        self.summaries: list[LaunchSummary] = []
        self._values = ValueTable(len(self.buffers), {b: n for n, b in enumerate(self.buffers)})
        self.check_messages = self._values.check_messages
        self._names: dict[str, str] = {}
        self._kernels: list[RenderedKernel] = []
        self._places: list[int] = []
        self.exact_magnitudes: dict[Size, None] = {}
        self._tests: dict[tuple[Size, float, float], int] = {}
        self._choices = [
            [(self._conditions(op, rule), self._entries(op, rule, way)) for rule, way in ways]
            for op, ways in ops.items()
        ]
        self.places = np.array(self._places, np.intp)
        """The parameter buffer is `values[places]`."""
        values = self._values.values
        varying = [n for n, x in enumerate(values) if not isinstance(x, int) or _is_wide([x])]
        self._varying = np.array(varying, np.intp)
        fixed = [x if isinstance(x, int) and not _is_wide([x]) else 0 for x in values]
        self.fixed_values = np.array(fixed, np.int64)
        """Most values are the same at all sizes, so a run computes only the others."""
        self._ranges = [(low, high) for _, low, high in self._tests]
        tested = [size for size, _, _ in self._tests]
        self._evaluate = evaluator(graph.symbols, [[values[n] for n in varying], tested])
        self._selections: dict[tuple[bool, ...], Selection] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Enough to run, but not to make another table."""
        planning = (
            "buffers",
            "summaries",
            "_graph",
            "_ops",
            "_values",
            "_kernels",
            "_tests",
            "exact_magnitudes",
        )
        built = {part: x.binary(self.context) for part, x in list(self._programs.items())}
        fresh = {"_parts": self._parts | built, "_programs": {}, "_selections": {}}
        return state_of(self, without=planning) | fresh

    def _conditions(self, op: TunableOp, rule: Rule) -> list[int]:
        """The numbers of the rule's conditions among the table's tests. Equal tests are shared."""
        tests = ((op.problem[name], *ends) for name, ends in rule.when.items())
        return [self._tests.setdefault(test, len(self._tests)) for test in tests]

    def _entries(self, op: TunableOp, rule: Rule, way: Sequence[OpenCLLaunch]) -> list[TableEntry]:
        choice, main = Choice(op.operation, op.origins, rule.use), main_launch(way)
        return [self._entry(op, choice, one, op.flops if one is main else 0) for one in way]

    def _entry(
        self, op: TunableOp, choice: Choice, launch: OpenCLLaunch, flops: Size
    ) -> TableEntry:
        kernel = rendered(launch.kernel, launch.dialect(self.context.info, general=self._general))
        number = len(self._kernels)
        progress.report("writing kernel", number, self._launch_count)
        place = self._values.place
        group_size = launch.kernel.config.group
        parameters = resolved(kernel.parameters, launch.starts)
        magnitudes = resolved(kernel.magnitudes, launch.starts)
        self.exact_magnitudes.update(
            dict.fromkeys(resolved(kernel.exact_magnitudes, launch.starts))
        )
        places = self._values.add_launch(parameters, launch.buffers, launch.check_messages)
        entry = TableEntry(
            number,
            choice,
            self._names.setdefault(kernel.source, f"k{len(self._names)}"),
            group_size,
            first_parameter=len(self._places),
            arguments=[place(launch.buffers[slot]) for slot in kernel.slots],
            images={
                position: F16 if slot in launch.fp16_slots else F32
                for position, slot in enumerate(kernel.slots)
                if slot in launch.image_slots
            },
            geometry=(
                place(kernel.groups * op.is_needed),
                place(kernel.group_cost // COST_UNIT + 1),
            ),
            index_bounds=[*places, *map(place, (kernel.groups * group_size, *magnitudes))],
        )
        self._kernels.append(kernel)
        self._places += places
        summary = summarise(self._graph, number, launch.kernel, launch.buffers, op.origins, flops)
        self.summaries.append(summary)
        return entry

    def _named(self, source: str) -> str:
        return source.replace(PLACEHOLDER, self._names[source])

    @property
    def uses_doubles(self) -> bool:
        return any("cl_khr_fp64" in source for source in self._names)

    def programs_for(self, entries: Sequence[TableEntry]) -> dict[str, BuiltProgram]:
        """The programs that hold these entries' kernels, by the kernels' names.

        The first program has only what the first run needs, since most sizes that a model allows
        never come. The first run that needs more builds all the rest. PoCL compiles a kernel when
        it is first launched, so there one program has all.
        """
        wanted = {entry.kernel_name for entry in entries}
        missing = [
            x for x in self._names.values() if all(x not in part for part in list(self._parts))
        ]
        if not wanted.isdisjoint(missing):
            is_first = not self._parts and not self.context.info.caches_programs
            self._parts.setdefault(tuple(x for x in missing if x in wanted or not is_first), None)
        found: dict[str, BuiltProgram] = {}
        for part in list(self._parts):
            if not wanted.isdisjoint(part):
                if part not in self._programs:
                    self._programs[part] = self._build(part)
                found |= dict.fromkeys(part, self._programs[part])
        return found

    def _build(self, part: tuple[str, ...]) -> BuiltProgram:
        sources = [source for source, name in self._names.items() if name in part]
        built = self._try_to_build(sources, self._parts[part])
        if not isinstance(built, DeviceFault):
            return built
        while half := len(sources) // 2:  # No driver says in a standard form which kernel failed.
            is_first = isinstance(self._try_to_build(sources[:half]), DeviceFault)
            sources = sources[:half] if is_first else sources[half:]
        limits = {self._names[source]: self.context.info.largest_group for source in sources}
        raise self.refusal(str(built), limits) from built

    def _try_to_build(
        self, sources: Sequence[str], binary: bytes | None = None
    ) -> BuiltProgram | DeviceFault:
        try:
            return build(self.context, list(map(self._named, sources)), binary)
        except DeviceFault as fault:
            if not isinstance(fault.__cause__, cl.Error):
                raise
            return fault

    def refusal(self, reason: str, largest_groups: Mapping[str, int]) -> KernelRefused:
        """The error for the kernels of these names, whichever launches have them."""
        error = KernelRefused(reason)
        entries = (x for ways in self._choices for _, entries in ways for x in entries)
        error.largest_groups = {
            x.choice: largest_groups[x.kernel_name]
            for x in entries
            if x.kernel_name in largest_groups
        }
        return error

    def dump(self) -> None:
        """Write each launch's kernel as a program of its own, if there is a dump."""
        suffix = ".general.cl" if self._general else ".cl"
        for ways, choices in zip(self._ops.values(), self._choices, strict=True):
            for (rule, _), (_, entries) in zip(ways, choices, strict=True):
                for number in (entry.number for entry in entries if self._graph.dump):
                    summary, source = self.summaries[number], self._kernels[number].source
                    note = f"// {summary.title}\n// For {dict(rule.when) or 'all other sizes'}"
                    text = program_source(self.context.info, [note, _indented(self._named(source))])
                    self._graph.dump.write(summary.name + suffix, text)

    def at_sizes(self, symbols: Sequence[int], values: Array) -> Selection | None:
        """Fill in the values of a run and give its launches, unless it needs the general table."""
        varying, tested = self._evaluate(*symbols)
        pairs = zip(tested, self._ranges, strict=True)
        passed = tuple([low <= size <= high for size, (low, high) in pairs])
        if (selection := self._selections.get(passed)) is None:
            selection = self._selections[passed] = self._select(passed)
        if _is_wide(varying):
            used = {place for entry in selection.entries for place in entry.index_bounds}
            found = [x for x, place in zip(varying, self._varying, strict=True) if place in used]
            if not self._general and _is_wide(found):
                return None
            varying = tuple(map(wrapped, varying))
        values[self._varying] = varying
        return selection

    def _select(self, passed: Sequence[bool]) -> Selection:
        chosen = []
        for alternatives in self._choices:
            for conditions, entries in alternatives:
                if all(map(passed.__getitem__, conditions)):
                    chosen += entries
                    break
        return Selection(chosen)


def _is_wide(values: Sequence[int]) -> bool:
    return bool(values) and (max(values) > _NARROW_LIMIT or min(values) < -_NARROW_LIMIT)


def _indented(source: str) -> str:
    lines = source.splitlines(keepends=True)
    depths = accumulate((line.count("{") - line.count("}") for line in lines), initial=0)
    return "".join(
        "  " * (n - line.startswith("}")) + line for n, line in zip(depths, lines, strict=False)
    )
