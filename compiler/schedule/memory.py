"""The memory plan: buffers whose lifetimes do not overlap share a place in the arena."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from mortise.compiler.schedule.layout import ArenaBuffer, Buffer
from mortise.compiler.sizes.evaluation import estimate
from mortise.compiler.sizes.symbolic import Size, maximum, round_up


@dataclass(frozen=True)
class MemoryPlan:
    slot_bytes: list[Size]
    """The size of each slot of the arena. The sizes are symbolic, so they serve every input."""
    slot_of: dict[ArenaBuffer, int]


def plan_memory(launches: Sequence[Sequence[Buffer]], alignment: int) -> MemoryPlan:
    """Plan for launches that run in order, each given as the buffers that it touches."""
    last_use = {buffer: number for number, buffers in enumerate(launches) for buffer in buffers}
    ending: dict[int, list[int]] = defaultdict(list)
    sizes_in: list[dict[Size, None]] = []
    typical: list[int] = []
    free: list[int] = []
    slot_of: dict[ArenaBuffer, int] = {}
    for number, buffers in enumerate(launches):
        for buffer in buffers:
            if not isinstance(buffer, ArenaBuffer) or buffer in slot_of:
                continue
            need = max(estimate(buffer.nbytes), 1)
            if free:
                # The slot freed last is the likeliest to be in cache, so it wins among equals.
                slot = min(reversed(free), key=lambda slot: _misfit(typical[slot], need))
                free.remove(slot)
            else:
                slot = len(sizes_in)
                sizes_in.append({})
                typical.append(0)
            sizes_in[slot][buffer.nbytes] = None
            typical[slot] = max(typical[slot], need)
            slot_of[buffer] = slot
            ending[last_use[buffer]].append(slot)
        free += ending.pop(number, ())
    return MemoryPlan([round_up(reduce(maximum, [*x, 0]), alignment) for x in sizes_in], slot_of)


def _misfit(capacity: int, need: int) -> tuple[int, int]:
    """Growing a slot costs memory, and taking a far larger one may leave a later buffer without."""
    return max(need - capacity, 0), (capacity // need).bit_length()
