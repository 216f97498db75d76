"""The memory plan: buffers whose lifetimes do not overlap share a place in the arena."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from mortise.compiler.schedule.layout import ArenaBuffer, Buffer
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.formula import Size, maximum, round_up


@dataclass(frozen=True)
class MemoryPlan:
    bays: list[Size]
    """The bytes of each stretch of the arena. Being formulas, they serve for every input size."""
    bay_of: dict[ArenaBuffer, int]


def plan_memory(launches: Sequence[Sequence[Buffer]], alignment: int) -> MemoryPlan:
    """Plan for launches that run in order, each given as the buffers that it touches."""
    last_use = {buffer: number for number, buffers in enumerate(launches) for buffer in buffers}
    ending: dict[int, list[int]] = defaultdict(list)
    tenants: list[dict[Size, None]] = []
    typical: list[int] = []
    free: list[int] = []
    bay_of: dict[ArenaBuffer, int] = {}
    for number, buffers in enumerate(launches):
        for buffer in buffers:
            if not isinstance(buffer, ArenaBuffer) or buffer in bay_of:
                continue
            need = max(estimate(buffer.nbytes), 1)
            if free:
                # The bay freed last is the likeliest to be in cache, so it wins among equals.
                bay = min(reversed(free), key=lambda bay: _misfit(typical[bay], need))
                free.remove(bay)
            else:
                bay = len(tenants)
                tenants.append({})
                typical.append(0)
            tenants[bay][buffer.nbytes] = None
            typical[bay] = max(typical[bay], need)
            bay_of[buffer] = bay
            ending[last_use[buffer]].append(bay)
        free += ending.pop(number, ())
    return MemoryPlan([round_up(reduce(maximum, sizes), alignment) for sizes in tenants], bay_of)


def _misfit(capacity: int, need: int) -> tuple[int, int]:
    """Growing a bay costs memory; a far larger one than needed may be missed by the next buffer."""
    return max(need - capacity, 0), (capacity // need).bit_length()
