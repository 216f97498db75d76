"""The launch table: a stage's kernels in one program, and what a run enqueues for its sizes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from mortise.compiler import progress
from mortise.compiler.deferred import state_of
from mortise.compiler.dtypes import F16, F32, Array, DType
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
from mortise.providers.opencl.planning.binding import OpenCLLaunch
from mortise.providers.opencl.planning.plan import TunableOp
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


class NDRange(NamedTuple):
    """A launch at one run's sizes."""

    entry: TableEntry
    groups: int
    group_cost: int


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
        self._binary: bytes | None = None
        self.users: dict[int, list[tuple[TableEntry, int]]] = defaultdict(list)
        """For each buffer, the launches that take it, and as which of their buffers."""
        self.summaries: list[LaunchSummary] = []
        self._values = ValueTable(len(self.buffers), {b: n for n, b in enumerate(self.buffers)})
        self.check_messages = self._values.check_messages
        self._names: dict[str, str] = {}
        self._kernels: list[RenderedKernel] = []
        self._places: list[int] = []
        self.exact_magnitudes: dict[Size, None] = {}
        self._choices = [
            [(self._conditions(op, rule), self._entries(op, way)) for rule, way in ways]
            for op, ways in ops.items()
        ]
        self.places = np.array(self._places, np.intp)
        """The parameter buffer is `values[places]`."""
        self._evaluate = evaluator(graph.symbols, [self._values.values])

    def __getstate__(self) -> dict[str, Any]:
        """Enough to run, but not to make another table."""
        planning = (
            "buffers",
            "summaries",
            "program",
            "_graph",
            "_ops",
            "_values",
            "_kernels",
            "exact_magnitudes",
        )
        binary = self.program.binary(self.context) if "program" in vars(self) else self._binary
        return state_of(self, without=planning) | {"_binary": binary}

    def _conditions(self, op: TunableOp, rule: Rule) -> list[tuple[int, float, float]]:
        return [(self._values.place(op.problem[name]), *ends) for name, ends in rule.when.items()]

    def _entries(self, op: TunableOp, launches: Sequence[OpenCLLaunch]) -> list[TableEntry]:
        """A profile credits the op's arithmetic to its first launch."""
        return [self._entry(op, one, 0 if n else op.flops) for n, one in enumerate(launches)]

    def _entry(self, op: TunableOp, launch: OpenCLLaunch, flops: Size) -> TableEntry:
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
        for position, buffer in enumerate(entry.arguments):
            self.users[buffer].append((entry, position))
        return entry

    def _named(self, source: str) -> str:
        return source.replace(PLACEHOLDER, self._names[source])

    @cached_property
    def program(self) -> BuiltProgram:
        return build(self.context, list(map(self._named, self._names)), self._binary)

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

    def at_sizes(self, symbols: Sequence[int]) -> tuple[list[NDRange], Array] | None:
        """The launches and the values of a run, or None if it needs the general table."""
        (values,) = self._evaluate(*symbols)
        work = []
        for alternatives in self._choices:
            for conditions, entries in alternatives:
                if all(low <= values[place] <= high for place, low, high in conditions):
                    work += [NDRange(e, *map(values.__getitem__, e.geometry)) for e in entries]
                    break
        if max(map(abs, values), default=0) > _NARROW_LIMIT:
            used = (values[place] for one in work for place in one.entry.index_bounds)
            if not self._general and max(map(abs, used), default=0) > _NARROW_LIMIT:
                return None
            values = tuple(map(wrapped, values))
        return [one for one in work if one.groups], np.array(values, np.int64)


def _indented(source: str) -> str:
    lines = source.splitlines(keepends=True)
    depths = accumulate((line.count("{") - line.count("}") for line in lines), initial=0)
    return "".join(
        "  " * (n - line.startswith("}")) + line for n, line in zip(depths, lines, strict=False)
    )
