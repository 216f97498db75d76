"""The working memory of one session on one provider, leased to one run at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count, zip_longest

from mortise.compiler.errors import InvalidArgument
from mortise.providers.run_state import RunState
from mortise.providers.tensors import Block, Context, NotShareable
from mortise.providers.tensors.bound import block_of, require_ready

_serial_numbers = count(1)
_NEGLIGIBLE_BYTES = 1 << 22
"""An arena up to this size is always kept."""
_FIRST_PATIENCE = 32
"""An arena goes after so many leases in a row that needed less than half of it."""


@dataclass(slots=True)
class Arena:
    blocks: Sequence[Block]
    is_ours: bool
    serial: int = field(default_factory=_serial_numbers.__next__)
    """Tells a program that its addresses still hold, without keeping an old arena alive."""
    served: Sequence[int] | None = None
    """Needs that it is known to meet."""
    peak: int = 0
    """The most that it has served. Blocks may have more room, whose pages cost nothing yet."""
    light_leases: int = 0
    """How many of the latest leases needed less than half of that."""


def _holds(block: Block, need: int) -> bool:
    return block.nbytes >= need


class Workspace:
    """A session's stages take turns with one arena; concurrent runs get one each."""

    def __init__(
        self,
        provider: str,
        context: Context,
        allocate: Callable[[int], Block],
        largest_block: int,
        alignment: int,
        keeps_arenas: bool = True,
    ) -> None:
        """`allocate` may give more than it is asked for, as room to grow."""
        self.provider, self.alignment, self.largest_block = provider, alignment, largest_block
        self._context, self._allocate = context, allocate
        self._idle: list[Arena] = []
        self._keeps_arenas, self._patience, self._given_back = keeps_arenas, _FIRST_PATIENCE, 0

    def arrange(self, arena_slots: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
        """The sizes of the fewest blocks that hold the slots, and each slot's block and offset."""
        needs: list[int] = []
        places = []
        for nbytes in arena_slots:
            if not needs or needs[-1] + nbytes > self.largest_block:
                needs.append(0)
            places.append((len(needs) - 1, needs[-1]))
            needs[-1] += nbytes
        return needs, places

    def lease(self, needs: Sequence[int], run: RunState | None) -> Arena:
        if run and (run.memory_needs is not None or run.working_memory):
            external = self._external(needs, run)
            if external is not None:
                return external
        blocks: list[Block | None] = []
        try:
            arena = self._idle.pop()
        except IndexError:
            pass
        else:
            if arena.served == needs or (
                len(arena.blocks) >= len(needs) and all(map(_holds, arena.blocks, needs))
            ):
                arena.served = needs
                return arena
            pairs = zip(arena.blocks, needs, strict=False)
            blocks = [block if _holds(block, need) else None for block, need in pairs]
            del arena  # The blocks that are too small go before their successors come.
        grown = [block or self._allocate(need) for block, need in zip_longest(blocks, needs)]
        return Arena(grown, True, served=needs)

    def release(self, arena: Arena, run: RunState | None) -> None:
        if not arena.is_ours:
            return
        used = sum(arena.served or ())
        if used > arena.peak:
            arena.peak = used
        if arena.peak <= _NEGLIGIBLE_BYTES or self._is_kept(arena, used, run):
            self._idle.append(arena)

    def _is_kept(self, arena: Arena, used: int, run: RunState | None) -> bool:
        if 0 < self._given_back <= 2 * used:  # Such runs recur, and fresh pages slow them down.
            self._patience, self._given_back = 4 * self._patience, 0
        arena.light_leases = arena.light_leases + 1 if 2 * used < arena.peak else 0
        if arena.light_leases >= self._patience:
            self._given_back = arena.peak
            return False
        return self._keeps_arenas and not (run and run.shrinks_arenas)

    def _external(self, needs: Sequence[int], run: RunState) -> Arena | None:
        padded = [need + -need % self.alignment for need in needs]
        if run.memory_needs is not None:
            most = run.memory_needs.get(self.provider, 0)
            run.memory_needs[self.provider] = max(most, sum(padded))
            return Arena([self._allocate(need) for need in needs], False)
        tensor = (run.working_memory or {}).get(self.provider)
        if tensor is None:
            return None
        what = f"the working memory for {self.provider}"
        require_ready(tensor, what)
        require_ready(tensor, what, written=True)
        if tensor.nbytes < sum(padded) or not tensor.is_contiguous:
            raise InvalidArgument(
                f"{what} is {tensor}, but {sum(padded):,} bytes in one piece are needed"
            )
        try:
            whole = block_of(tensor, self._context)
        except NotShareable as error:
            raise NotShareable(f"{what} cannot be used: {error}") from None
        if whole.position % self.alignment:
            raise NotShareable(f"{what} has to be aligned to {self.alignment} bytes")
        offsets = [sum(padded[:number]) for number in range(len(needs))]
        places = zip(offsets, needs, strict=True)
        return Arena([self._context.share(whole, *place) for place in places], False)
