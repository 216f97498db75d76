"""The launch table: a stage's kernels in one program, and what a run enqueues for its sizes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from mortise.compiler.dtypes import Array
from mortise.compiler.kernel.opencl import render
from mortise.compiler.schedule.layout import Buffer
from mortise.compiler.sizes.bounds import wrapped
from mortise.compiler.sizes.evaluation import evaluator
from mortise.compiler.sizes.symbolic import Size, Symbol
from mortise.providers.opencl.driver.context import OpenCLContext
from mortise.providers.opencl.driver.programs import Built, build
from mortise.providers.opencl.kernels.group import (
    BufferOffset,
    CheckIndex,
    Dialect,
    OpenCLKernel,
    WorkGroupBuilder,
)
from mortise.providers.opencl.planning.binding import OpenCLLaunch
from mortise.providers.opencl.planning.plan import TunableOp
from mortise.providers.opencl.tuning.rules import Rule

COST_UNIT = 1024
"""Costs are counted in so many operations, which keeps them small integers."""

_NAME = "KERNEL"
_NARROW_LIMIT = 2**31 - 2**20
"""Beyond this, indices need 64 bits. The margin is for tiles that reach past a tensor's end."""


class Variant(NamedTuple):
    rule: Rule
    launches: list[OpenCLLaunch]


class _Code:
    def __init__(self, description: OpenCLKernel, dialect: Dialect, unroll: bool) -> None:
        group = WorkGroupBuilder(description.group_size, dialect)
        description.emit(group)
        self.source = render(group, _NAME, description.group_size, unroll=unroll)
        self.parameters, self.slots = list(group.parameters), group.slots
        self.groups, self.group_cost = description.groups, description.group_cost
        self.magnitudes = group.integers.magnitudes()
        self.exact_magnitudes = group.integers.exact_magnitudes()


_codes: WeakValueDictionary[tuple[OpenCLKernel, Dialect, bool], _Code] = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Entry:
    """One launch."""

    site: TunableOp
    launch: OpenCLLaunch
    name: str
    first_parameter: int
    arguments: list[int]
    """The numbers of its buffers among the table's."""
    geometry: tuple[int, int]
    """The places of its number of groups, and of one's cost, among the table's sizes."""
    reach: list[int]
    """The places of all sizes that its indices have to hold."""


class Work(NamedTuple):
    entry: Entry
    groups: int
    group_cost: int


@dataclass(frozen=True)
class Sized:
    """A table at one run's sizes."""

    work: list[Work]
    values: Array
    """The sizes, then room for the buffers' offsets."""


class Table:
    def __init__(
        self,
        context: OpenCLContext,
        sites: Sequence[tuple[TunableOp, Sequence[Variant]]],
        symbols: Sequence[Symbol],
        *,
        general: bool = False,
    ) -> None:
        self.context = context
        launches = [one for _, variants in sites for v in variants for one in v.launches]
        self.buffers = list(dict.fromkeys(b for launch in launches for b in launch.buffers))
        # The device keeps the greatest number, which is that of the check that came first.
        self.check_messages = [
            "",
            *reversed([text for one in launches for text in one.check_messages]),
        ]
        self.users: dict[int, list[tuple[Entry, int]]] = defaultdict(list)
        """For each buffer, the launches that take it, and as which of their buffers."""
        self._general = general
        self._numbers: dict[Buffer, int] = {b: number for number, b in enumerate(self.buffers)}
        self._sizes: dict[Size, int] = {}
        self._names: dict[str, str] = {}
        self._codes: list[_Code] = []
        self._places: list[int] = []
        self._next_check = len(self.check_messages) - 1
        self._choices = [
            [(self._conditions(site, v.rule), self._entries(site, v.launches)) for v in variants]
            for site, variants in sites
        ]
        self.places = np.array(self._places, np.intp)
        """The parameter buffer is `values[places]`. Offsets are counted from the end."""
        self._evaluate = evaluator(symbols, [list(self._sizes)])

    def _place(self, size: Size) -> int:
        return self._sizes.setdefault(size, len(self._sizes))

    def _conditions(self, site: TunableOp, rule: Rule) -> list[tuple[int, float, float]]:
        return [(self._place(site.problem[name]), *ends) for name, ends in rule.when.items()]

    def _entries(self, site: TunableOp, launches: Iterable[OpenCLLaunch]) -> list[Entry]:
        return [self._entry(site, launch) for launch in launches]

    def _entry(self, site: TunableOp, launch: OpenCLLaunch) -> Entry:
        # A CPU's compiler does well enough without being told to unroll, and is far quicker.
        key = launch.kernel, Dialect(self._general, launch.halves), not self.context.info.is_cpu
        code = _codes.get(key) or _codes.setdefault(key, _Code(*key))
        self._codes.append(code)
        numbers = [self._numbers[buffer] for buffer in launch.buffers]
        first = len(self._places)
        for parameter in code.parameters:
            if isinstance(parameter, BufferOffset):
                self._places.append(numbers[parameter.number] - len(self.buffers))
            elif isinstance(parameter, CheckIndex):
                self._places.append(self._place(self._next_check - parameter.number))
            else:
                self._places.append(self._place(parameter))
        self._next_check -= len(launch.check_messages)
        bounds = (code.groups * launch.kernel.group_size, *code.magnitudes)
        reach = [place for place in self._places[first:] if place >= 0]
        reach += map(self._place, bounds)
        name = self._names.setdefault(code.source, f"k{len(self._names)}")
        geometry = self._place(code.groups), self._place(code.group_cost // COST_UNIT + 1)
        entry = Entry(site, launch, name, first, [numbers[n] for n in code.slots], geometry, reach)
        for position, number in enumerate(entry.arguments):
            self.users[number].append((entry, position))
        return entry

    @property
    def exact_magnitudes(self) -> list[Size]:
        return [bound for code in dict.fromkeys(self._codes) for bound in code.exact_magnitudes]

    @cached_property
    def program(self) -> Built:
        return build(self.context, [text.replace(_NAME, n) for text, n in self._names.items()])

    def sized(self, symbols: Sequence[int]) -> Sized | None:
        """None if the sizes need the general table."""
        (sizes,) = self._evaluate(*symbols)
        work = []
        for variants in self._choices:
            for conditions, entries in variants:
                if all(low <= sizes[place] <= high for place, low, high in conditions):
                    work += [Work(e, sizes[e.geometry[0]], sizes[e.geometry[1]]) for e in entries]
                    break
        if max(map(abs, sizes), default=0) > _NARROW_LIMIT:
            used = (sizes[place] for one in work for place in one.entry.reach)
            if not self._general and max(map(abs, used), default=0) > _NARROW_LIMIT:
                return None
            sizes = tuple(map(wrapped, sizes))
        values = np.array([*sizes, *[0] * len(self.buffers)], np.int64)
        return Sized([one for one in work if one.groups], values)
